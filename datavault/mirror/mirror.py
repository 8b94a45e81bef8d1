"""The studio's store: which shards are listed, what happened to them, and what the edges have yet to be given.

A shard is listed while it is here or in the archive. Only an order made here deletes from the mirror, so a thief who
retires shards from the edges with a stolen key takes nothing from the studio. It takes no shard that would leave the
disk short of its reserve: such a shard stays on the edges, and is noted as missing. All calls block.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import NO_TAG, Blob, BlobKind, token_blob
from peerloom.datavault.exchange.methods import Cursor, JournalEntry, JournalPage
from peerloom.datavault.exchange.signed import ORDER_BLOBS_MAX, Action, VaultOrder, opened, sign
from peerloom.datavault.keys import StudioKeys
from peerloom.datavault.mirror.bundles import MANIFEST_LOG, BundleTable, Manifest
from peerloom.datavault.mirror.clock import RetentionClock
from peerloom.datavault.mirror.listing import ShardListing
from peerloom.datavault.mirror.outbox import MirrorOutbox
from peerloom.datavault.mirror.records import SLOT_LOGS, RecordTable, open_part, seal_record
from peerloom.datavault.store.blobs import BlobStore
from peerloom.datavault.store.index import LIST_MAX, StorageError, StoreIndex
from peerloom.datavault.store.journal_reader import JournalCursors
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.datavault.store.schema import ADD_CURSOR_NONCE, COMMON_TABLES
from peerloom.datavault.store.tombstones import Tombstones, metadata_first
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.methods import BLOB_BYTES_MAX
from peerloom.netflow.trust_store import TrustStore

RESERVE_BYTES_MIN = 64 * 2**20  # Room to rewrite a pack, and for orders, records and a release.
RESERVE_BYTES_MAX = 2**30  # In between, the reserve grows by a tenth of the mirror, since the indexes grow with it.
_MISSING_ROW_BYTES = 128
_CID_BYTES = 36

_MIRROR_TABLES = """
CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, cid BLOB, kind TEXT);
CREATE TABLE listed (id INTEGER PRIMARY KEY, cid BLOB UNIQUE, tag BLOB, size INT, since REAL);
CREATE INDEX listed_by_tag ON listed (tag);
CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, cid BLOB UNIQUE, kind INT);
CREATE INDEX outbox_by_kind ON outbox (kind);
CREATE TABLE parts (log TEXT, number INT, digest BLOB, place INT, parts INT, data BLOB);
CREATE UNIQUE INDEX parts_in_order ON parts (log, number, digest, place, parts);
CREATE TABLE unopened (cid BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE bundles (id INTEGER PRIMARY KEY, url TEXT, name TEXT UNIQUE);
CREATE TABLE archived (cid BLOB, bundle INT, tag BLOB, offset INT, size INT, erased INT,
    PRIMARY KEY (cid, bundle)) WITHOUT ROWID;
CREATE INDEX archived_by_tag ON archived (tag);
CREATE INDEX archived_erased ON archived (bundle) WHERE erased;
"""
MIRROR_MIGRATIONS = (
    COMMON_TABLES + _MIRROR_TABLES,
    ADD_CURSOR_NONCE,
    """ALTER TABLE bundles ADD COLUMN archive TEXT DEFAULT '';
    CREATE TABLE unconfirmed (cid BLOB PRIMARY KEY, action TEXT) WITHOUT ROWID;
    CREATE TABLE retired_elsewhere (cid BLOB PRIMARY KEY) WITHOUT ROWID;
    INSERT INTO retired_elsewhere SELECT cid FROM listed CROSS JOIN orders USING (cid) WHERE action = 'retire';
    REPLACE INTO settings SELECT 'audit', 1 FROM blobs WHERE kind > 1 AND kind = 5 LIMIT 1;""",
)

logger = logging.getLogger(__name__)


class MirrorFullError(StorageError):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"the disk of {folder} is down to its reserve, so the studio takes no more shards; "
            "free some of it, or run `peerloom data archive` or `peerloom data retire`"
        )


class Mirror:
    """Of the tables, it owns only `unconfirmed`: the orders made here since the journals were last read."""

    def __init__(self, folder: Path, trust_store: TrustStore, keys: StudioKeys, seams: Seams) -> None:
        self.folder = folder
        self.trust_store = trust_store
        self.keys = keys
        self.seams = seams
        self.index = StoreIndex(folder, seams.disk, MIRROR_MIGRATIONS, self._recover)
        self.blobs = BlobStore(self.index, seams, self._list_added)
        # No order here loses its force: each was signed with the key of its day, and is signed again.
        self.tombstones = Tombstones(self.index, self.blobs, oldest_epoch=lambda: 0)
        self.cursors = JournalCursors(self.index)
        self.listing = ShardListing(self.index)
        self.outbox = MirrorOutbox(self.index)
        self.records = RecordTable(self.index)
        self.bundles = BundleTable(self.index)
        self.clock = RetentionClock(self.index, self.listing, lambda: seams.now())
        self.index.open()

    def close(self) -> None:
        self.index.close()

    @property
    def reserve_bytes(self) -> int:
        return min(RESERVE_BYTES_MIN + self.blobs.totals.pack_bytes // 10, RESERVE_BYTES_MAX)

    def room_bytes(self) -> int:
        with self.index.reading():
            return self.index.disk.free_bytes(self.folder) - self.reserve_bytes

    def is_full(self) -> bool:
        return self.room_bytes() < BLOB_BYTES_MAX

    def known_tags(self, tags: Sequence[bytes]) -> set[bytes]:
        """Those that belong to a shard that was ever here or in the archive, or that an order names."""
        return self.tombstones.known_tags(tags) | self.bundles.tags_among(tags)

    def lacking(self, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
        """Shards that find no room are put off, so that the erasures and records after them in a journal get here."""
        lacking = self.tombstones.lacking(entries)
        shards = [entry for entry in lacking if entry.kind == BlobKind.SHARD]
        if not shards or sum(entry.size for entry in shards) + BLOB_BYTES_MAX <= self.room_bytes():
            return lacking
        with self.index.writing():
            if self.blobs.missing.count_awaited() * _MISSING_ROW_BYTES > self.reserve_bytes // 2:
                raise MirrorFullError(self.folder)
            self.blobs.missing.note_awaited(entry.cid for entry in shards)
        return [entry for entry in lacking if entry.kind != BlobKind.SHARD]

    def take(self, blobs: Iterable[Blob]) -> None:
        with self.index.writing():
            for metadata, content in metadata_first(self._fitting(blobs)):
                self._apply(self.blobs.add(metadata))
                self.blobs.add(self.tombstones.allowed(content))

    def apply_page(self, edge: bytes, page: JournalPage) -> None:
        tokens = list(map(token_blob, page.claims))
        with self.index.writing():
            known = self.known_tags([token.tag for token in tokens])
            self.take([token for token in tokens if token.tag in known])
            if self.cursors.advance(edge, page) not in (None, Cursor()):
                self.index.set_setting("audit", True)  # That edge was wiped or rebuilt.
            accounted = self.blobs.among(page.lost) | self.tombstones.ordered_out(page.lost)
            self.blobs.missing.note_awaited(cid for cid in page.lost if cid not in accounted)

    def originate(self, blobs: Iterable[Blob]) -> None:
        """Store blobs that were made here, all or none, and queue them for the edges."""
        with self.index.writing():
            last_id = self.blobs.last_id()
            self.take(blobs)
            self.outbox.add_newer_than(last_id)

    def add_record(self, log: str, payload: bytes) -> None:
        with self.index.writing():
            number = self._next_number(self.records.last_number(log))
            trust = self.trust_store.current
            bodies = seal_record(log, number, payload, trust, self.seams.hpke_sender)
            self.originate([sign(BlobKind.RECORD, body, self.keys.release, trust) for body in bodies])

    def fill_slot(self, slot: int, payload: bytes) -> None:
        """Store a record that replaces the slot's last one, here and on every edge. It must fit in one part."""
        with self.index.writing():
            log, trust = f"{SLOT_LOGS}{slot}", self.trust_store.current
            number = self._next_number(self.records.last_number(log))
            (body,) = seal_record(log, number, payload, trust, self.seams.hpke_sender)
            self.originate([sign(BlobKind.RECORD, body, self.keys.release, trust, (slot, number))])

    def order(self, action: Action, blobs: Iterable[tuple[bytes, bytes]]) -> None:
        """Sign an order for these CIDs and tags, and carry it out here."""
        with self.index.writing():
            for batch in batches(blobs, count=ORDER_BLOBS_MAX):
                number = self._next_number(self.index.setting(f"order/{self.trust_store.current.release_epoch}"))
                body = encode(VaultOrder(number, action, tuple(batch)))
                self.originate([sign(BlobKind.ORDER, body, self.keys.release, self.trust_store.current)])
                cids = [cid for cid, _ in batch]
                if action != "drop":
                    self.index.insert("REPLACE INTO unconfirmed", [(cid, action) for cid in cids])
                if action in ("archive", "retire"):
                    self.blobs.discard(cids)
                if action == "retire":
                    self.listing.retire(cids)

    def has_unconfirmed_orders(self) -> bool:
        return bool(self.index.value("SELECT 1 FROM unconfirmed"))

    def confirm_orders(self) -> None:
        """Once the journals have been read, sign again each order made here that an unknown one outnumbered.

        A home that was restored, or is a copy, may have signed before it knew the rest. A retirement always stands.
        """
        query = """SELECT cid, tag FROM unconfirmed CROSS JOIN orders USING (cid)
            WHERE unconfirmed.action = ?1 AND orders.action NOT IN (?1, 'retire')
            AND (?1 = 'retire' OR cid IN (SELECT cid FROM listed))"""
        if self.has_unconfirmed_orders():
            with self.index.writing():
                for action in ("archive", "retire", "restore"):
                    self.order(action, self.index.rows(query, action))
                self.index.change("DELETE FROM unconfirmed")

    def sign_again(self) -> None:
        """After a rotation of the release key, vouch with the new key for the records and orders held."""
        trust = self.trust_store.current
        has_current_key = self.keys.release.public == trust.root.release_key
        if self.index.setting("signed_epoch") == trust.release_epoch or not has_current_key:
            return
        with self.index.writing():
            for stored in self.blobs.of_kind(BlobKind.RECORD):
                if (blob := self.blobs.load(stored)) and (signed := opened(blob.data)).epoch < trust.release_epoch:
                    self.originate([sign(BlobKind.RECORD, signed.body, self.keys.release, trust, signed.slot)])
            self._restate_orders(trust.release_epoch)
            self.index.set_setting("signed_epoch", trust.release_epoch)

    def open_pending_records(self) -> None:
        """Try again the records that no data key fitted."""
        for cid in self.records.unopened():
            with self.index.writing():
                self.records.set_unopened(cid, False)
                if blob := self.blobs.get(cid):
                    self._open_record(blob)

    def _fitting(self, blobs: Iterable[Blob]) -> Iterator[Blob]:
        room = self.room_bytes()
        for blob in blobs:
            if blob.kind == BlobKind.SHARD and (room := room - len(blob.data) - HEADER_BYTES) < 0:
                raise MirrorFullError(self.folder)
            yield blob

    def _restate_orders(self, epoch: int) -> None:
        """Sign again, with this epoch's key, the orders from earlier epochs that still hold.

        An order against a shard that is still here, or retiring one that is listed, was not made by this home.
        """
        older = self.tombstones.signed_before(epoch)
        cids = [cid for cid, _, _ in older]
        here, listed = self.blobs.among(cids), self.listing.among(cids)
        if here:
            self.tombstones.cancel_orders(sorted(here))
            self.index.set_setting("audit", True)
        older = [(cid, tag, "archive" if cid in listed else action) for cid, tag, action in older if cid not in here]
        for action in ("archive", "retire", "drop"):
            self.order(action, [(cid, tag) for cid, tag, ordered in older if ordered == action])

    def _next_number(self, last: int | None) -> int:
        """Above `last`, and at least the time in µs, so that what a new machine writes before it syncs comes last."""
        return min(max((last or 0) + 1, int(self.seams.now() * 1e6)), 2**63 - 1)

    def _list_added(self, blobs: Sequence[Blob], first_id: int) -> None:
        self._list([(blob.cid, blob.tag, len(blob.data)) for blob in blobs if blob.kind == BlobKind.SHARD])

    def _list(self, shards: Sequence[tuple[bytes, bytes, int]]) -> None:
        if shards:
            self.listing.add(shards, self.clock.stamp())

    def _apply(self, metadata: Sequence[Blob]) -> None:
        """Open the records among these new blobs, and carry out the tokens and orders."""
        ordered: list[bytes] = []
        for blob in metadata:
            ordered += self.tombstones.note(blob)
            if blob.kind in (BlobKind.RECORD, BlobKind.ORDER):
                self._read_signed(blob)
        if tags := [blob.tag for blob in metadata if blob.kind == BlobKind.TOKEN]:
            self._erase(tags)
        if ordered:
            self._follow_orders(list(dict.fromkeys(ordered)))

    def _read_signed(self, blob: Blob) -> None:
        signed = opened(blob.data)
        if blob.kind == BlobKind.RECORD:
            self._open_record(blob)
        else:
            name = f"order/{signed.epoch}"
            self.index.set_setting(name, max(self.index.setting(name) or 0, decode(signed.body, VaultOrder).number))
        if signed.epoch < self.trust_store.current.release_epoch:
            self.index.set_setting("signed_epoch", None)

    def _open_record(self, blob: Blob) -> None:
        try:
            part = open_part(opened(blob.data).body, self.trust_store.current, self.keys.data)
            manifest = decode(part.data, Manifest) if part.log == MANIFEST_LOG else None
        except MalformedError as error:
            logger.warning("a record of the studio's history cannot be read: %s", error)
            self.records.set_unopened(blob.cid, True)
            return
        if part.log.startswith(SLOT_LOGS):
            if self.blobs.among([blob.cid]):  # Otherwise a newer record has the slot.
                self.records.replace(part)
        elif manifest is None:
            self.records.add(part)
        elif self.bundles.add(manifest, self.tombstones.erased([tag for _, tag, _, _ in manifest.shards])):
            self._list(self.bundles.confirmed([cid for cid, _, _, _ in manifest.shards]))

    def _erase(self, tags: Sequence[bytes]) -> None:
        self.blobs.erase(tags)
        self.bundles.mark_erased(tags)
        # A token does not say what it erased, and whoever follows the events must learn that after a rebuild too.
        for cids in batches(self.listing.erase(tags), count=LIST_MAX):
            note = b"\x01" + b"".join(cids)
            self.blobs.add([Blob(BlobKind.NOTE, cid_of(note), NO_TAG, note)])

    def _follow_orders(self, cids: Sequence[bytes]) -> None:
        """Update the listing for orders about these shards, whoever made them. It deletes nothing."""
        self._list(self.bundles.confirmed(cids))
        self.blobs.missing.forget_awaited(sorted(self.tombstones.ordered_out(cids)))
        self.listing.note_retired_elsewhere(cids)
        restored = sorted(self.listing.under_order("restore", cids))
        # A journal may list a restored shard before the order that lets it in.
        self.blobs.missing.note_awaited(sorted(set(restored) - self.blobs.among(restored)))

    def _recover(self, is_new: bool) -> None:
        is_rebuild = is_new and any((self.folder / "packs").glob("*.pack"))
        if is_rebuild:
            self.listing.number_events_above(self._next_number(None))  # Readers keep their place in the events.
            self.index.set_setting("audit", True)
        metadata = self.blobs.recover(is_new, keep_tails=False)
        for note in (blob.data for blob in metadata if blob.kind == BlobKind.NOTE):
            self.listing.log("erased", [note[start : start + _CID_BYTES] for start in range(1, len(note), _CID_BYTES)])
        self._apply(metadata)
        if is_rebuild:
            self.listing.log("retired", self.listing.retired())
