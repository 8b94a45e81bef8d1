"""`peerloom vault check` on an edge. It may run in a process of its own, beside the daemon or without it."""

from dataclasses import dataclass

from peerloom.datavault.edge.placement import ranked
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import JOURNAL, Cursor, JournalEntry, ReadJournal
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store import scrub
from peerloom.datavault.store.journal_reader import JournalReader
from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError
from peerloom.netflow.peer import Peer


@dataclass
class EdgeCheckReport(scrub.CheckReport):
    fetched: int = 0  # Blobs that belong here and that the index did not know of.
    edges_silent: int = 0


async def check_edge(store: EdgeStore, peer: Peer, me: bytes) -> EdgeCheckReport:
    """Verify the store of the edge `me`, and repair it. `peer` is its own, or one that it vouches for."""
    journal_reader = JournalReader(peer, store, tuple(BlobKind))
    report = EdgeCheckReport(**vars(await scrub.check(store, journal_reader)))
    for edge in peer.edges():
        cursor, more = Cursor(), edge != me
        try:
            while more:
                page = await peer.call(edge, JOURNAL, ReadJournal(cursor))
                cursor, more = page.cursor, page.more and page.cursor.seq > cursor.seq
                wanted = await peer.seams.offload(_own_share, store, me, page.held)
                await journal_reader.fetch(edge, wanted)
                report.fetched += len(await peer.seams.offload(store.blobs.among, [entry.cid for entry in wanted]))
        except (UnreachableError, RefusedError, MalformedError):
            report.edges_silent += 1
    return report


def _own_share(store: EdgeStore, me: bytes, listed: tuple[JournalEntry, ...]) -> list[JournalEntry]:
    """What this edge lacks of another's blobs, should hold, and has room for."""
    trust, room, wanted = store.trust_store.current, store.room_bytes(), []
    edges, copies = [edge.key for edge in trust.edges], policy_of(trust).copies
    for entry in store.lacking(listed):
        if entry.kind == BlobKind.SHARD:
            if me not in ranked(entry.cid, edges)[:copies] or store.cost(entry.size) > room:
                continue
            room -= store.cost(entry.size)
        wanted.append(entry)
    return wanted
