"""An edge's store: its journal, what it knows of other copies, and the tokens that matched nothing yet.

The journal is the held blobs, the losses and the claims, numbered from one counter. New ones get their numbers in a
shuffled batch. No row keeps who sent a blob, or when. All calls block.

The counter goes back when the home is restored, so each batch also has a random nonce. A reader whose cursor has
another nonce is sent the journal from its start, and forgets what it knew of this edge's copies.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import ClassVar, NamedTuple

from peerloom.datavault.exchange.blob import Blob, BlobKind, token_blob
from peerloom.datavault.exchange.methods import PAGE_ITEMS_MAX, Cursor, JournalEntry, JournalPage
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store.blobs import Stored
from peerloom.datavault.store.holdings import Holdings
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.netflow.base.migrations import Migration
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.trust_store import TrustStore

CLAIMS_MAX = 100_000  # About 16 MB.
_CLAIM_KEPT_S = 600.0  # At least, so that it beats an upload that is still under way.
_CLAIM_EXPIRES_S = 30 * 86400.0  # When the pool is full, even if an edge has not read it.
_BATCHES_KEPT = 100_000  # At least, and up to twice that: over a day's. A reader that is further behind starts over.
_INDEX_BYTES = 400  # For each blob.
_DISK_RESERVE_BYTES = 64 * 2**20  # Left free for the index, erasures, orders and compaction.


class RepairState(IntEnum):
    DUE = 0  # Repair should look at it.
    SETTLED = 1
    WAITING = 2  # For an edge that is down or full, or for enough edges to make up its copies.


class ShardCopies(NamedTuple):
    id: int
    cid: bytes
    size: int
    holders: list[bytes]  # Other edges.


def holder_mark(edge: bytes) -> str:
    """How an edge appears in a list of holders."""
    return edge[:6].hex() + " "


class EdgeStore(Holdings):
    SCHEMA: ClassVar[Sequence[str]] = (
        *Holdings.SCHEMA,
        "CREATE TABLE copies (blob INTEGER PRIMARY KEY, seq INT, state INT, holders TEXT)",
        "CREATE INDEX copies_by_seq ON copies (seq)",
        "CREATE INDEX copies_unsettled ON copies (state) WHERE state != 1",
        "CREATE TABLE losses (cid BLOB PRIMARY KEY, tag BLOB, seq INT) WITHOUT ROWID",
        "CREATE INDEX losses_by_seq ON losses (seq)",
        "CREATE INDEX losses_by_tag ON losses (tag)",
        "CREATE TABLE claims (tag BLOB UNIQUE, token BLOB, seq INT, since REAL)",
        "CREATE INDEX claims_by_seq ON claims (seq)",
    )
    MIGRATIONS: ClassVar[Sequence[Migration]] = (
        *Holdings.MIGRATIONS,
        "CREATE TABLE batches (id INTEGER PRIMARY KEY, last_seq INT UNIQUE, nonce BLOB)",
    )
    TAGGED = (*Holdings.TAGGED, "losses")

    def __init__(self, folder: Path, trust_store: TrustStore, seams: Seams, quota_bytes: int | None = None) -> None:
        self.leaving = False
        self.read_up_to: dict[bytes, int] = {}  # Other edges' cursors in this journal.
        self._quota_bytes = quota_bytes
        self._room_refused: int | None = None
        super().__init__(folder, trust_store, seams)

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
        return self.totals.pack_bytes + _INDEX_BYTES * sum(self.totals.counts.values())

    @staticmethod
    def cost(size: int) -> int:
        """What a blob of this size adds to `used_bytes`."""
        return size + HEADER_BYTES + _INDEX_BYTES

    def room_bytes(self) -> int:
        with self.reading():
            room = self.disk.free_bytes(self.folder) - _DISK_RESERVE_BYTES
        if (quota := self.quota_bytes) is not None:
            room = min(room, quota - self.used_bytes)
        if self._room_refused is not None and room >= self._room_refused:
            self._room_refused = None
        return room

    def accept(self, blobs: Sequence[Blob]) -> list[bytes]:
        """Store what there is room for, and return the CIDs that may go on a receipt. Only shards meet the quota."""
        with self.writing():
            kept = self._fitting(blobs)
            tokens = [blob for blob in kept if blob.kind == BlobKind.TOKEN]
            known = self.known_tags([token.tag for token in tokens])
            unproven = {token.cid: token for token in tokens if token.tag not in known}
            refused = self._claim(list(unproven.values()), announce=True)
            self.take([blob for blob in kept if blob.cid not in unproven])
            return [blob.cid for blob in kept if blob.cid not in refused]

    def take(self, blobs: Iterable[Blob]) -> None:
        blobs = list(blobs)
        with self.writing():
            tags = [blob.tag for blob in blobs if blob.kind == BlobKind.SHARD]
            claimed = self.rows_among("SELECT token FROM claims WHERE tag IN (%s)", tags)
            super().take([*(token_blob(token) for (token,) in claimed), *blobs])

    def remove(self, found: Sequence[Stored]) -> None:
        ids = [stored.id for stored in found]
        statement = (
            f"REPLACE INTO losses SELECT cid, tag, NULL FROM blobs WHERE +kind = {BlobKind.SHARD} AND id IN (%s)"
        )
        self.rows_among(statement, ids)
        self.rows_among("DELETE FROM copies WHERE blob IN (%s)", ids)
        super().remove(found)

    def publish(self) -> int:
        """Give what is new its place in the journal, in random order. Returns the last place."""
        tables = (("copies", "blob"), ("losses", "cid"), ("claims", "tag"))
        with self.writing():
            head = first = int(self.setting("head"))
            for table, key in tables:
                keys = [found for (found,) in self.rows(f"SELECT {key} FROM {table} WHERE seq IS NULL")]
                self.seams.rng.shuffle(keys)
                self.sql.executemany(f"UPDATE {table} SET seq = ? WHERE {key} = ?", enumerate(keys, head + 1))
                head += len(keys)
            if head != first:
                self.set_setting("head", head)
                batch = (head, self.seams.rng.randbytes(8))
                number = self.sql.execute("INSERT INTO batches VALUES (NULL, ?, ?)", batch).lastrowid or 0
                if (
                    number % _BATCHES_KEPT == 0
                ):  # Seldom, since it sends a reader of the oldest items back to the start.
                    self.change("DELETE FROM batches WHERE id <= ?", number - _BATCHES_KEPT)
        return head

    def head(self) -> Cursor:
        with self.reading():
            return self._cursor_at(self.setting("head"))

    def _cursor_at(self, seq: int) -> Cursor:
        nonce = seq and self.value("SELECT nonce FROM batches WHERE last_seq >= ? ORDER BY last_seq LIMIT 1", seq)
        return Cursor(self.setting("epoch"), seq, nonce or b"")

    def unpublished(self, cids: Sequence[bytes]) -> set[bytes]:
        """Those of `cids` that are here, and not yet in the journal."""
        query = "SELECT cid FROM blobs CROSS JOIN copies ON id = blob WHERE +seq IS NULL AND cid IN (%s)"
        return {cid for (cid,) in self.rows_among(query, cids)}

    def page(self, after: Cursor) -> JournalPage:
        """What follows the cursor. One from another epoch or another history reads from the start."""
        with self.reading():
            head = self.head()
            start = self._cursor_at(min(after.seq, head.seq))
            if (after.epoch, after.seq, after.nonce or start.nonce) != (start.epoch, start.seq, start.nonce):
                start = self._cursor_at(0)
            rows = self.rows(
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
            self.trust_store.current.release_epoch,
            held=tuple(JournalEntry(BlobKind(kind), cid, size) for _, kind, cid, size in rows if isinstance(kind, int)),
            lost=tuple(cid for _, kind, cid, _ in rows if kind == "lost"),
            claims=tuple(token for _, kind, token, _ in rows if kind == "claim"),
            full=self.full,
            leaving=self.leaving,
            after_nonce=start.nonce,
        )

    def copies(self, where: str, *values: object) -> list[ShardCopies]:
        holders = self._holders_reader()
        query = f"SELECT id, cid, size, holders FROM copies CROSS JOIN blobs ON id = blob WHERE +kind = 1 AND {where}"
        return [
            ShardCopies(number, cid, size, holders(marks)) for number, cid, size, marks in self.rows(query, *values)
        ]

    def unsettled(self, up_to: int) -> list[tuple[list[bytes], int]]:
        """The unsettled shards up to this place in the journal, counted by the other edges that hold them."""
        holders = self._holders_reader()
        query = "SELECT holders, count(*) FROM copies WHERE state != 1 AND +seq <= ? GROUP BY holders"
        return [(holders(marks), count) for marks, count in self.rows(query, up_to)]

    def _holders_reader(self) -> Callable[[str], list[bytes]]:
        edges = {holder_mark(edge.key)[:-1]: edge.key for edge in self.trust_store.current.edges}
        return lambda marks: [edges[mark] for mark in marks.split() if mark in edges]

    def copies_by_id(self, ids: list[int]) -> list[ShardCopies]:
        return self.copies("blob IN (SELECT value FROM json_each(?))", str(ids))

    def note_holder(self, edge: bytes, cids: Iterable[bytes], holds: bool) -> None:
        """A change of holders makes a shard due."""
        change, known = ("holders || ?1", "NOT") if holds else ("replace(holders, ?1, '')", "")
        statement = f"""UPDATE copies SET holders = {change}, state = 0 WHERE {known} instr(holders, ?1)
            AND blob IN (SELECT id FROM blobs WHERE +kind = 1 AND cid IN (%s))"""
        with self.writing():
            self.rows_among(statement, list(cids), holder_mark(edge))

    def set_states(self, states: dict[int, RepairState], as_of: dict[int, list[bytes]]) -> None:
        """Leaves alone a shard whose holders have changed from `as_of`, by id, while repair was looking."""
        with self.writing():
            current = self.copies_by_id(list(states))
            rows = [(states[row.id], row.id) for row in current if set(row.holders) == set(as_of[row.id])]
            self.sql.executemany("UPDATE copies SET state = ? WHERE blob = ?", rows)

    def reconsider(self, everything: bool) -> None:
        where = "state != 0 AND blob NOT IN (SELECT id FROM blobs WHERE kind > 1)"
        self.change(f"UPDATE copies SET state = 0 WHERE {where if everything else 'state != 1 AND state = 2'}")

    def hand_over(self, cids: Sequence[bytes]) -> None:
        with self.writing():
            self.remove(self.select_among("cid IN (%s)", cids))

    def _fitting(self, blobs: Sequence[Blob]) -> list[Blob]:
        room = self.room_bytes()
        if sum(self.cost(len(blob.data)) for blob in blobs) <= room:
            return list(blobs)
        kept, gone = [], self.gone(blobs)
        for blob in blobs:
            if blob.kind == BlobKind.SHARD and blob.cid not in gone and not self.get(blob.cid):
                if (cost := self.cost(len(blob.data))) > room:
                    self._room_refused = cost
                    continue
                room -= cost
            kept.append(blob)
        return kept

    def _claim(self, tokens: Sequence[Blob], announce: bool) -> set[bytes]:
        """Keep tokens whose shards may be elsewhere or on their way. Returns the CIDs of those that find no room."""
        if not tokens:
            return set()
        now = self.seams.now()
        others = [self.read_up_to.get(edge.key, 0) for edge in self.trust_store.current.edges]
        read_by_all = min(sorted(others)[1:], default=self.setting("head"))  # The lowest is this edge's own zero.
        room = CLAIMS_MAX - self.value("SELECT count(*) FROM claims")
        if room < len(tokens):
            room += self.change(
                """DELETE FROM claims WHERE rowid IN (SELECT rowid FROM (SELECT rowid, * FROM claims LIMIT 4096)
                WHERE since < ? OR (since < ? AND seq <= ?))""",
                *(now - _CLAIM_EXPIRES_S, now - _CLAIM_KEPT_S, read_by_all),
            )
        refused = set()
        for token in tokens:
            if self.value("SELECT 1 FROM claims WHERE tag = ?", token.tag):
                if announce:
                    self.change("UPDATE claims SET seq = NULL WHERE tag = ? AND seq = 0", token.tag)
            elif room > 0:
                room -= 1
                row = (token.tag, token.data, None if announce else 0, now // 60 * 60)
                self.change("INSERT INTO claims VALUES (?, ?, ?, ?)", *row)
            else:
                refused.add(token.cid)
        return refused

    def _heard(self, edge: bytes, page: JournalPage, anew: bool) -> None:
        if anew:
            query = "UPDATE copies SET holders = replace(holders, ?1, ''), state = 0 WHERE instr(holders, ?1)"
            self.change(query, holder_mark(edge))
        self.note_holder(edge, [entry.cid for entry in page.held if entry.kind == BlobKind.SHARD], True)
        self.note_holder(edge, page.lost, False)
        tokens = list(map(token_blob, page.claims))
        erased = self.erased([token.tag for token in tokens])
        self._claim([token for token in tokens if token.tag not in erased], announce=False)

    def _added(self, blobs: Sequence[Blob], first_id: int) -> None:
        super()._added(blobs, first_id)
        self.sql.execute("INSERT INTO copies SELECT id, NULL, kind > 1, '' FROM blobs WHERE id >= ?", (first_id,))
        self.rows_among("DELETE FROM losses WHERE cid IN (%s)", [blob.cid for blob in blobs])

    def _erase(self, tags: Sequence[bytes]) -> None:
        super()._erase(tags)
        self.rows_among("DELETE FROM losses WHERE tag IN (%s)", tags)
        self.rows_among("DELETE FROM claims WHERE tag IN (%s)", tags)

    def _opened(self, fresh: bool) -> None:
        if fresh:
            self.set_setting("epoch", self.seams.rng.randbytes(16))
            self.set_setting("head", 0)
        super()._opened(fresh)
