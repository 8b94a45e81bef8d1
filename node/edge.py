"""The edge role: an admitted, reachable node that stores shards and relays releases."""

from pathlib import Path
from typing import Any

import trio

from peerloom.datavault.keeper import Keeper
from peerloom.netflow.errors import UsageError
from peerloom.netflow.peer import Peer
from peerloom.netflow.seams import Seams
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.addresses import listening_for
from peerloom.node.home import Home
from peerloom.node.invite import identity
from peerloom.node.releases.board import Board
from peerloom.node.settings import Settings


class Edge:
    def __init__(self, home: Path, seams: Seams, settings: Settings = Settings()) -> None:  # noqa: B008
        layout = Home(home)
        key = identity(layout)
        trust = TrustStore(layout.network_file, seams.disk)
        member = trust.trust.member(key.public)
        if member is None:
            raise UsageError(f"the studio has revoked the edge in {home}; ask it for a new invite")
        self.name = member.name
        announce = settings.announce or member.addresses
        listen = settings.listen or list(dict.fromkeys(map(listening_for, announce)))
        if not listen:
            raise UsageError("the invite gives this edge no address: say where others reach it with --announce")
        self.peer = Peer(trust, seams, key=key, listen=listen, announce=announce)
        self.keeper = Keeper(home / "vault", self.peer, quota_bytes=settings.quota_bytes)
        self.board = Board(home / "releases", self.peer)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.peer.run)
            nursery.start_soon(self.keeper.run)
            nursery.start_soon(self.board.run)
            task_status.started()

    def status(self) -> dict[str, Any]:
        return {"name": self.name, "vault": self.keeper.status(), "releases": self.board.status()}

    def close(self) -> None:
        self.keeper.close()
        self.board.close()
