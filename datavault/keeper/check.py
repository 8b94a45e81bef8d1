"""`peerloom vault check` on an edge. It may run in a process of its own, beside the daemon or without it."""

from dataclasses import dataclass

from peerloom.datavault.exchange.methods import JOURNAL, Cursor, Entry, ReadJournal
from peerloom.datavault.exchange.puller import Puller
from peerloom.datavault.keeper.inventory import Inventory
from peerloom.datavault.keeper.placement import ranked
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store import scrub
from peerloom.datavault.store.blob import Kind
from peerloom.netflow.errors import MalformedError, RefusedError, UnreachableError
from peerloom.netflow.peer import Peer


@dataclass
class EdgeCheckReport(scrub.CheckReport):
    fetched: int = 0  # Blobs that belong here and that the index did not know of.
    edges_silent: int = 0


async def check_edge(inventory: Inventory, peer: Peer, me: bytes) -> EdgeCheckReport:
    """Verify and mend the edge `me`. `peer` is its own, or one that it vouches for."""
    puller = Puller(peer, inventory, tuple(Kind))
    report = EdgeCheckReport(**vars(await scrub.check(inventory, puller)))
    for edge in peer.edges():
        cursor, more = Cursor(), edge != me
        try:
            while more:
                page = await peer.call(edge, JOURNAL, ReadJournal(cursor))
                cursor, more = page.cursor, page.more and page.cursor.seq > cursor.seq
                wanted = await peer.seams.offload(_own_share, inventory, me, page.held)
                await puller.fetch(edge, wanted)
                report.fetched += len(await peer.seams.offload(inventory.among, [entry.cid for entry in wanted]))
        except (UnreachableError, RefusedError, MalformedError):
            report.edges_silent += 1
    return report


def _own_share(inventory: Inventory, me: bytes, listed: tuple[Entry, ...]) -> list[Entry]:
    """What this edge lacks of another's blobs, should hold, and has room for."""
    trust, room, wanted = inventory.trust.trust, inventory.room_bytes(), []
    edges, copies = [edge.key for edge in trust.edges], policy_of(trust).copies
    for entry in inventory.lacking(listed):
        if entry.kind == Kind.SHARD:
            if me not in ranked(entry.cid, edges)[:copies] or inventory.cost(entry.size) > room:
                continue
            room -= inventory.cost(entry.size)
        wanted.append(entry)
    return wanted
