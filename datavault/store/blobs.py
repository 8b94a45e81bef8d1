"""The crash-safe blob store: packs, and an index of them.

A blob is synced before the index names it. It leaves the index before its bytes are overwritten, and the index
remembers to overwrite them until that is done. Every read is checked against the CID. All calls block.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import CONTENT, Blob, BlobKind
from peerloom.datavault.store import packs
from peerloom.datavault.store.index import StoreIndex
from peerloom.datavault.store.missing import MissingBlobs
from peerloom.datavault.store.pack_writer import PackWriter
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.netflow.base.cid import cid_of, cid_text
from peerloom.netflow.base.seams import Seams

_SELECT = """SELECT blobs.id, kind, cid, tag, blobs.size, name, offset
    FROM blobs CROSS JOIN packs ON packs.id = pack WHERE """

logger = logging.getLogger(__name__)


class Stored(NamedTuple):
    id: int  # Rises with each blob that is added.
    kind: int
    cid: bytes
    tag: bytes
    size: int
    pack: str
    offset: int


class Totals(NamedTuple):
    counts: dict[int, int]  # By kind.
    sizes: dict[int, int]
    pack_bytes: int  # With headers, and the zeros that compaction has yet to reclaim.
    damaged: int


def size_of(stored: Stored | None) -> int:
    return stored.size if stored else 0


class BlobStore:
    """It owns the table `blobs`, from which triggers keep `totals`."""

    def __init__(
        self,
        index: StoreIndex,
        seams: Seams,
        on_added: Callable[[Sequence[Blob], int], None],
        on_removed: Callable[[Sequence[Stored]], None] = lambda found: None,
    ) -> None:
        """Inside the transaction, `on_added` is given new blobs and the id of the first, and `on_removed` old ones."""
        self.totals = Totals({}, {}, 0, 0)  # As of this object's last change. Reading it takes no lock.
        self.damage_found = 0
        self.rebuilds = 0
        self.missing = MissingBlobs(index)
        self._index = index
        self._packs = index.participant = PackWriter(index, seams, on_commit=self.refresh_totals)
        self._on_added = on_added
        self._on_removed = on_removed

    def find(self, cid: bytes) -> Stored | None:
        return next(iter(self._select("cid = ?", cid)), None)

    def find_each(self, cids: Sequence[bytes]) -> list[Stored | None]:
        found = {stored.cid: stored for stored in self._select_among("cid IN (%s)", cids)}
        return list(map(found.get, cids))

    def has(self, cid: bytes) -> bool:
        return self._index.value("SELECT 1 FROM blobs WHERE cid = ?", cid) is not None

    def among(self, cids: Sequence[bytes]) -> set[bytes]:
        """Those of `cids` that are here."""
        return self._index.found_among("SELECT cid FROM blobs WHERE cid IN (%s)", cids)

    def tags_among(self, tags: Sequence[bytes], kind: BlobKind | None = None) -> set[bytes]:
        """Those of `tags` that a blob has, of this kind or of any."""
        of_kind = f"+kind = {kind} AND" if kind else ""
        return self._index.found_among(f"SELECT tag FROM blobs WHERE {of_kind} tag IN (%s)", tags)

    def tagged(self, tags: Sequence[bytes], kind: BlobKind) -> list[Stored]:
        return self._select_among(f"+kind = {kind} AND tag IN (%s)", tags)

    def of_kind(self, kind: BlobKind) -> list[Stored]:
        """All at once. Shards may be millions, so a daemon reads those with `after`."""
        indexed = "" if kind == BlobKind.SHARD else "kind > 1 AND"
        return self._select(f"{indexed} kind = ? ORDER BY blobs.id", kind)

    def after(self, last_id: int, limit: int) -> list[Stored]:
        return self._select("blobs.id > ? ORDER BY blobs.id LIMIT ?", last_id, limit)

    def last_id(self) -> int:
        return self._index.value("SELECT max(id) FROM blobs") or 0

    def get(self, cid: bytes) -> Blob | None:
        """The blob, unless it is absent. One found damaged is removed, and listed as missing."""
        stored = self.find(cid)
        return stored and self.load(stored)

    def get_many(self, cids: Sequence[bytes]) -> list[Blob]:
        """Those that are here and intact."""
        return list(filter(None, self.load_each(self.find_each(cids))))

    def load(self, stored: Stored) -> Blob | None:
        return next(self.load_each([stored]))

    def load_each(self, found: Iterable[Stored | None]) -> Iterator[Blob | None]:
        """As `get` for each. It reads a message's worth at a time, and writers get their turn in between."""
        for run in batches(found, size_of):
            by_pack: dict[str, list[Stored]] = {}
            for stored in filter(None, run):
                by_pack.setdefault(stored.pack, []).append(stored)
            read: dict[Stored, tuple[bytes, bytes]] = {}
            with self._index.reading():
                self._packs.flush()
                for name, group in by_pack.items():
                    spans = [(stored.offset, stored.size) for stored in group]
                    read.update(zip(group, packs.read(self._packs.folder / name, spans), strict=True))
            yield from [stored and self._checked(stored, *read[stored]) for stored in run]

    def add(self, blobs: Sequence[Blob]) -> list[Blob]:
        """Store blobs, inside a transaction, and return the new ones. A repeat replaces a copy that is damaged."""
        new = {blob.cid: blob for blob in blobs}
        for held in self.get_many(list(new)):
            del new[held.cid]
        if new:
            self._insert([(blob, *self._packs.append(blob)) for blob in new.values()])
        return list(new.values())

    def remove(self, found: Sequence[Stored]) -> None:
        """Forget blobs, inside a transaction. Their bytes are overwritten when that ends."""
        # Looked up again, since loading a blob whose header is damaged moves it.
        if found := self._select_among("blobs.id IN (%s)", [stored.id for stored in found]):
            self._on_removed(found)
            self._shred(found)
            self._index.change_among("DELETE FROM blobs WHERE id IN (%s)", [stored.id for stored in found])

    def erase(self, tags: Sequence[bytes]) -> None:
        """Remove the shards with these tags, and stop looking for those that are missing."""
        self.remove(self.tagged(tags, BlobKind.SHARD))
        self.missing.forget_erased(tags)

    def discard(self, cids: Sequence[bytes]) -> None:
        """Remove the shards and chunks with these CIDs, and stop looking for those that are missing."""
        self.missing.forget(cids)
        self.remove([stored for stored in self.find_each(cids) if stored and stored.kind in CONTENT])

    def compact(self, waste: float = 0.25) -> bool:
        """Rewrite one pack of which more than this share is zeros. False if there is none."""
        if not self._packs.sparsest(waste):
            return False
        with self._index.writing():
            if pack := self._packs.sparsest(waste):
                self._packs.stop_appending_to(pack[0])
                found = self._select("pack = ?", pack[0])
                for stored, blob in zip(found, self.load_each(found), strict=True):
                    if blob and self.find(stored.cid) == stored:
                        self._move(stored, blob)
                self._packs.delete(*pack)
        return True

    def recover(self, is_new: bool, keep_tails: bool) -> list[Blob]:
        """Index what the packs hold and the index does not, and return the metadata among that.

        Unless the index is new, that is what a crash left. Without `keep_tails` it is dropped, so that a change is all
        or nothing. What is damaged or doubled there is overwritten, since no erasure could find it.
        """
        folder, metadata = self._packs.folder, []
        folder.mkdir(exist_ok=True)
        if is_new:
            self._index.disk.sync(folder.parent)
            self._index.disk.sync(folder.parent.parent)
        if is_new and (paths := packs.files(folder)):
            self.rebuilds += 1
            logger.warning("rebuilding the index of %s from %d packs", folder.parent, len(paths))
        for number, name, start, end in self._packs.tails(keep=is_new or keep_tails):
            gaps = []
            for offset, blob in packs.scan(folder / name, start):
                if not self.has(blob.cid):
                    self._insert([(blob, number, offset)])
                    if blob.kind not in CONTENT:
                        metadata.append(blob)
                    gaps.append((start, offset))
                    start = offset + HEADER_BYTES + len(blob.data)
            self._packs.shred((name, low, high - low) for low, high in [*gaps, (start, end)] if high > low)
        return metadata

    def refresh_totals(self) -> None:
        (_, damaged, pack_bytes), *kinds = self._index.rows(
            """SELECT 0, count(*), (SELECT value FROM settings WHERE name = 'pack_bytes') FROM missing
            WHERE tag IS NOT NULL UNION ALL SELECT kind, count, size FROM totals ORDER BY 1"""
        )
        counts, sizes = {kind: count for kind, count, _ in kinds}, {kind: size for kind, _, size in kinds}
        self.totals = Totals(counts, sizes, pack_bytes, damaged)

    def _select(self, where: str, *values: object) -> list[Stored]:
        return list(map(Stored._make, self._index.rows(_SELECT + where, *values)))

    def _select_among(self, where: str, among: Sequence[object]) -> list[Stored]:
        return list(map(Stored._make, self._index.rows_among(_SELECT + where, among)))

    def _checked(self, stored: Stored, head: bytes, data: bytes) -> Blob | None:
        blob = Blob(BlobKind(stored.kind), stored.cid, stored.tag, data)
        intact = cid_of(data) == stored.cid
        if intact and head == packs.header(stored.pack, blob):
            return blob
        with self._index.writing():
            if self.find(stored.cid) != stored:  # Moved or removed since it was looked up.
                return self.get(stored.cid)
            self.damage_found += 1
            logger.warning("the stored copy of %s is damaged", cid_text(stored.cid))
            if intact:
                self._move(stored, blob)
                self._shred([stored])
                return blob
            self.remove([stored])
            self.missing.note_damaged(stored.cid, stored.kind, stored.tag)
        return None

    def _insert(self, placed: Sequence[tuple[Blob, int, int]]) -> None:
        rows = [(None, int(blob.kind), blob.cid, blob.tag, len(blob.data), *place) for blob, *place in placed]
        last_id = self._index.insert("INSERT INTO blobs", rows)
        blobs = [blob for blob, _, _ in placed]
        self.missing.forget([blob.cid for blob in blobs])
        self._on_added(blobs, last_id - len(rows) + 1)

    def _move(self, stored: Stored, blob: Blob) -> None:
        self._index.change("UPDATE blobs SET pack = ?, offset = ? WHERE id = ?", *self._packs.append(blob), stored.id)

    def _shred(self, found: Sequence[Stored]) -> None:
        self._packs.shred((stored.pack, stored.offset, HEADER_BYTES + stored.size) for stored in found)
