"""The studio's store: which shards are listed, what happened to them, and what the edges have yet to be given.

A shard is listed while it is here or in the archive. Only an order made here deletes from the mirror, so a thief who
retires shards from the edges with a stolen key takes nothing from the studio. It takes no shard that would leave the
disk short of its reserve: such a shard stays on the edges, and is noted as missing. All calls block.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import NO_TAG, Blob, BlobKind
from peerloom.datavault.exchange.methods import Cursor, JournalEntry, JournalPage
from peerloom.datavault.exchange.signed import ORDER_BLOBS_MAX, Action, VaultOrder, opened, sign
from peerloom.datavault.keys import StudioKeys
from peerloom.datavault.mirror.clock import RetentionClock
from peerloom.datavault.mirror.records import open_part, seal_record
from peerloom.datavault.store.holdings import Holdings
from peerloom.datavault.store.index import LIST_MAX, StorageError
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.netflow.base.cid import Cid, cid_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.migrations import Migration
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import Bytes32, Count, Label, Message, check_format, decode, encode
from peerloom.netflow.methods import BLOB_BYTES_MAX
from peerloom.netflow.trust_store import TrustStore

MANIFEST_FORMAT = 1
MANIFEST_LOG = "vault/archive"
RESERVE_BYTES_MIN = 64 * 2**20  # Room to rewrite a pack, and for orders, records and a release.
RESERVE_BYTES_MAX = 2**30  # In between, the reserve grows by a tenth of the mirror, since the indexes grow with it.
_MISSING_ROW_BYTES = 128
_CID_BYTES = 36

logger = logging.getLogger(__name__)


class MirrorFullError(StorageError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"the disk of {folder} is down to its reserve, so the studio takes no more shards; "
            "free some of it, or run `peerloom data archive` or `peerloom data retire`"
        )


class Event(NamedTuple):
    seq: int
    cid: bytes
    kind: Literal["arrived", "erased", "retired"]


class Manifest(Message):
    """What one bundle of the archive holds."""

    url: str
    name: Annotated[str, Meta(pattern=r"^\d+-[0-9a-f]{16}\.pack$")]
    shards: tuple[tuple[Cid, Bytes32, Count, Count], ...]  # CID, tag, offset and size.
    archive: Label = ""  # The id in the archive's marker.
    format: int = MANIFEST_FORMAT


class Mirror(Holdings):
    SCHEMA: ClassVar[Sequence[str]] = (
        *Holdings.SCHEMA,
        "CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, cid BLOB, kind TEXT)",
        "CREATE TABLE listed (id INTEGER PRIMARY KEY, cid BLOB UNIQUE, tag BLOB, size INT, since REAL)",
        "CREATE INDEX listed_by_tag ON listed (tag)",
        "CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, cid BLOB UNIQUE, kind INT)",
        "CREATE INDEX outbox_by_kind ON outbox (kind)",
        "CREATE TABLE parts (log TEXT, number INT, digest BLOB, place INT, parts INT, data BLOB)",
        "CREATE UNIQUE INDEX parts_in_order ON parts (log, number, digest, place, parts)",
        "CREATE TABLE unopened (cid BLOB PRIMARY KEY) WITHOUT ROWID",  # Records sealed to a data key that is not here.
        "CREATE TABLE bundles (id INTEGER PRIMARY KEY, url TEXT, name TEXT UNIQUE)",
        """CREATE TABLE archived (cid BLOB, bundle INT, tag BLOB, offset INT, size INT, erased INT,
            PRIMARY KEY (cid, bundle)) WITHOUT ROWID""",
        "CREATE INDEX archived_by_tag ON archived (tag)",
        "CREATE INDEX archived_erased ON archived (bundle) WHERE erased",
    )
    MIGRATIONS: ClassVar[Sequence[Migration]] = (
        *Holdings.MIGRATIONS,
        """ALTER TABLE bundles ADD COLUMN archive TEXT DEFAULT '';
        CREATE TABLE unconfirmed (cid BLOB PRIMARY KEY, action TEXT) WITHOUT ROWID;
        CREATE TABLE retired_elsewhere (cid BLOB PRIMARY KEY) WITHOUT ROWID;
        INSERT INTO retired_elsewhere SELECT cid FROM listed CROSS JOIN orders USING (cid) WHERE action = 'retire';
        REPLACE INTO settings SELECT 'audit', 1 FROM blobs WHERE kind > 1 AND kind = 5 LIMIT 1;""",
    )
    TAGGED = (*Holdings.TAGGED, "archived")
    KEEPS_TAILS = False

    def __init__(self, folder: Path, trust_store: TrustStore, keys: StudioKeys, seams: Seams) -> None:
        self.keys = keys
        self.clock = RetentionClock(self, lambda: seams.now())
        super().__init__(folder, trust_store, seams)

    @property
    def reserve_bytes(self) -> int:
        return min(RESERVE_BYTES_MIN + self.totals.pack_bytes // 10, RESERVE_BYTES_MAX)

    def room_bytes(self) -> int:
        with self.reading():
            return self.disk.free_bytes(self.folder) - self.reserve_bytes

    def is_full(self) -> bool:
        return self.room_bytes() < BLOB_BYTES_MAX

    def shards_awaited(self) -> int:
        """How many shards the edges have listed that are not here yet."""
        return int(self.value("SELECT count(*) FROM missing WHERE tag IS NULL"))

    def lacking(self, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        """Shards that find no room are put off, so that the erasures and records after them in a journal get here."""
        lacking = super().lacking(entries)
        shards = [entry for entry in lacking if entry.kind == BlobKind.SHARD]
        if not shards or sum(entry.size for entry in shards) + BLOB_BYTES_MAX <= self.room_bytes():
            return lacking
        with self.writing():
            if self.shards_awaited() * _MISSING_ROW_BYTES > self.reserve_bytes // 2:
                raise MirrorFullError(self.folder)
            for entry in shards:
                self.note_missing(entry.cid, BlobKind.SHARD, None)
        return [entry for entry in lacking if entry.kind != BlobKind.SHARD]

    def take(self, blobs: Iterable[Blob]) -> None:
        with self.writing():
            super().take(self._fitting(blobs))

    def originate(self, blobs: Iterable[Blob]) -> None:
        """Store blobs that were made here, all or none, and queue them for the edges."""
        with self.writing():
            last_id = self.value("SELECT max(id) FROM blobs") or 0
            self.take(blobs)
            query = "INSERT OR IGNORE INTO outbox SELECT NULL, cid, kind FROM blobs WHERE id > ? AND kind != ?"
            self.change(query, last_id, BlobKind.NOTE)

    def queue(self, cids: Sequence[bytes]) -> None:
        with self.writing():
            self.rows_among("INSERT OR IGNORE INTO outbox SELECT NULL, cid, kind FROM blobs WHERE cid IN (%s)", cids)

    def delivered(self, cids: Sequence[bytes]) -> None:
        with self.writing():
            self.rows_among("DELETE FROM outbox WHERE cid IN (%s)", cids)

    def add_record(self, log: str, payload: bytes) -> None:
        with self.writing():
            number = self._next_number(self.value("SELECT max(number) FROM parts WHERE log = ?", log))
            bodies = seal_record(log, number, payload, self.trust_store.current, self.seams.hpke_sender)
            self.originate(
                [sign(BlobKind.RECORD, body, self.keys.release, self.trust_store.current) for body in bodies]
            )

    def records(self, log: str, after: int) -> list[bytes]:
        """The entries whose parts are all here, but for the first `after`."""
        whole = """SELECT number, digest FROM parts INDEXED BY parts_in_order WHERE log = ? GROUP BY number, digest
            HAVING count(*) = max(parts) ORDER BY number, digest LIMIT -1 OFFSET ?"""
        parts = "SELECT data FROM parts WHERE log = ? AND number = ? AND digest = ? ORDER BY place"
        with self.reading():
            return [b"".join(data for (data,) in self.rows(parts, log, *key)) for key in self.rows(whole, log, after)]

    def order(self, action: Action, blobs: Iterable[tuple[bytes, bytes]]) -> None:
        """Sign an order for these CIDs and tags, and carry it out here."""
        with self.writing():
            for batch in batches(blobs, count=ORDER_BLOBS_MAX):
                number = self._next_number(self.setting(f"order/{self.trust_store.current.release_epoch}"))
                body = encode(VaultOrder(number, action, tuple(batch)))
                self.originate([sign(BlobKind.ORDER, body, self.keys.release, self.trust_store.current)])
                cids = [cid for cid, _ in batch]
                if action != "drop":
                    self.sql.executemany("REPLACE INTO unconfirmed VALUES (?, ?)", [(cid, action) for cid in cids])
                if action in ("archive", "retire"):
                    self._discard_content(cids)
                if action == "retire":
                    self._unlist("cid", cids, "retired")

    def confirm_orders(self) -> None:
        """Once the journals have been read, sign again each order made here that an unknown one outnumbered.

        A home that was restored, or is a copy, may have signed before it knew the rest. A retirement always stands.
        """
        query = """SELECT cid, tag FROM unconfirmed CROSS JOIN orders USING (cid)
            WHERE unconfirmed.action = ?1 AND orders.action NOT IN (?1, 'retire')
            AND (?1 = 'retire' OR cid IN (SELECT cid FROM listed))"""
        if self.value("SELECT 1 FROM unconfirmed"):
            with self.writing():
                for action in ("archive", "retire", "restore"):
                    self.order(action, self.rows(query, action))
                self.change("DELETE FROM unconfirmed")

    def retired_elsewhere(self) -> list[bytes]:
        """The shards that are still listed here, though another copy of the home retired them, or a thief did."""
        query = """SELECT cid FROM retired_elsewhere CROSS JOIN listed USING (cid) CROSS JOIN orders USING (cid)
            WHERE action = 'retire'"""
        return [cid for (cid,) in self.rows(query)]

    def sign_again(self) -> None:
        """After a rotation of the release key, vouch with the new key for the records and orders held."""
        trust = self.trust_store.current
        if self.setting("signed_epoch") == trust.release_epoch or self.keys.release.public != trust.root.release_key:
            return
        with self.writing():
            for stored in self.of_kind(BlobKind.RECORD):
                if (blob := self.load(stored)) and (signed := opened(blob.data)).epoch < trust.release_epoch:
                    self.originate([sign(BlobKind.RECORD, signed.body, self.keys.release, trust)])
            self._restate_orders(trust.release_epoch)
            self.set_setting("signed_epoch", trust.release_epoch)

    def open_pending_records(self) -> None:
        """Try again the records that no data key fitted."""
        for (cid,) in self.rows("SELECT cid FROM unopened"):
            with self.writing():
                self.change("DELETE FROM unopened WHERE cid = ?", cid)
                if blob := self.get(cid):
                    self._open_record(blob)

    def _fitting(self, blobs: Iterable[Blob]) -> Iterator[Blob]:
        room = self.room_bytes()
        for blob in blobs:
            if blob.kind == BlobKind.SHARD and (room := room - len(blob.data) - HEADER_BYTES) < 0:
                raise MirrorFullError(self.folder)
            yield blob

    def _restate_orders(self, epoch: int) -> None:
        """Sign what the older orders came to. One against a shard that is still listed cannot have been made here."""
        older = "epoch < ? AND action != 'restore'"
        if self.change(
            f"DELETE FROM orders WHERE {older} AND EXISTS (SELECT 1 FROM blobs WHERE cid = orders.cid)", epoch
        ):
            self.set_setting("audit", True)
        self.change(f"UPDATE orders SET action = 'archive' WHERE {older} AND cid IN (SELECT cid FROM listed)", epoch)
        for action in ("archive", "retire", "drop"):
            self.order(action, self.rows("SELECT cid, tag FROM orders WHERE epoch < ? AND action = ?", epoch, action))

    def _next_number(self, last: int | None) -> int:
        """Follows the clock too, so that what a new machine writes before it has synced still comes last."""
        return min(max((last or 0) + 1, int(self.seams.now() * 1e6)), 2**63 - 1)

    def _epoch(self) -> int:
        return 0  # Whatever is here was signed with the key of its day, and is signed again.

    def _added(self, blobs: Sequence[Blob], first_id: int) -> None:
        super()._added(blobs, first_id)
        shards = [blob.cid for blob in blobs if blob.kind == BlobKind.SHARD]
        self._list("SELECT cid, tag, size FROM blobs WHERE cid IN (%s) ORDER BY id", shards)

    def _list(self, query: str, cids: Sequence[bytes]) -> None:
        if not cids:
            return
        last_id = self.value("SELECT max(id) FROM listed") or 0
        self.rows_among(f"INSERT OR IGNORE INTO listed SELECT NULL, *, ? FROM ({query})", cids, self.clock.stamp())
        self.change("INSERT INTO events SELECT NULL, cid, 'arrived' FROM listed WHERE id > ?", last_id)

    def _unlist(self, column: str, values: Sequence[bytes], kind: str) -> list[bytes]:
        cids = [cid for (cid,) in self.rows_among(f"SELECT cid FROM listed WHERE {column} IN (%s)", values)]
        self.rows_among("DELETE FROM listed WHERE cid IN (%s)", cids)
        self.rows_among("DELETE FROM retired_elsewhere WHERE cid IN (%s)", cids)
        self.sql.executemany("INSERT INTO events VALUES (NULL, ?, ?)", [(cid, kind) for cid in cids])
        return cids

    def _list_if_archived(self, cids: Sequence[bytes]) -> None:
        """A manifest is written before its bundle, so only the order that follows says that the bundle is good."""
        query = """SELECT cid, archived.tag, size FROM archived CROSS JOIN orders USING (cid)
            WHERE action = 'archive' AND NOT erased AND cid IN (%s) ORDER BY bundle, offset"""
        self._list(query, cids)

    def _learn(self, blob: Blob) -> None:
        if blob.kind == BlobKind.RECORD:
            self._open_record(blob)
        elif blob.kind == BlobKind.ORDER:
            signed = opened(blob.data)
            name = f"order/{signed.epoch}"
            self.set_setting(name, max(self.setting(name) or 0, decode(signed.body, VaultOrder).number))
        elif blob.kind == BlobKind.NOTE and self._rebuilding:
            cids = [blob.data[start : start + _CID_BYTES] for start in range(1, len(blob.data), _CID_BYTES)]
            self.sql.executemany("INSERT INTO events VALUES (NULL, ?, 'erased')", [(cid,) for cid in cids])
        if (
            blob.kind in (BlobKind.RECORD, BlobKind.ORDER)
            and opened(blob.data).epoch < self.trust_store.current.release_epoch
        ):
            self.set_setting("signed_epoch", None)

    def _open_record(self, blob: Blob) -> None:
        try:
            part = open_part(opened(blob.data).body, self.trust_store.current, self.keys.data)
            manifest = decode(part.data, Manifest) if part.log == MANIFEST_LOG else None
        except MalformedError as error:
            logger.warning("a record of the studio's history cannot be read: %s", error)
            self.change("INSERT OR IGNORE INTO unopened VALUES (?)", blob.cid)
            return
        if manifest is None:
            row = (part.log, part.number, part.digest, part.place, part.parts, part.data)
            self.change("INSERT OR IGNORE INTO parts VALUES (?, ?, ?, ?, ?, ?)", *row)
        elif self.change(
            "INSERT OR IGNORE INTO bundles VALUES (NULL, ?, ?, ?)", manifest.url, manifest.name, manifest.archive
        ):
            check_format("a manifest of the archive", manifest.format, MANIFEST_FORMAT)
            bundle = self.value("SELECT max(id) FROM bundles")
            erased = self.erased([tag for _, tag, _, _ in manifest.shards])
            places = [(cid, bundle, tag, offset, size, tag in erased) for cid, tag, offset, size in manifest.shards]
            self.sql.executemany("INSERT OR IGNORE INTO archived VALUES (?, ?, ?, ?, ?, ?)", places)
            self._list_if_archived([cid for cid, _, _, _ in manifest.shards])

    def _erase(self, tags: Sequence[bytes]) -> None:
        super()._erase(tags)
        self.rows_among("UPDATE archived SET erased = 1 WHERE tag IN (%s)", tags)
        # A model may have learned from a shard that has been retired since, so its erasure is an event too.
        query = "SELECT cid FROM orders WHERE action = 'retire' AND cid NOT IN (SELECT cid FROM listed) AND tag IN (%s)"
        retired = self.rows_among(query, tags)
        self.sql.executemany("INSERT INTO events VALUES (NULL, ?, 'erased')", retired)
        self._erased += [cid for (cid,) in retired] + self._unlist("tag", tags, "erased")

    def _obey(self, cids: Sequence[bytes]) -> None:
        self._list_if_archived(cids)
        self.rows_among("DELETE FROM missing WHERE +tag IS NULL AND cid IN (%s)", sorted(self.ordered_out(cids)))
        listed = "FROM listed CROSS JOIN orders USING (cid) WHERE cid IN (%s) AND action"
        self.rows_among(f"INSERT OR IGNORE INTO retired_elsewhere SELECT cid {listed} = 'retire'", cids)
        # A journal may list a restored shard before the order that lets it in.
        absent = "NOT EXISTS (SELECT 1 FROM blobs WHERE blobs.cid = listed.cid)"
        self.rows_among(
            f"INSERT OR IGNORE INTO missing SELECT cid, {BlobKind.SHARD}, NULL {listed} = 'restore' AND {absent}", cids
        )

    def _act(self) -> None:
        self._erased: list[bytes] = []
        super()._act()
        # A token does not say what it erased, and whoever follows the events must learn that after a rebuild too.
        notes = [b"\x01" + b"".join(batch) for batch in batches(self._erased, count=LIST_MAX)]
        for note in notes:
            self.add([Blob(BlobKind.NOTE, cid_of(note), NO_TAG, note)])
        self._facts.clear()

    def _heard(self, edge: bytes, page: JournalPage, anew: bool) -> None:
        if anew and self.cursor(edge) != Cursor():
            self.set_setting("audit", True)  # That edge was wiped or rebuilt.
        known = self.among(page.lost) | self.ordered_out(page.lost)
        for cid in page.lost:
            if cid not in known:
                self.note_missing(cid, BlobKind.SHARD, None)

    def _opened(self, fresh: bool) -> None:
        self._rebuilding = fresh and any((self.folder / "packs").glob("*.pack"))
        if self._rebuilding:
            # Readers keep their place in the events, so the new ones must be numbered above all the old.
            self.change("INSERT INTO sqlite_sequence VALUES ('events', ?)", self._next_number(None))
            self.set_setting("audit", True)
        super()._opened(fresh)
        if self._rebuilding:
            self.change("""INSERT INTO events SELECT NULL, cid, 'retired' FROM orders
                WHERE action = 'retire' AND cid NOT IN (SELECT cid FROM listed)""")
        self._rebuilding = False
