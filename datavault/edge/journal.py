"""An edge's journal, from which the other members learn what it holds.

The journal is the held blobs, the losses and the claims, numbered from one counter. A claim is an erasure token that
has matched no shard yet. New items get their numbers in a shuffled batch. No row keeps who sent a blob, or when.

The counter goes back when the home is restored, so each batch also has a random nonce. A reader whose cursor has
another nonce is sent the journal from its start, and forgets what it knew of this edge's copies.
"""

from collections.abc import Sequence

from peerloom.datavault.exchange.blob import Blob, BlobKind, token_blob
from peerloom.datavault.exchange.methods import PAGE_ITEMS_MAX, Cursor, JournalEntry, JournalPage
from peerloom.datavault.store.blobs import Stored
from peerloom.datavault.store.index import StoreIndex
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.trust_store import TrustStore

CLAIMS_MAX = 100_000  # About 16 MB.
_CLAIM_KEPT_S = 600.0  # At least, so that it beats an upload that is still under way.
_CLAIM_EXPIRES_S = 30 * 86400.0  # When the pool is full, even if an edge has not read it.
_BATCHES_KEPT = 100_000  # At least, and up to twice that: over a day's. A reader that is further behind starts over.


class EdgeJournal:
    """It owns the tables `losses`, `claims` and `batches`, and `copies` but for the two columns of ReplicaTable."""

    def __init__(self, index: StoreIndex, trust_store: TrustStore, seams: Seams) -> None:
        self.read_up_to: dict[bytes, int] = {}  # Other edges' cursors in this journal.
        self._index = index
        self._trust_store = trust_store
        self._seams = seams

    def start_epoch(self) -> None:
        self._index.set_setting("epoch", self._seams.rng.randbytes(16))
        self._index.set_setting("head", 0)

    def note_added(self, blobs: Sequence[Blob], first_id: int) -> None:
        self._index.change("INSERT INTO copies SELECT id, NULL, kind > 1, '' FROM blobs WHERE id >= ?", first_id)
        self._index.change_among("DELETE FROM losses WHERE cid IN (%s)", [blob.cid for blob in blobs])

    def note_removed(self, found: Sequence[Stored]) -> None:
        lost = [(stored.cid, stored.tag, None) for stored in found if stored.kind == BlobKind.SHARD]
        self._index.insert("REPLACE INTO losses", lost)
        self._index.change_among("DELETE FROM copies WHERE blob IN (%s)", [stored.id for stored in found])

    def note_erased(self, tags: Sequence[bytes]) -> None:
        """Drop the losses and claims with these tags. The stored tokens now stand for them in the journal."""
        self._index.change_among("DELETE FROM losses WHERE tag IN (%s)", tags)
        self._index.change_among("DELETE FROM claims WHERE tag IN (%s)", tags)

    def lost_tags(self, tags: Sequence[bytes]) -> set[bytes]:
        return self._index.found_among("SELECT tag FROM losses WHERE tag IN (%s)", tags)

    def claimed(self, tags: Sequence[bytes]) -> list[Blob]:
        """The tokens that wait for shards with these tags."""
        rows = self._index.rows_among("SELECT token FROM claims WHERE tag IN (%s)", tags)
        return [token_blob(token) for (token,) in rows]

    def claim(self, tokens: Sequence[Blob], announce: bool) -> set[bytes]:
        """Keep tokens whose shards may be elsewhere or on their way. Returns the CIDs of those that find no room."""
        if not tokens:
            return set()
        index, now = self._index, self._seams.now()
        others = [self.read_up_to.get(edge.key, 0) for edge in self._trust_store.current.edges]
        read_by_all = min(sorted(others)[1:], default=index.setting("head"))  # The lowest is this edge's own zero.
        room = CLAIMS_MAX - index.value("SELECT count(*) FROM claims")
        if room < len(tokens):
            room += index.change(
                """DELETE FROM claims WHERE rowid IN (SELECT rowid FROM (SELECT rowid, * FROM claims LIMIT 4096)
                WHERE since < ? OR (since < ? AND seq <= ?))""",
                *(now - _CLAIM_EXPIRES_S, now - _CLAIM_KEPT_S, read_by_all),
            )
        refused = set()
        for token in tokens:
            if index.value("SELECT 1 FROM claims WHERE tag = ?", token.tag):
                if announce:
                    index.change("UPDATE claims SET seq = NULL WHERE tag = ? AND seq = 0", token.tag)
            elif room > 0:
                room -= 1
                index.insert("INSERT INTO claims", [(token.tag, token.data, None if announce else 0, now // 60 * 60)])
            else:
                refused.add(token.cid)
        return refused

    def publish(self) -> int:
        """Give what is new its place in the journal, in random order. Returns the last place."""
        index = self._index
        with index.writing():
            head = first = int(index.setting("head"))
            for table, key in (("copies", "blob"), ("losses", "cid"), ("claims", "tag")):
                keys = index.column(f"SELECT {key} FROM {table} WHERE seq IS NULL")
                self._seams.rng.shuffle(keys)
                index.change_each(f"UPDATE {table} SET seq = ? WHERE {key} = ?", enumerate(keys, head + 1))
                head += len(keys)
            if head != first:
                index.set_setting("head", head)
                number = index.insert("INSERT INTO batches", [(None, head, self._seams.rng.randbytes(8))])
                if number % _BATCHES_KEPT == 0:  # Seldom, since a reader of the oldest items must then start over.
                    index.change("DELETE FROM batches WHERE id <= ?", number - _BATCHES_KEPT)
        return head

    def unpublished(self, cids: Sequence[bytes]) -> set[bytes]:
        """Those of `cids` that are here, and not yet in the journal."""
        query = "SELECT cid FROM blobs CROSS JOIN copies ON id = blob WHERE +seq IS NULL AND cid IN (%s)"
        return self._index.found_among(query, cids)

    def head(self) -> Cursor:
        with self._index.reading():
            return self._cursor_at(self._index.setting("head"))

    def page(self, after: Cursor, *, full: bool, leaving: bool) -> JournalPage:
        """What follows the cursor. One from another epoch or another history reads from the start."""
        with self._index.reading():
            head = self.head()
            start = self._cursor_at(min(after.seq, head.seq))
            if (after.epoch, after.seq, after.nonce or start.nonce) != (start.epoch, start.seq, start.nonce):
                start = self._cursor_at(0)
            rows = self._index.rows(
                """SELECT seq, kind, cid, size FROM copies CROSS JOIN blobs ON id = blob WHERE seq > ?1 AND seq <= ?2
                UNION ALL SELECT seq, 'lost', cid, 0 FROM losses WHERE seq > ?1 AND seq <= ?2
                UNION ALL SELECT seq, 'claim', token, 0 FROM claims WHERE seq > ?1 AND seq <= ?2
                ORDER BY seq LIMIT ?3""",
                *(start.seq, head.seq, PAGE_ITEMS_MAX),
            )
            more = len(rows) == PAGE_ITEMS_MAX
            end = self._cursor_at(rows[-1][0]) if more else head
        return JournalPage(
            start.seq,
            end,
            more,
            self._trust_store.current.release_epoch,
            held=tuple(JournalEntry(BlobKind(kind), cid, size) for _, kind, cid, size in rows if isinstance(kind, int)),
            lost=tuple(cid for _, kind, cid, _ in rows if kind == "lost"),
            claims=tuple(token for _, kind, token, _ in rows if kind == "claim"),
            full=full,
            leaving=leaving,
            after_nonce=start.nonce,
        )

    def _cursor_at(self, seq: int) -> Cursor:
        query = "SELECT nonce FROM batches WHERE last_seq >= ? ORDER BY last_seq LIMIT 1"
        nonce = seq and self._index.value(query, seq)
        return Cursor(self._index.setting("epoch"), seq, nonce or b"")
