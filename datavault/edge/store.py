"""An edge's store: its blobs, tombstones, journal and knowledge of other copies, under one quota. All calls block."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from peerloom.datavault.edge.journal import EdgeJournal
from peerloom.datavault.edge.replicas import ReplicaTable
from peerloom.datavault.exchange.blob import Blob, BlobKind, token_blob
from peerloom.datavault.exchange.methods import Cursor, JournalEntry, JournalPage
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store.blobs import BlobStore
from peerloom.datavault.store.index import StoreIndex
from peerloom.datavault.store.journal_reader import JournalCursors
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.datavault.store.schema import ADD_CURSOR_NONCE, COMMON_TABLES
from peerloom.datavault.store.tombstones import Tombstones, metadata_first
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.trust_store import TrustStore

_INDEX_BYTES = 400  # For each blob.
_DISK_RESERVE_BYTES = 64 * 2**20  # Left free for the index, erasures, orders and compaction.

_EDGE_TABLES = """
CREATE TABLE copies (blob INTEGER PRIMARY KEY, seq INT, state INT, holders TEXT);
CREATE INDEX copies_by_seq ON copies (seq);
CREATE INDEX copies_unsettled ON copies (state) WHERE state != 1;
CREATE TABLE losses (cid BLOB PRIMARY KEY, tag BLOB, seq INT) WITHOUT ROWID;
CREATE INDEX losses_by_seq ON losses (seq);
CREATE INDEX losses_by_tag ON losses (tag);
CREATE TABLE claims (tag BLOB UNIQUE, token BLOB, seq INT, since REAL);
CREATE INDEX claims_by_seq ON claims (seq);
"""
EDGE_MIGRATIONS = (
    COMMON_TABLES + _EDGE_TABLES,
    ADD_CURSOR_NONCE,
    "CREATE TABLE batches (id INTEGER PRIMARY KEY, last_seq INT UNIQUE, nonce BLOB)",
)


class EdgeStore:
    def __init__(self, folder: Path, trust_store: TrustStore, seams: Seams, quota_bytes: int | None = None) -> None:
        self.folder = folder
        self.trust_store = trust_store
        self.seams = seams
        self.leaving = False
        self._quota_bytes = quota_bytes
        self._room_refused: int | None = None
        self.index = StoreIndex(folder, seams.disk, EDGE_MIGRATIONS, self._recover)
        self.journal = EdgeJournal(self.index, trust_store, seams)
        self.blobs = BlobStore(self.index, seams, self.journal.note_added, self.journal.note_removed)
        self.tombstones = Tombstones(self.index, self.blobs, lambda: trust_store.current.release_epoch)
        self.replicas = ReplicaTable(self.index, trust_store)
        self.cursors = JournalCursors(self.index)
        self.index.open()

    def close(self) -> None:
        self.index.close()

    @property
    def full(self) -> bool:
        return self._room_refused is not None

    @property
    def quota_bytes(self) -> int | None:
        """The smaller of the operator's cap and the network's."""
        gigabytes = policy_of(self.trust_store.current).edge_quota_gb
        caps = [self._quota_bytes, None if gigabytes is None else int(gigabytes * 1e9)]
        return min((cap for cap in caps if cap is not None), default=None)

    @property
    def used_bytes(self) -> int:
        return self.blobs.totals.pack_bytes + _INDEX_BYTES * sum(self.blobs.totals.counts.values())

    @staticmethod
    def cost(size: int) -> int:
        """What a blob of this size adds to `used_bytes`."""
        return size + HEADER_BYTES + _INDEX_BYTES

    def room_bytes(self) -> int:
        with self.index.reading():
            room = self.index.disk.free_bytes(self.folder) - _DISK_RESERVE_BYTES
        if (quota := self.quota_bytes) is not None:
            room = min(room, quota - self.used_bytes)
        if self._room_refused is not None and room >= self._room_refused:
            self._room_refused = None
        return room

    def accept(self, blobs: Sequence[Blob]) -> list[bytes]:
        """Store what there is room for, and return the CIDs that may go on a receipt. Only shards meet the quota."""
        with self.index.writing():
            kept = self._fitting(blobs)
            tokens = [blob for blob in kept if blob.kind == BlobKind.TOKEN]
            known = self.known_tags([token.tag for token in tokens])
            unproven = {token.cid: token for token in tokens if token.tag not in known}
            refused = self.journal.claim(list(unproven.values()), announce=True)
            self.take([blob for blob in kept if blob.cid not in unproven])
            return [blob.cid for blob in kept if blob.cid not in refused]

    def take(self, blobs: Iterable[Blob]) -> None:
        blobs = list(blobs)
        with self.index.writing():
            claimed = self.journal.claimed([blob.tag for blob in blobs if blob.kind == BlobKind.SHARD])
            for metadata, content in metadata_first([*claimed, *blobs]):
                self._apply(self.blobs.add(metadata))
                self.blobs.add(self.tombstones.allowed(content))

    def lacking(self, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        return self.tombstones.lacking(entries)

    def known_tags(self, tags: Sequence[bytes]) -> set[bytes]:
        """Those that belong to a shard that was ever here, or that an order names."""
        return self.tombstones.known_tags(tags) | self.journal.lost_tags(tags)

    def page(self, after: Cursor) -> JournalPage:
        return self.journal.page(after, full=self.full, leaving=self.leaving)

    def apply_page(self, edge: bytes, page: JournalPage) -> None:
        tokens = list(map(token_blob, page.claims))
        with self.index.writing():
            known = self.known_tags([token.tag for token in tokens])
            self.take([token for token in tokens if token.tag in known])
            if self.cursors.advance(edge, page) is not None:
                self.replicas.forget_holder(edge)
            self.replicas.note_holder(edge, [entry.cid for entry in page.held if entry.kind == BlobKind.SHARD], True)
            self.replicas.note_holder(edge, page.lost, False)
            self.journal.claim([token for token in tokens if token.tag not in known], announce=False)

    def hand_over(self, cids: Sequence[bytes]) -> None:
        """Let go of shards that enough other edges have proved."""
        with self.index.writing():
            self.blobs.discard(cids)

    def _fitting(self, blobs: Sequence[Blob]) -> list[Blob]:
        room = self.room_bytes()
        if sum(self.cost(len(blob.data)) for blob in blobs) <= room:
            return list(blobs)
        kept, gone = [], self.tombstones.gone(blobs)
        for blob in blobs:
            if blob.kind == BlobKind.SHARD and blob.cid not in gone and not self.blobs.get(blob.cid):
                if (cost := self.cost(len(blob.data))) > room:
                    self._room_refused = cost
                    continue
                room -= cost
            kept.append(blob)
        return kept

    def _apply(self, metadata: Sequence[Blob]) -> None:
        """Carry out the tokens and orders among these new blobs."""
        if not metadata:
            return
        ordered = [cid for blob in metadata for cid in self.tombstones.note(blob)]
        tags = [blob.tag for blob in metadata if blob.kind == BlobKind.TOKEN]
        self.blobs.erase(tags)
        self.journal.note_erased(tags)
        self.blobs.discard(sorted(self.tombstones.ordered_out(ordered)))

    def _recover(self, is_new: bool) -> None:
        if is_new:
            self.journal.start_epoch()
        self._apply(self.blobs.recover(is_new, keep_tails=True))
