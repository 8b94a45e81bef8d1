"""Reading edges' journals, for an edge and for the studio alike.

A cursor moves past a page only when all that the page lists, of the kinds wanted here, is stored. So catching up
costs what changed. Gossip carries pages too; one that follows on from the cursor saves the request.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import trio

from peerloom.datavault.exchange.admission import admit
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import Blob, BlobKind
from peerloom.datavault.exchange.methods import (
    ANNOUNCEMENTS,
    GET,
    JOURNAL,
    Cids,
    Cursor,
    JournalEntry,
    JournalPage,
    ReadJournal,
)
from peerloom.datavault.store.blobs import BlobStore
from peerloom.datavault.store.index import StorageError, StoreIndex
from peerloom.netflow.base.cid import check_cid
from peerloom.netflow.base.errors import MalformedError, PeerloomError, RefusedError, UnreachableError, UntrustedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import gather_all
from peerloom.netflow.blobs import fetch_blob
from peerloom.netflow.trust_store import TrustStore

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

_POLL_S = 5.0  # One edge in turn, in case gossip was lost.
_REREADS = 3  # An honest edge stops listing what it could not serve.
_RESUMABLE_BYTES = 2**19  # Smaller blobs come many to a message.

logger = logging.getLogger(__name__)


class JournalCursors:
    """How far a store has read each edge's journal. It owns the table `cursors`."""

    def __init__(self, index: StoreIndex) -> None:
        self._index = index

    def get(self, edge: bytes) -> Cursor:
        rows = self._index.rows("SELECT epoch, seq, nonce FROM cursors WHERE edge = ?", edge)
        return Cursor(*rows[0]) if rows else Cursor()

    def advance(self, edge: bytes, page: JournalPage) -> Cursor | None:
        """Move past a page. Returns the old cursor if the journal starts over, which voids what was known of it."""
        cursor, old = page.cursor, self.get(edge) if page.after == 0 else None
        self._index.insert("REPLACE INTO cursors", [(edge, cursor.epoch, cursor.seq, cursor.nonce)])
        return None if old == Cursor(cursor.epoch) else old

    def clear(self) -> None:
        self._index.change("DELETE FROM cursors")


