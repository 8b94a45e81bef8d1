"""The edge role: an admitted, reachable node that stores shards and relays releases."""

import logging
from pathlib import Path
from typing import Any

import msgspec
import trio

from peerloom.datavault.edge import EdgeVault
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.invite import identity
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.edge.addresses import edge_addresses
from peerloom.node.edge.probes import EdgeSummary, serve_probes
from peerloom.node.edge.relay import ReleaseRelay
from peerloom.node.edge.settings import EdgeSettings

log = logging.getLogger(__name__)


def listening_peer(home: Path, seams: Seams, settings: EdgeSettings) -> tuple[str, Peer]:
    """The name and the peer of the member whose invite made this home."""
    layout = Home(home)
    key = identity(layout)
    trust_store = TrustStore(layout.network_file, seams.disk)
    member = trust_store.current.member(key.public)
    if member is None:
        raise UsageError(f"the studio has revoked the {layout.role} in {home}; ask it for a new invite")
    listen, announce = edge_addresses(member.addresses, settings)
    return member.name, Peer(
        trust_store,
        seams,
        key=key,
        listen=listen,
        announce=announce,
        limits=settings.limits,
        certificate=settings.certificate(home),
        trusted_proxies=settings.trusted_proxy,
    )


class Edge:
    def __init__(self, home: Path, seams: Seams, settings: EdgeSettings = EdgeSettings()) -> None:  # noqa: B008
        self._home = home
        self.name, self.peer = listening_peer(home, seams, settings)
        self.edge_vault = EdgeVault(home / "vault", self.peer, quota_bytes=settings.quota_bytes)
        self.relay = ReleaseRelay(home / "releases", self.peer)
        serve_probes(self.peer, self._summary)
        self.peer.trust_store.listeners.append(self._log_revocation)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.peer.run)
            nursery.start_soon(self.edge_vault.run)
            nursery.start_soon(self.relay.run)
            task_status.started()

    def status(self) -> dict[str, Any]:
        admitted = self.peer.trust_store.current.member(self.peer.key) is not None
        return {
            "name": self.name,
            "admitted": admitted,
            "vault": self.edge_vault.status(),
            "releases": self.relay.status(),
        }

    def close(self) -> None:
        self.edge_vault.close()
        self.relay.close()

    def _log_revocation(self) -> None:
        if self.peer.trust_store.current.member(self.peer.key) is None:
            log.error("the studio has revoked this edge; stop it, or ask for a new invite")

    def _summary(self) -> EdgeSummary:
        peer = self.peer
        more = {
            "free_bytes": peer.seams.disk.free_bytes(self._home),
            "followers": self.relay.status()["followers"],
            "linked": [
                member.name for member in peer.trust_store.current.charter.members if peer.is_connected(member.key)
            ],
        }
        return msgspec.convert(self.edge_vault.status() | more, EdgeSummary)
