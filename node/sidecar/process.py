"""The sidecar process. It hears the game on standard input, answers on standard output, and leaves with it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, BinaryIO, NoReturn

import msgspec
import trio

from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import Signal
from peerloom.netflow.home import Home, remove_partial_files
from peerloom.netflow.peer import Peer
from peerloom.netflow.process import full_status, until_process_ends
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.models.child_check import check_in_child
from peerloom.node.sidecar.device import Device
from peerloom.node.spool.pipe import GameMessage, SidecarMessage, line, run_on_pipe

_REPORT_INTERVAL_S = 1.0
_ORPHAN_S = 3.0  # How long it may go on sending after the game has died.
_LOCK_WAIT_S = 30.0  # The sidecar of the game's last run may still be leaving.

Hear = Callable[[], GameMessage | None]  # Blocks until the game's next message. None once the game has gone.
Say = Callable[[SidecarMessage], object]


class Sidecar:
    def __init__(self, home: Home, wanted: GameMessage, hear: Hear, say: Say) -> None:
        seams = Seams()
        self.peer = Peer(TrustStore(home.network_file, seams.disk), seams)
        self._device = Device(home.path, self.peer, wanted.options, self._models_changed, check_in_child)
        self._device.ticket = wanted.ticket
        self._device.follower.report_running(wanted.status.get("models", {}))
        self._home, self._hear, self._tell = home, hear, say
        self._wanted, self._done = wanted, SidecarMessage()
        self._heard, self._game_left = Signal(), trio.Event()
        self._reported: dict[str, Any] = {}

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Returns once the game has left."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self.peer.run)
            task_status.started()
            for task in (self._device.run, self._listen, self._watch, self._keep_reporting):
                nursery.start_soon(task)
            nursery.start_soon(self._answer_flushes)
            nursery.start_soon(self._answer_erasures)
            self._say()
            await self._game_left.wait()
            with trio.move_on_after(self._wanted.leave_within_s or _ORPHAN_S):
                await self._device.last_try()
            self._report()
            nursery.cancel_scope.cancel()

    def status(self) -> dict[str, Any]:
        return {**self._wanted.status, "device": self._device.status()}

    def close(self) -> None:
        self._device.close()

    async def _listen(self) -> None:
        while self._wanted.leave_within_s is None:
            wanted = await trio.to_thread.run_sync(self._hear, abandon_on_cancel=True)
            if wanted is None:
                break
            before, self._wanted, self._device.ticket = self._wanted, wanted, wanted.ticket
            if (wanted.wakes, wanted.flushes, wanted.erasures) != (before.wakes, before.flushes, before.erasures):
                self._device.wake()
            self._device.follower.report_running(wanted.status.get("models", {}))
            self._heard.fire()
        self._game_left.set()

    async def _watch(self) -> None:
        """A child that the game forked holds the pipe open, so its end alone would not tell of the game's death."""
        await until_process_ends(self._wanted.pid)
        self._game_left.set()

    async def _keep_reporting(self) -> None:
        while True:
            self._device.notice_erasures()
            self._report()
            await trio.sleep(_REPORT_INTERVAL_S)

    async def _answer_flushes(self) -> None:
        while True:
            while (asked := self._wanted.flushes) <= max(self._done.flushes, self._done.withheld):
                await self._heard.next.wait()
            if await self._device.flush():
                self._done.flushes = asked
            else:
                self._done.withheld = asked
            self._say()

    async def _answer_erasures(self) -> None:
        while True:
            while (asked := self._wanted.erasures) <= self._done.erasures:
                await self._heard.next.wait()
            await self._device.forgotten()
            self._done.erasures, self._done.unmatched = asked, tuple(self._device.unmatched)
            self._say()

    def _models_changed(self) -> None:
        self._done.models += 1
        self._say()

    def _say(self) -> None:
        self._report()  # First, so that the game's next look at the status agrees with the answer.
        with contextlib.suppress(OSError):
            self._tell(self._done)

    def _report(self) -> None:
        if (status := full_status("micro", self)) != self._reported:
            self._home.write_status(status)
            self._reported = status


def serve(home: Home, hear: Hear, say: Say) -> None:
    """Be the home's sidecar until the game leaves."""

    async def run(wanted: GameMessage) -> None:
        with contextlib.closing(Sidecar(home, wanted, hear, say)) as sidecar:
            await sidecar.run()

    if (wanted := hear()) is not None:
        with home.lock(_LOCK_WAIT_S):
            remove_partial_files(home.path)
            trio.run(run, wanted)


def main(home_path: str) -> NoReturn:
    """The sidecar of a Python game."""

    def talk(source: BinaryIO, output: int) -> None:
        def hear() -> GameMessage | None:
            text = source.readline()
            return msgspec.json.decode(text, type=GameMessage) if text.endswith(b"\n") else None

        serve(Home(home_path), hear, lambda message: os.write(output, line(message)))

    run_on_pipe(talk)