class VaultStore(Protocol):
    """What the journal reader and the scrub need of an EdgeStore or a Mirror."""

    index: StoreIndex
    blobs: BlobStore
    cursors: JournalCursors
    seams: Seams
    trust_store: TrustStore

    def lacking(self, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        """Those of a journal's entries that should be fetched."""

    def take(self, blobs: Iterable[Blob]) -> None:
        """Store verified blobs, all or none, leaving out those that are erased or retired."""

    def apply_page(self, edge: bytes, page: JournalPage) -> None:
        """Act on a page of an edge's journal, once the blobs that it lists have been fetched."""


class JournalReader:
    def __init__(
        self, peer: "Peer", store: VaultStore, kinds: Collection[BlobKind], *, replaced_keys: bool = False
    ) -> None:
        self.on_page: Callable[[bytes, JournalPage], None] = lambda edge, page: None
        self._peer = peer
        self._process = peer.seams.rng.randbytes(8)
        self._store = store
        self._kinds = kinds
        self._replaced_keys = replaced_keys
        self._offload = peer.seams.offload
        self._reading: dict[bytes, trio.Lock] = defaultdict(trio.Lock)
        self._fetching = trio.Lock()  # Several edges list each blob, and one download is enough.
        self._pending: dict[bytes, JournalPage | None] = {}  # Edges to read, each with a page from gossip if any.
        self._following: set[bytes] = set()

    async def follow(self) -> None:
        """Keep up with every edge, until cancelled."""
        async with trio.open_nursery() as nursery:

            def schedule(edge: bytes, page: JournalPage | None = None) -> None:
                if not nursery.cancel_scope.cancel_called and edge in self._peer.edges():
                    self._pending[edge] = None if edge in self._pending else page
                    if edge not in self._following:
                        self._following.add(edge)
                        nursery.start_soon(self._read_pending, edge)

            async def announced(edge: bytes, page: JournalPage) -> None:
                schedule(edge, page)

            self._peer.subscribe(ANNOUNCEMENTS, announced)
            self._peer.on_connect.append(schedule)
            try:
                for edge in self._peer.edges():
                    schedule(edge)
                for turn in itertools.count(self._peer.seams.rng.randrange(1024)):
                    await trio.sleep(_POLL_S)
                    if edges := sorted(self._peer.edges()):
                        schedule(edges[turn % len(edges)])
            finally:
                self._peer.on_connect.remove(schedule)
                nursery.cancel_scope.cancel()

    async def ask(self, edge: bytes, flush: bool = False) -> JournalPage:
        """The next page of an edge's journal."""
        cursor = await self._offload(self._store.cursors.get, edge)
        return await self._peer.call(edge, JOURNAL, ReadJournal(cursor, flush, self._process))

    async def read(self, edge: bytes, page: JournalPage | None = None, flush: bool = False) -> None:
        """Read an edge's journal to its end, starting with `page` if that fits the cursor."""
        async with self._reading[edge]:
            failures = 0
            while True:
                cursor = await self._offload(self._store.cursors.get, edge)
                if page is None or not _continues(cursor, page):
                    page = await self._peer.call(edge, JOURNAL, ReadJournal(cursor, flush, self._process))
                    if page.after not in (0, cursor.seq) or (page.more and page.cursor.seq <= page.after):
                        self._peer.penalize(edge, "bad_journal")
                        raise MalformedError("an edge's journal does not follow on from the cursor")
                if await self._fetch_listed(edge, page):
                    if page.cursor != cursor:
                        await self._offload(self._store.apply_page, edge, page)
                    self.on_page(edge, page)
                    if not page.more:
                        return
                elif (failures := failures + 1) == _REREADS:
                    self._peer.counters["listed_but_not_served"] += 1
                    raise UnreachableError("an edge does not serve the blobs that it lists")
                page = None

    async def fetch_missing(self) -> bool:
        """Ask the edges for each blob that is missing here. False if an edge that might have one gave no answer."""
        silent: set[bytes] = set()
        last = b""
        while entries := await self._offload(self._store.blobs.missing.after, last):
            last = entries[-1].cid
            for edge in self._peer.edges():
                if entries and edge not in silent:
                    try:
                        entries = await self._store_from(edge, entries)
                    except (UnreachableError, RefusedError, MalformedError):
                        silent.add(edge)
        return not silent

    async def _read_pending(self, edge: bytes) -> None:
        try:
            while edge in self._pending:
                try:
                    await self.read(edge, self._pending.pop(edge))
                except PeerloomError as error:
                    level = logging.WARNING if isinstance(error, StorageError) else logging.DEBUG
                    logger.log(level, "cannot catch up with an edge: %s", error)
        finally:
            self._following.discard(edge)

    async def _fetch_listed(self, edge: bytes, page: JournalPage) -> bool:
        if page.release_epoch > self._peer.trust_store.current.release_epoch:
            await self._peer.refresh_trust()
            if page.release_epoch > self._peer.trust_store.current.release_epoch:
                raise UnreachableError("an edge knows a newer release key, which has not reached this node")
        return await self.fetch(edge, [entry for entry in page.held if entry.kind in self._kinds])

    async def fetch(self, edge: bytes, listed: Sequence[JournalEntry]) -> bool:
        """Store those of an edge's blobs that are lacking here. False if it did not serve them all."""
        if not listed or not (listed := await self._offload(self._store.lacking, listed)):
            return True
        async with self._fetching:
            wanted = await self._offload(self._store.lacking, listed)
            wanted.sort(key=lambda entry: -entry.kind)  # Tokens and orders before what they keep out.
            runs = list(batches(wanted, lambda entry: entry.size, size=_RESUMABLE_BYTES))
            return not any(await gather_all(lambda run: self._store_from(edge, run), runs, width=4))

    async def _store_from(self, edge: bytes, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        """Store what the edge has of these, and return the rest."""
        absent = []
        while entries:
            answers = await self._download(edge, entries)
            blobs = []
            for entry, data in zip(entries, answers, strict=False):
                if not data:
                    absent.append(entry)
                elif blob := self._admit(edge, entry, data):
                    blobs.append(blob)
            if blobs:
                await self._offload(self._store.take, blobs)
            entries = entries[len(answers) :]
        return absent

    async def _download(self, edge: bytes, entries: Sequence[JournalEntry]) -> Sequence[bytes]:
        if entries[0].size <= _RESUMABLE_BYTES:
            return (await self._peer.call(edge, GET, Cids(tuple(entry.cid for entry in entries)))).blobs or [b""]
        try:
            return [await fetch_blob(self._peer, entries[0].cid, [edge])]
        except RefusedError:
            return [b""]

    def _admit(self, edge: bytes, entry: JournalEntry, data: bytes) -> Blob | None:
        """None for a blob signed with a replaced key. If that is genuine, it comes again signed anew."""
        try:
            try:
                blob = admit(entry.kind, data, self._peer.trust_store.current, replaced_keys=self._replaced_keys)
            except UntrustedError:
                check_cid(entry.cid, data)
                self._peer.counters["untrusted_vault_blob"] += 1
                return None
            if blob.cid != entry.cid:
                raise MalformedError("an edge served bytes that differ from their CID")
        except MalformedError:
            self._peer.counters["corrupt_blob"] += 1
            self._peer.penalize(edge, "wrong_bytes")
            raise
        return blob


def _continues(cursor: Cursor, page: JournalPage) -> bool:
    """Whether a page starts or ends at the cursor. One that only overlaps it may come from another history."""
    return cursor in (Cursor(page.cursor.epoch, page.after, page.after_nonce), page.cursor)
