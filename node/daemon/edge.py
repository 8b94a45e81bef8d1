"""The edge role: an admitted, reachable node that stores shards and relays releases."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import trio

from peerloom.datavault.keeper import Keeper
from peerloom.netflow.errors import UsageError
from peerloom.netflow.peer import Peer
from peerloom.netflow.seams import Seams
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.daemon.addresses import edge_addresses
from peerloom.node.daemon.settings import Settings
from peerloom.node.home import Home
from peerloom.node.invite import identity
from peerloom.node.operating.probes import EdgeSummary, serve_probes
from peerloom.node.releases.board import Board

log = logging.getLogger(__name__)


def listening_peer(home: Path, seams: Seams, settings: Settings) -> tuple[str, Peer]:
    """The name and the peer of the member whose invite made this home."""
    layout = Home(home)
    key = identity(layout)
    trust = TrustStore(layout.network_file, seams.disk)
    member = trust.trust.member(key.public)
    if member is None:
        raise UsageError(f"the studio has revoked the {layout.role} in {home}; ask it for a new invite")
    listen, announce = edge_addresses(member.addresses, settings.listen, settings.announce)
    return member.name, Peer(trust, seams, key=key, listen=listen, announce=announce, limits=settings.limits)


class Edge:
    def __init__(self, home: Path, seams: Seams, settings: Settings = Settings()) -> None:  # noqa: B008
        self._home = home
        self.name, self.peer = listening_peer(home, seams, settings)
        self.keeper = Keeper(home / "vault", self.peer, quota_bytes=settings.quota_bytes)
        self.board = Board(home / "releases", self.peer)
        serve_probes(self.peer, self._summary)
        self.peer.trust.listeners.append(self._log_revocation)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.peer.run)
            nursery.start_soon(self.keeper.run)
            nursery.start_soon(self.board.run)
            task_status.started()

    def status(self) -> dict[str, Any]:
        admitted = self.peer.trust.trust.member(self.peer.key) is not None
        return {"name": self.name, "admitted": admitted, "vault": self.keeper.status(), "releases": self.board.status()}

    def close(self) -> None:
        self.keeper.close()
        self.board.close()

    def _log_revocation(self) -> None:
        if self.peer.trust.trust.member(self.peer.key) is None:
            log.error("the studio has revoked this edge; stop it, or ask for a new invite")

    def _summary(self) -> EdgeSummary:
        peer = self.peer
        more = {
            "free_bytes": peer.seams.disk.free_bytes(self._home),
            "followers": self.board.status()["followers"],
            "linked": [member.name for member in peer.trust.trust.charter.members if peer.is_connected(member.key)],
        }
        return msgspec.convert(self.keeper.status() | more, EdgeSummary)
