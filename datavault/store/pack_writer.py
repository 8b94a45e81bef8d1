"""Changes the pack files in step with the index's transactions. It owns the tables `packs` and `shreds`.

What a transaction appended is synced before it commits, and cut off again if it rolls back. What it removed is listed
in `shreds`, and overwritten after the commit, so a crash in between leaves that to the next commit.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import BinaryIO

from peerloom.datavault.exchange.blob import Blob
from peerloom.datavault.store import packs
from peerloom.datavault.store.index import StoreIndex
from peerloom.netflow.base.seams import Seams


class PackWriter:
    def __init__(self, index: StoreIndex, seams: Seams, on_commit: Callable[[], None]) -> None:
        self.folder = index.folder / "packs"
        self._index = index
        self._seams = seams
        self._on_commit = on_commit
        self._file: BinaryIO | None = None
        self._pack = (0, "", 0)  # The id, name and size of the pack that is open in _file.
        self._appended: dict[str, int] = {}  # Where this transaction began to write in each pack.
        self._shredding = False

    def append(self, blob: Blob) -> tuple[int, int]:
        """Write a blob after the last, and return its pack's id and its offset."""
        newest = "SELECT id, name, size FROM packs ORDER BY id DESC LIMIT 1"
        if self._file is None and (last := self._index.rows(newest)):
            self._open_pack(*last[0])
        if self._file is None or self._pack[2] >= packs.PACK_BYTES:
            self._start_pack()
        assert self._file is not None
        number, name, offset = self._pack
        self._file.write(packs.header(name, blob))
        self._file.write(blob.data)
        self._pack = (number, name, offset + packs.HEADER_BYTES + len(blob.data))
        return number, offset

    def flush(self) -> None:
        """Let readers see what this transaction has appended."""
        if self._file is not None:
            self._file.flush()

    def shred(self, spans: Iterable[tuple[str, int, int | None]]) -> None:
        """Overwrite each (pack, offset, length) after the commit. A length of None deletes the whole file."""
        self._index.insert("INSERT INTO shreds", spans)

    def sparsest(self, waste: float) -> tuple[int, str] | None:
        """The id and name of the emptiest pack of which more than this share is zeros."""
        query = "SELECT id, name FROM packs WHERE size - live > size * ? ORDER BY live LIMIT 1"
        return next(iter(self._index.rows(query, waste)), None)

    def stop_appending_to(self, number: int) -> None:
        if number == self._index.value("SELECT max(id) FROM packs"):
            self._start_pack()

    def delete(self, number: int, name: str) -> None:
        self._index.change("DELETE FROM packs WHERE id = ?", number)
        self.shred([(name, 0, None)])

    def tails(self, keep: bool) -> Iterator[tuple[int, str, int, int]]:
        """The bytes past the indexed end of each pack, as its id, name, start and end. Unless `keep`, they are cut."""
        index = self._index
        known = dict(index.rows("SELECT name, size FROM packs"))
        doomed = set(index.column("SELECT pack FROM shreds WHERE length IS NULL"))
        for path in packs.files(self.folder):
            indexed, size = known.get(path.name, 0), path.stat().st_size
            if path.name in doomed or (size <= indexed and path.name in known):
                continue
            if keep:
                index.disk.sync(path)
                query = "INSERT INTO packs VALUES (NULL, ?1, ?2, 0) ON CONFLICT (name) DO UPDATE SET size = ?2"
                index.change(query, path.name, size)
                yield index.value("SELECT id FROM packs WHERE name = ?", path.name), path.name, indexed, size
            elif path.name in known:
                os.truncate(path, indexed)
            else:
                self.shred([(path.name, 0, None)])

    def prepare(self) -> None:
        """Make this transaction's blobs durable, just before it commits."""
        self._close_pack()
        self._appended.clear()

    def abort(self) -> None:
        """Cut off what this transaction appended."""
        appended, self._appended = self._appended, {}
        file, self._file = self._file, None
        try:
            if file is not None:
                file.close()
        finally:
            for name, size in appended.items():
                if size:
                    os.truncate(self.folder / name, size)
                else:
                    (self.folder / name).unlink()

    def committed(self) -> None:
        """Overwrite what was removed. That is a transaction too, whose own commit must not start another."""
        if not self._shredding and self._index.value("SELECT 1 FROM shreds"):
            self._shredding = True
            try:
                with self._index.writing():
                    shreds = self._index.rows("SELECT * FROM shreds ORDER BY pack, offset")
                    for name, rows in groupby(shreds, lambda row: row[0]):
                        self._overwrite(name, [row[1:] for row in rows])
                    self._index.change("DELETE FROM shreds")
            finally:
                self._shredding = False
        self._on_commit()

    def _overwrite(self, name: str, spans: list[tuple[int, int]]) -> None:
        if (path := self.folder / name).exists():
            whole = any(length is None for _, length in spans)
            packs.zero(path, [(0, path.stat().st_size)] if whole else spans)  # Freed blocks must hold no copy.
            self._index.disk.sync(path)
            if whole:
                path.unlink()

    def _start_pack(self) -> None:
        self._close_pack()
        number = (self._index.value("SELECT max(id) FROM packs") or 0) + 1
        name = packs.pack_name(number, self._seams.rng.randbytes(8))
        self._index.change("INSERT INTO packs VALUES (?, ?, 0, 0)", number, name)
        self._open_pack(number, name, 0)

    def _open_pack(self, number: int, name: str, size: int) -> None:
        path = self.folder / name
        if new := not path.exists():
            self.folder.mkdir(exist_ok=True)
            path.touch(0o600)
        self._appended.setdefault(name, size)
        if new:
            self._index.disk.sync(self.folder)
        self._file = path.open("r+b", buffering=2**19)
        if self._file.seek(0, os.SEEK_END) != size:
            self._file.truncate(self._file.seek(size))
        self._pack = (number, name, size)

    def _close_pack(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            file.close()
            number, name, size = self._pack
            self._index.disk.sync(self.folder / name)
            self._index.change("UPDATE packs SET size = ? WHERE id = ?", size, number)
