"""What tokens and orders do to a store. The outcome is the same in whatever order blobs arrive.

A token erases the shards that carry its tag, and stays to keep them out. An order keeps out the blobs that it names
until a later one restores them. Both are blobs themselves, so a rebuilt index obeys them too.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.methods import Cursor, Entry, Page
from peerloom.datavault.exchange.signed import Order, opened
from peerloom.datavault.store.blob import Blob, Kind, token_blob
from peerloom.datavault.store.blobs import BlobStore
from peerloom.datavault.store.index import LIST_MAX
from peerloom.datavault.store.packs import PACK_BYTES
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.seams import Seams
from peerloom.netflow.trust_store import TrustStore
from peerloom.netflow.wire import decode

_CONTENT = (Kind.SHARD, Kind.CHUNK)  # What tokens and orders can take away.


class Holdings(BlobStore):
    SCHEMA: ClassVar[Sequence[str]] = (
        *BlobStore.SCHEMA,
        "CREATE TABLE orders (cid BLOB PRIMARY KEY, tag BLOB, epoch INT, number INT, action TEXT) WITHOUT ROWID",
        "CREATE INDEX orders_by_tag ON orders (tag)",
        "CREATE TABLE cursors (edge BLOB PRIMARY KEY, epoch BLOB, seq INT) WITHOUT ROWID",
    )

    def __init__(self, folder: Path, trust: TrustStore, seams: Seams) -> None:
        self.trust = trust
        self._facts: list[Blob] = []  # Indexed in this transaction, and not yet acted on.
        super().__init__(folder, seams)

    def take(self, blobs: Iterable[Blob]) -> None:
        """Store verified blobs, all or none, leaving out those that are erased or retired."""
        with self.writing():
            for batch in batches(blobs, lambda blob: len(blob.data), count=LIST_MAX, size=PACK_BYTES):
                self.add([blob for blob in batch if blob.kind not in _CONTENT])
                self._act()
                content = [blob for blob in batch if blob.kind in _CONTENT]
                query = f"SELECT tag FROM blobs WHERE +kind = {Kind.TOKEN} AND tag IN (%s)"
                erased = {tag for (tag,) in self.rows_among(query, [blob.tag for blob in content])}
                gone = self.ordered_out([blob.cid for blob in content])
                gone.update(blob.cid for blob in content if blob.tag in erased)
                self.rows_among("DELETE FROM missing WHERE cid IN (%s)", sorted(gone))
                self.add([blob for blob in content if blob.cid not in gone])

    def ordered_out(self, cids: Sequence[bytes]) -> set[bytes]:
        query = "SELECT cid FROM orders WHERE epoch >= ? AND action != 'restore' AND cid IN (%s)"
        return {cid for (cid,) in self.rows_among(query, cids, self._epoch())}

    def is_gone(self, cid: bytes, tag: bytes | None) -> bool:
        return self.is_erased(tag) or bool(self.ordered_out([cid]))

    def is_erased(self, tag: bytes | None) -> bool:
        return self.value(f"SELECT 1 FROM blobs WHERE tag = ? AND +kind = {Kind.TOKEN}", tag) is not None

    def knows_tag(self, tag: bytes) -> bool:
        """Whether a token with this tag belongs to a shard that was ever here, or that an order names."""
        query = """SELECT 1 FROM blobs WHERE tag = ?1 UNION ALL SELECT 1 FROM orders WHERE tag = ?1
            UNION ALL SELECT 1 FROM missing WHERE tag = ?1 LIMIT 1"""
        return self.value(query, tag) is not None

    def lacking(self, entries: Sequence[Entry]) -> list[Entry]:
        cids = [entry.cid for entry in entries]
        unwanted = self.among(cids) | self.ordered_out(cids)
        return [entry for entry in entries if entry.cid not in unwanted]

    def cursor(self, edge: bytes) -> Cursor:
        """How far this store has read that edge's journal."""
        rows = self.rows("SELECT epoch, seq FROM cursors WHERE edge = ?", edge)
        return Cursor(*rows[0]) if rows else Cursor()

    def hear(self, edge: bytes, page: Page) -> None:
        """Act on a page of an edge's journal, once the blobs that it lists have been fetched."""
        with self.writing():
            self.take([token_blob(token) for token in page.claims if self.knows_tag(erasure_tag(token))])
            self._heard(edge, page, anew=page.cursor.epoch != self.cursor(edge).epoch)
            self.change("REPLACE INTO cursors VALUES (?, ?, ?)", edge, page.cursor.epoch, page.cursor.seq)

    def _heard(self, edge: bytes, page: Page, anew: bool) -> None:
        """`anew` says that this is the start of a journal, so all that was known of that edge is void."""

    def _epoch(self) -> int:
        """Orders from before this release epoch have no force."""
        return self.trust.trust.release_epoch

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
                if blob.kind == Kind.ORDER:
                    ordered += self._note_order(blob)
                elif blob.kind == Kind.RECORD:
                    self._keep_newest_signature(blob)
                self._learn(blob)
            for blob in facts:
                if blob.kind == Kind.TOKEN:
                    self._erase(blob.tag)
            for cid in dict.fromkeys(ordered):
                self._obey(cid)

    def _note_order(self, blob: Blob) -> list[bytes]:
        signed = opened(blob.data)
        order = decode(signed.body, Order)
        self.sql.executemany(
            """INSERT INTO orders VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
            SET epoch = ?3, number = ?4, action = ?5 WHERE (?3, ?4) > (epoch, number)""",
            [(cid, tag, signed.epoch, order.number, order.action) for cid, tag in order.blobs],
        )
        if signed.epoch > (self.setting("order_epoch") or 0):  # The studio has begun to restate its orders.
            self.set_setting("order_epoch", signed.epoch)
            for stored in self.of_kind(Kind.ORDER):
                if (older := self.load(stored)) and opened(older.data).epoch < signed.epoch:
                    self.remove(stored)
        return [cid for cid, _ in order.blobs]

    def _keep_newest_signature(self, blob: Blob) -> None:
        twins = self.select("tag = ? AND +kind = ?", blob.tag, blob.kind)
        if len(twins) > 1:
            epochs = [(opened(twin.data).epoch, stored) for stored in twins if (twin := self.load(stored))]
            for _, stored in sorted(epochs)[:-1]:
                self.remove(stored)

    def _learn(self, blob: Blob) -> None:
        """Called for each new record, order, token and note, before tokens and orders are carried out."""

    def _erase(self, tag: bytes) -> None:
        for stored in self.select(f"tag = ? AND +kind = {Kind.SHARD}", tag):
            self.remove(stored)
        self.sql.execute(f"DELETE FROM missing WHERE tag = ? AND kind = {Kind.SHARD}", (tag,))

    def _obey(self, cid: bytes) -> None:
        if self.is_gone(cid, None):
            self.sql.execute("DELETE FROM missing WHERE cid = ?", (cid,))
            if (stored := self.find(cid)) and stored.kind in _CONTENT:
                self.remove(stored)
