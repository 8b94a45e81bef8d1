"""The crash-safe blob store: packs, and an index of them.

A blob is synced before the index names it. It leaves the index before its bytes are overwritten, and the index
remembers to overwrite them until that is done. Every read is checked against the CID. All calls block.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import Blob, BlobKind
from peerloom.datavault.store import packs
from peerloom.datavault.store.index import StoreIndex
from peerloom.datavault.store.packs import HEADER_BYTES
from peerloom.netflow.base.cid import cid_of, cid_text
from peerloom.netflow.base.seams import Seams

_SELECT = """SELECT blobs.id, kind, cid, tag, blobs.size, name, offset
    FROM blobs CROSS JOIN packs ON packs.id = pack WHERE """
_SPANS = f"SELECT name, offset, blobs.size + {HEADER_BYTES} FROM blobs CROSS JOIN packs ON packs.id = pack"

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


def _count(row: str, sign: str) -> str:
    return f"""INSERT INTO totals VALUES ({row}.kind, 1, {row}.size)
        ON CONFLICT DO UPDATE SET count = count {sign} 1, size = size {sign} {row}.size;
        UPDATE packs SET live = live {sign} ({row}.size + {HEADER_BYTES}) WHERE id = {row}.pack;"""


def _sum_packs(event: str, change: str) -> str:
    return f"""CREATE TRIGGER pack_{event[:6]} AFTER {event} ON packs
        BEGIN UPDATE settings SET value = value + {change} WHERE name = 'pack_bytes'; END"""


class BlobStore(StoreIndex):
    SCHEMA: ClassVar[Sequence[str]] = (
        *StoreIndex.SCHEMA,
        "CREATE TABLE packs (id INTEGER PRIMARY KEY, name TEXT UNIQUE, size INT, live INT)",
        """CREATE TABLE blobs (id INTEGER PRIMARY KEY AUTOINCREMENT,
            kind INT, cid BLOB UNIQUE, tag BLOB, size INT, pack INT, offset INT)""",
        "CREATE INDEX blobs_by_tag ON blobs (tag)",
        "CREATE INDEX blobs_by_pack ON blobs (pack)",
        "CREATE INDEX blobs_by_kind ON blobs (kind) WHERE kind > 1",
        "CREATE TABLE totals (kind INTEGER PRIMARY KEY, count INT, size INT)",
        "CREATE TABLE shreds (pack TEXT, offset INT, length INT)",  # A length of NULL is the whole file.
        "CREATE TABLE missing (cid BLOB PRIMARY KEY, kind INT, tag BLOB) WITHOUT ROWID",
        "CREATE INDEX missing_by_tag ON missing (tag)",
        f"CREATE TRIGGER added AFTER INSERT ON blobs BEGIN {_count('new', '+')} END",
        f"CREATE TRIGGER removed AFTER DELETE ON blobs BEGIN {_count('old', '-')} END",
        f"CREATE TRIGGER moved AFTER UPDATE ON blobs BEGIN {_count('old', '-')} {_count('new', '+')} END",
        "INSERT INTO settings VALUES ('pack_bytes', 0)",
        _sum_packs("INSERT", "new.size"),
        _sum_packs("UPDATE OF size", "new.size - old.size"),
        _sum_packs("DELETE", "-old.size"),
    )
    # Whether blobs that a crash left past the end of the index are kept. If not, a change is all or nothing.
    KEEPS_TAILS = True

    def __init__(self, folder: Path, seams: Seams) -> None:
        self.seams = seams
        self.totals = Totals({}, {}, 0, 0)  # As of this object's last change. Reading it takes no lock.
        self.damage_found = 0
        self._packs = folder / "packs"
        self._file: BinaryIO | None = None
        self._pack = (0, "", 0)  # The id, name and size of the pack that is open in _file.
        self._appended: dict[str, int] = {}  # Where this transaction began to write in each pack.
        self._shredding = False
        super().__init__(folder, seams.disk)

    def select(self, where: str, *values: object) -> list[Stored]:
        return list(map(Stored._make, self.rows(_SELECT + where, *values)))

    def select_among(self, where: str, among: Sequence[object]) -> list[Stored]:
        return list(map(Stored._make, self.rows_among(_SELECT + where, among)))

    def find(self, cid: bytes) -> Stored | None:
        return next(iter(self.select("cid = ?", cid)), None)

    def find_each(self, cids: Sequence[bytes]) -> list[Stored | None]:
        found = {stored.cid: stored for stored in self.select_among("cid IN (%s)", cids)}
        return list(map(found.get, cids))

    def has(self, cid: bytes) -> bool:
        return self.value("SELECT 1 FROM blobs WHERE cid = ?", cid) is not None

    def of_kind(self, kind: BlobKind) -> list[Stored]:
        """Not for shards, which may be millions."""
        return self.select("kind > 1 AND kind = ? ORDER BY blobs.id", kind)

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
            with self.reading():
                if self._file is not None:
                    self._file.flush()  # This transaction may have written it.
                for name, group in by_pack.items():
                    spans = [(stored.offset, stored.size) for stored in group]
                    read.update(zip(group, packs.read(self._packs / name, spans), strict=True))
            yield from [stored and self._checked(stored, *read[stored]) for stored in run]

    def _checked(self, stored: Stored, head: bytes, data: bytes) -> Blob | None:
        blob = Blob(BlobKind(stored.kind), stored.cid, stored.tag, data)
        intact = cid_of(data) == stored.cid
        if intact and head == packs.header(stored.pack, blob):
            return blob
        with self.writing():
            if self.find(stored.cid) != stored:  # Moved or removed since it was looked up.
                return self.get(stored.cid)
            self.damage_found += 1
            logger.warning("the stored copy of %s is damaged", cid_text(stored.cid))
            if intact:
                self._move(stored, blob)
                return blob
            self.remove([stored])
            self.note_missing(stored.cid, stored.kind, stored.tag)
        return None

    def among(self, cids: Sequence[bytes]) -> set[bytes]:
        """Those of `cids` that are here."""
        return {cid for (cid,) in self.rows_among("SELECT cid FROM blobs WHERE cid IN (%s)", cids)}

    def add(self, blobs: Sequence[Blob]) -> None:
        """Store up to LIST_MAX blobs, inside a transaction. A repeat is checked, and replaces a damaged copy."""
        new = {blob.cid: blob for blob in blobs}
        for held in self.get_many(list(new)):
            del new[held.cid]
        if new:
            self._index([(blob, *self._append(blob)) for blob in new.values()])

    def remove(self, found: Sequence[Stored]) -> None:
        """Forget blobs, inside a transaction. Their bytes are overwritten when that ends."""
        ids = [stored.id for stored in found]
        self.rows_among(f"INSERT INTO shreds {_SPANS} WHERE blobs.id IN (%s)", ids)
        self.rows_among("DELETE FROM blobs WHERE id IN (%s)", ids)

    def note_missing(self, cid: bytes, kind: int, tag: bytes | None) -> None:
        self.change("INSERT OR IGNORE INTO missing VALUES (?, ?, ?)", cid, kind, tag)

    def compact(self, waste: float = 0.25) -> bool:
        """Rewrite one pack of which more than this share is zeros. False if there is none."""
        query = "SELECT id, name FROM packs WHERE size - live > size * ? ORDER BY live LIMIT 1"
        if not self.rows(query, waste):
            return False
        with self.writing():
            for number, name in self.rows(query, waste):
                if number == self.value("SELECT max(id) FROM packs"):
                    self._start_pack()
                found = self.select("pack = ?", number)
                for stored, blob in zip(found, self.load_each(found), strict=True):
                    if blob and self.find(stored.cid) == stored:
                        self._move(stored, blob, shred=False)
                self.sql.execute("DELETE FROM packs WHERE id = ?", (number,))
                self._shred(name, 0, None)
        return True

    def _index(self, placed: Sequence[tuple[Blob, int, int]]) -> None:
        # Few statements, since a worker thread waits for the interpreter lock after each one.
        rows = [(int(blob.kind), blob.cid, blob.tag, len(blob.data), pack, offset) for blob, pack, offset in placed]
        statement = "INSERT INTO blobs VALUES " + ",".join(["(NULL, ?, ?, ?, ?, ?, ?)"] * len(rows))
        last_id = self.sql.execute(statement, [value for row in rows for value in row]).lastrowid
        assert last_id is not None
        self.rows_among("DELETE FROM missing WHERE cid IN (%s)", [row[1] for row in rows])
        self._added([blob for blob, _, _ in placed], last_id - len(rows) + 1)

    def _added(self, blobs: Sequence[Blob], first_id: int) -> None:
        """Called for the blobs that enter the index, new or found in a pack."""

    def _move(self, stored: Stored, blob: Blob, shred: bool = True) -> None:
        self.sql.execute("UPDATE blobs SET pack = ?, offset = ? WHERE id = ?", (*self._append(blob), stored.id))
        if shred:
            self._shred(stored.pack, stored.offset, HEADER_BYTES + stored.size)

    def _shred(self, pack: str, offset: int, length: int | None) -> None:
        self.sql.execute("INSERT INTO shreds VALUES (?, ?, ?)", (pack, offset, length))

    def _append(self, blob: Blob) -> tuple[int, int]:
        if self._file is None and (last := self.rows("SELECT id, name, size FROM packs ORDER BY id DESC LIMIT 1")):
            self._open_pack(*last[0])
        if self._file is None or self._pack[2] >= packs.PACK_BYTES:
            self._start_pack()
        assert self._file is not None
        number, name, offset = self._pack
        self._file.write(packs.header(name, blob))
        self._file.write(blob.data)
        self._pack = (number, name, offset + HEADER_BYTES + len(blob.data))
        return number, offset

    def _start_pack(self) -> None:
        self._close_pack()
        number = (self.value("SELECT max(id) FROM packs") or 0) + 1
        name = packs.pack_name(number, self.seams.rng.randbytes(8))
        self.sql.execute("INSERT INTO packs VALUES (?, ?, 0, 0)", (number, name))
        self._open_pack(number, name, 0)

    def _open_pack(self, number: int, name: str, size: int) -> None:
        path = self._packs / name
        if new := not path.exists():
            self._packs.mkdir(exist_ok=True)
            path.touch(0o600)
        self._appended.setdefault(name, size)
        if new:
            self.disk.sync(self._packs)
        self._file = path.open("r+b", buffering=2**19)
        if self._file.seek(0, os.SEEK_END) != size:
            self._file.truncate(self._file.seek(size))
        self._pack = (number, name, size)

    def _close_pack(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            file.close()
            number, name, size = self._pack
            self.disk.sync(self._packs / name)
            self.sql.execute("UPDATE packs SET size = ? WHERE id = ?", (size, number))

    def _before_commit(self) -> None:
        self._close_pack()
        self._appended.clear()

    def _before_rollback(self) -> None:
        appended, self._appended = self._appended, {}
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        finally:
            for name, size in appended.items():
                if size:
                    os.truncate(self._packs / name, size)
                else:
                    (self._packs / name).unlink()

    def _after_commit(self) -> None:
        if not self._shredding and self.value("SELECT 1 FROM shreds"):
            self._shredding = True
            try:
                with self.writing():
                    self._overwrite()
            finally:
                self._shredding = False
        self.refresh_totals()

    def refresh_totals(self) -> None:
        (_, damaged, pack_bytes), *kinds = self.rows(
            """SELECT 0, count(*), (SELECT value FROM settings WHERE name = 'pack_bytes') FROM missing
            WHERE tag IS NOT NULL UNION ALL SELECT kind, count, size FROM totals ORDER BY 1"""
        )
        counts, sizes = {kind: count for kind, count, _ in kinds}, {kind: size for kind, _, size in kinds}
        self.totals = Totals(counts, sizes, pack_bytes, damaged)

    def _overwrite(self) -> None:
        for name, rows in groupby(self.rows("SELECT * FROM shreds ORDER BY pack, offset"), lambda row: row[0]):
            path, spans = self._packs / name, [row[1:] for row in rows]
            if not path.exists():
                continue
            whole = any(length is None for _, length in spans)
            packs.zero(path, [(0, path.stat().st_size)] if whole else spans)  # Freed blocks must hold no copy.
            self.disk.sync(path)
            if whole:
                path.unlink()
        self.sql.execute("DELETE FROM shreds")

    def _opened(self, fresh: bool) -> None:
        self._packs.mkdir(exist_ok=True)
        if fresh:
            self.disk.sync(self.folder)
            self.disk.sync(self.folder.parent)
        known = dict(self.rows("SELECT name, size FROM packs"))
        doomed = {name for (name,) in self.rows("SELECT pack FROM shreds WHERE length IS NULL")}
        paths = [path for path in sorted(self._packs.iterdir()) if packs.PACK_NAME.fullmatch(path.name)]
        if fresh and paths:
            self.rebuilds += 1
            logger.warning("rebuilding the index of %s from %d packs", self.folder, len(paths))
        for path in paths:
            indexed, size = known.get(path.name, 0), path.stat().st_size
            if path.name in doomed or (size <= indexed and path.name in known):
                continue
            if fresh or self.KEEPS_TAILS:
                self._adopt(path, indexed, size)
            elif path.name in known:
                os.truncate(path, indexed)
            else:
                self._shred(path.name, 0, None)

    def _adopt(self, path: Path, start: int, size: int) -> None:
        """Index the end of a pack. What is damaged or doubled there is overwritten, since no erasure could find it."""
        self.disk.sync(path)
        query = "INSERT INTO packs VALUES (NULL, ?1, ?2, 0) ON CONFLICT (name) DO UPDATE SET size = ?2"
        self.sql.execute(query, (path.name, size))
        number = self.value("SELECT id FROM packs WHERE name = ?", path.name)
        for offset, blob in packs.scan(path, start):
            if not self.has(blob.cid):
                self._index([(blob, number, offset)])
                if offset > start:
                    self._shred(path.name, start, offset - start)
                start = offset + HEADER_BYTES + len(blob.data)
        if size > start:
            self._shred(path.name, start, size - start)
