"""The object that a daemon runs for each role. An edge and a micro node get the local HTTP API beside them."""

import contextlib
import json
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

import trio

from peerloom.netflow.base.disk import patiently
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.peer import Peer
from peerloom.netflow.process import Node, full_status
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.daemon.settings import Settings
from peerloom.node.edge.role import Edge
from peerloom.node.game import DeviceOptions
from peerloom.node.http.api.game_host import GameHost
from peerloom.node.http.api.guard import Guard
from peerloom.node.http.api.openapi import API_VERSION
from peerloom.node.http.api.routes import application
from peerloom.node.http.api.server import LocalServer
from peerloom.node.spool.records import spool_folder

API_FILE = "api.json"
_LAST_TRY_S = 3.0

RoleFactory = Callable[[Path, Seams, Settings], Node]


class WithApi:
    """A micro node or an edge, with the games' HTTP API. An edge opens its GameHost only once a game has called."""

    def __init__(self, home: Path, settings: Settings, peer: Peer, edge: Edge | None = None) -> None:
        self.peer, self.edge = peer, edge
        self._home, self._settings = home, settings
        self._options = DeviceOptions(settings.spool_bytes, settings.outbox_bytes, settings.seal_after_s)
        self._host: GameHost | None = None
        self._hosting = trio.Event()
        self._token = peer.seams.rng.randbytes(32).hex()
        app = application(self._open_host, lambda: full_status("edge" if edge else "micro", self))
        self._server = LocalServer(Guard(app, self._token), settings.api_port)
        if edge is None or spool_folder(home).exists():
            self._open_host()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """When cancelled, it gives what was recorded a short chance to go out."""
        async with trio.open_nursery() as nursery:
            working = trio.CancelScope()
            await nursery.start(self._work, working)
            self._write_api_file()
            task_status.started()
            try:
                working.shield = True
                await self._server.run()
            finally:
                with trio.move_on_after(_LAST_TRY_S, shield=True):
                    if self._host is not None:
                        self._host.capture.close()
                        await self._host.device.last_try()
                working.cancel()

    def status(self) -> dict[str, Any]:
        edge, host = self.edge, self._host
        return {**(edge.status() if edge else {}), **(host.status() if host else {}), "api": self._server.url}

    def close(self) -> None:
        patiently((self._home / API_FILE).unlink, missing_ok=True)
        self._server.close()
        for part in (self._host, self.edge):
            if part is not None:
                part.close()

    async def _work(self, scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                await nursery.start((self.edge or self.peer).run)
                task_status.started()
                await self._hosting.wait()
                await self._open_host().run()

    def _open_host(self) -> GameHost:
        if self._host is None:
            self._host = GameHost(self._home, self.peer, self._options, self._settings.build)
            self._hosting.set()
        return self._host

    def _write_api_file(self) -> None:
        """The token is new each time, so a program that takes over the port after a crash learns nothing of use."""
        document = {"format": API_VERSION, "url": self._server.url, "token": self._token}
        with contextlib.suppress(OSError) if self.edge else contextlib.nullcontext():  # A full edge still serves.
            self.peer.seams.disk.write(self._home / API_FILE, json.dumps(document).encode() + b"\n", durable=False)


def micro_role(home: Path, seams: Seams, settings: Settings) -> WithApi:
    return WithApi(home, settings, Peer(TrustStore(Home(home).network_file, seams.disk), seams, limits=settings.limits))


def edge_role(home: Path, seams: Seams, settings: Settings) -> WithApi:
    edge = Edge(home, seams, settings)
    try:
        return WithApi(home, settings, edge.peer, edge)
    except BaseException:
        edge.close()
        raise


def role_factory(role: str) -> RoleFactory:
    """The trainer's package adds its roles through entry points."""
    built_in: dict[str, RoleFactory] = {"edge": edge_role, "micro": micro_role}
    return built_in.get(role) or cast(RoleFactory, entry_points(group="peerloom.roles")[role].load())
