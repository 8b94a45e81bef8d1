"""What tokens and orders do to a store. The outcome is the same in whatever order blobs arrive.

A token erases the shards that carry its tag, and stays to keep them out. An order keeps out the blobs that it names
until a later one restores them. Both are blobs themselves, so a rebuilt index obeys them too.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import Blob, BlobKind, token_blob
from peerloom.datavault.exchange.methods import Cursor, JournalEntry, JournalPage
from peerloom.datavault.exchange.signed import VaultOrder, opened
from peerloom.datavault.store.blobs import BlobStore
from peerloom.datavault.store.index import LIST_MAX
from peerloom.datavault.store.packs import PACK_BYTES
from peerloom.netflow.base.migrations import Migration
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode
from peerloom.netflow.trust_store import TrustStore

_CONTENT = (BlobKind.SHARD, BlobKind.CHUNK)  # What tokens and orders can take away.


class Holdings(BlobStore):
    SCHEMA: ClassVar[Sequence[str]] = (
        *BlobStore.SCHEMA,
        "CREATE TABLE orders (cid BLOB PRIMARY KEY, tag BLOB, epoch INT, number INT, action TEXT) WITHOUT ROWID",
        "CREATE INDEX orders_by_tag ON orders (tag)",
        "CREATE TABLE cursors (edge BLOB PRIMARY KEY, epoch BLOB, seq INT) WITHOUT ROWID",
    )
    MIGRATIONS: ClassVar[Sequence[Migration]] = ("ALTER TABLE cursors ADD COLUMN nonce BLOB DEFAULT x''",)
    TAGGED: ClassVar[Sequence[str]] = ("blobs", "orders", "missing")  # The tables that can prove a token.

    def __init__(self, folder: Path, trust_store: TrustStore, seams: Seams) -> None:
        self.trust_store = trust_store
        self.kept_out = 0  # Blobs that `take` left out, since this object was made.
        self._facts: list[Blob] = []  # Indexed in this transaction, and not yet acted on.
        super().__init__(folder, seams)

    def take(self, blobs: Iterable[Blob]) -> None:
        """Store verified blobs, all or none, leaving out those that are erased or retired."""
        with self.writing():
            for batch in batches(blobs, lambda blob: len(blob.data), count=LIST_MAX, size=PACK_BYTES):
                self.add([blob for blob in batch if blob.kind not in _CONTENT])
                self._act()
                content = [blob for blob in batch if blob.kind in _CONTENT]
                gone = self.gone(content)
                self.kept_out += len(gone)
                self.rows_among("DELETE FROM missing WHERE cid IN (%s)", sorted(gone))
                self.add([blob for blob in content if blob.cid not in gone])

    def ordered_out(self, cids: Sequence[bytes]) -> set[bytes]:
        query = "SELECT cid FROM orders WHERE epoch >= ? AND action != 'restore' AND cid IN (%s)"
        return {cid for (cid,) in self.rows_among(query, cids, self._epoch())}

    def erased(self, tags: Sequence[bytes]) -> set[bytes]:
        query = f"SELECT tag FROM blobs WHERE +kind = {BlobKind.TOKEN} AND tag IN (%s)"
        return {tag for (tag,) in self.rows_among(query, tags)}

    def gone(self, blobs: Sequence[Blob]) -> set[bytes]:
        """The CIDs of those that a token or an order keeps out."""
        erased = self.erased([blob.tag for blob in blobs])
        return self.ordered_out([blob.cid for blob in blobs]) | {blob.cid for blob in blobs if blob.tag in erased}

    def known_tags(self, tags: Sequence[bytes]) -> set[bytes]:
        """Those that belong to a shard that was ever here, or that an order names."""
        queries = (f"SELECT tag FROM {table} WHERE tag IN (%s)" for table in self.TAGGED)
        return {tag for query in queries for (tag,) in self.rows_among(query, tags)}

    def lacking(self, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        cids = [entry.cid for entry in entries]
        unwanted = self.among(cids) | self.ordered_out(cids)
        return [entry for entry in entries if entry.cid not in unwanted]

    def cursor(self, edge: bytes) -> Cursor:
        """How far this store has read that edge's journal."""
        rows = self.rows("SELECT epoch, seq, nonce FROM cursors WHERE edge = ?", edge)
        return Cursor(*rows[0]) if rows else Cursor()

    def hear(self, edge: bytes, page: JournalPage) -> None:
        """Act on a page of an edge's journal, once the blobs that it lists have been fetched."""
        with self.writing():
            claims = list(map(token_blob, page.claims))
            known = self.known_tags([claim.tag for claim in claims])
            self.take([claim for claim in claims if claim.tag in known])
            cursor = page.cursor
            self._heard(edge, page, anew=page.after == 0 and self.cursor(edge) != Cursor(cursor.epoch))
            self.change("REPLACE INTO cursors VALUES (?, ?, ?, ?)", edge, cursor.epoch, cursor.seq, cursor.nonce)

    def _heard(self, edge: bytes, page: JournalPage, anew: bool) -> None:
        """`anew` says that this is the start of a journal, so all that was known of that edge is void."""

    def _epoch(self) -> int:
        """Orders from before this release epoch have no force."""
        return self.trust_store.current.release_epoch

    def _added(self, blobs: Sequence[Blob], first_id: int) -> None:
        self._facts += [blob for blob in blobs if blob.kind not in _CONTENT]

    def _opened(self, fresh: bool) -> None:
        super()._opened(fresh)
        self._act()

    def _before_rollback(self) -> None:
        self._facts.clear()
        super()._before_rollback()

    def _act(self) -> None:
        """Orders are all noted before any is carried out, so a retirement and its undoing cancel."""
        while self._facts:
            facts, self._facts = self._facts, []
            ordered: list[bytes] = []
            for blob in facts:
                if blob.kind == BlobKind.ORDER:
                    ordered += self._note_order(blob)
                elif blob.kind == BlobKind.RECORD:
                    self._keep_newest_signature(blob)
                self._learn(blob)
            self._erase([blob.tag for blob in facts if blob.kind == BlobKind.TOKEN])
            self._obey(list(dict.fromkeys(ordered)))

    def _note_order(self, blob: Blob) -> list[bytes]:
        signed = opened(blob.data)
        order = decode(signed.body, VaultOrder)
        self.sql.executemany(
            """INSERT INTO orders VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
            SET epoch = ?3, number = ?4, action = ?5 WHERE (?3, ?4) > (epoch, number)""",
            [(cid, tag, signed.epoch, order.number, order.action) for cid, tag in order.blobs],
        )
        if signed.epoch > (self.setting("order_epoch") or 0):  # The studio has begun to restate its orders.
            self.set_setting("order_epoch", signed.epoch)
            for stored in self.of_kind(BlobKind.ORDER):
                if (older := self.load(stored)) and opened(older.data).epoch < signed.epoch:
                    self.remove([stored])
        return [cid for cid, _ in order.blobs]

    def _keep_newest_signature(self, blob: Blob) -> None:
        twins = self.select("tag = ? AND +kind = ?", blob.tag, blob.kind)
        if len(twins) > 1:
            epochs = [(opened(twin.data).epoch, stored) for stored in twins if (twin := self.load(stored))]
            self.remove([stored for _, stored in sorted(epochs)[:-1]])

    def _learn(self, blob: Blob) -> None:
        """Called for each new record, order, token and note, before tokens and orders are carried out."""

    def _erase(self, tags: Sequence[bytes]) -> None:
        self.remove(self.select_among(f"+kind = {BlobKind.SHARD} AND tag IN (%s)", tags))
        self.rows_among(f"DELETE FROM missing WHERE kind = {BlobKind.SHARD} AND tag IN (%s)", tags)

    def _obey(self, cids: Sequence[bytes]) -> None:
        self._discard_content(sorted(self.ordered_out(cids)))

    def _discard_content(self, cids: Sequence[bytes]) -> None:
        self.rows_among("DELETE FROM missing WHERE cid IN (%s)", cids)
        self.remove([stored for stored in self.find_each(cids) if stored and stored.kind in _CONTENT])
