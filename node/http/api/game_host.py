"""Capture, Device and ModelLoader inside a daemon: what a MicroNode and its sidecar are for a game in Python."""

import contextlib
from pathlib import Path
from typing import Any

import trio

from peerloom.datavault.schema import schema_of
from peerloom.netflow.base.tasks import Signal
from peerloom.netflow.home import Home
from peerloom.netflow.peer import Peer
from peerloom.node.game import Capture, DeviceOptions
from peerloom.node.game.home import game_lock
from peerloom.node.http.api.recording import NamedEpisodes
from peerloom.node.http.api.retries import RetryLog
from peerloom.node.models import ModelLoader
from peerloom.node.sidecar.device import Device

_MAINTAIN_INTERVAL_S = 1.0


class GameHost:
    def __init__(self, home: Path, peer: Peer, options: DeviceOptions, build: str) -> None:
        self.home, self.peer = home, peer
        self.models_folder = home / "models"
        self.loader = ModelLoader(self.models_folder, build, peer.seams.disk)
        self.swapped = Signal()  # After each look at new assignments.
        self._to_maintain, self._assigned = Signal(), Signal()
        with contextlib.ExitStack() as stack:
            stack.enter_context(game_lock(Home(home)))
            self.device = Device(home, peer, options, self._assigned.fire)
            stack.callback(self.device.close)
            retries = stack.enter_context(contextlib.closing(RetryLog(home, peer.seams.disk)))
            # The daemon may restart in the middle of a game, so the player's last choice stands.
            schema = schema_of(peer.trust_store.current)
            self.capture = Capture(
                home, schema, consent=None, build=build, loader=self.loader, options=options, seams=peer.seams
            )
            stack.callback(self.capture.close)
            self._resources = stack.pop_all()
        self.episodes = NamedEpisodes(self.capture, retries)
        self.capture.on_backlog = self.device.wake
        self.capture.on_turn = self._to_maintain.fire
        peer.trust_store.listeners.append(self._follow_schema)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.device.run)
            nursery.start_soon(self._load_models)
            while True:
                with contextlib.suppress(OSError):  # Whatever cannot be recorded meanwhile is counted.
                    await self.peer.seams.offload(self.capture.maintain)
                    self.device.notice_erasures()
                self.device.follower.report_running(self.loader.status())
                await self._to_maintain.wait(_MAINTAIN_INTERVAL_S)

    def status(self) -> dict[str, Any]:
        return {"capture": self.capture.status(), "models": self.loader.status(), "device": self.device.status()}

    def close(self) -> None:
        self._resources.close()

    def _follow_schema(self) -> None:
        self.capture.schema = schema_of(self.peer.trust_store.current)

    async def _load_models(self) -> None:
        while True:
            await self._assigned.wait()
            await self.peer.seams.offload(self.loader.refresh)
            self.swapped.fire()
