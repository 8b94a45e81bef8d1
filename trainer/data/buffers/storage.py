"""Where the buffers' rows lie: in numbered slots, with a rotating copy in numbered files.

A file never changes. A snapshot writes the rows that have no copy yet, and moves the rest out of files that are
mostly used up or hold erased samples. `rotate` deletes those files, once the snapshot itself is on disk.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path

import lz4.block
import lz4.frame
import numpy as np

from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError

UNSAVED = 0
SPARSE = 1 / 3  # A file with a smaller share of its rows still held is rewritten, which bounds the disk at 3×.
FILES_MAX = 512  # Past this, the smaller half is merged.
_CELL_OVERHEAD_BYTES = 150  # Python's, for a bytes object in a dict.
_MOVED_BYTES = 2**24
_PLACE = np.dtype([("source", "<i8"), ("start", "<i8"), ("file", "<i4"), ("length", "<i4")])


def _seek_and_read(descriptor: int, length: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, length)


_read_at = getattr(os, "pread", _seek_and_read)  # Windows has no pread.


class RowStore(ABC):
    def __init__(self, folder: Path, disk: Disk, slots: int, row_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._disk, self._row_bytes = folder, disk, row_bytes
        self._places = np.zeros(slots, _PLACE)
        self._files: dict[int, tuple[int, Array]] = {}  # The number of rows written, and all their sources.
        self._tainted: set[int] = set()
        self._last_file = max((int(path.stem) for path in folder.glob("*.rows")), default=UNSAVED)

    def put(self, slots: Array, rows: Array, sources: Array) -> None:
        self._places["source"][slots] = sources
        self._places["file"][slots] = UNSAVED
        self._hold(slots, rows)

    @abstractmethod
    def take(self, slots: Array) -> Array:
        """The rows as a matrix of bytes. The slots are free afterwards."""

    def sources(self, slots: Array) -> Array:
        return self._places["source"][slots]

    def erase(self, slots: Array, sources: Array) -> None:
        """Free `slots`. The next snapshot leaves no row of `sources` in any file, even one already drawn."""
        self.take(slots)
        self._tainted.update(number for number, (_, inside) in self._files.items() if np.isin(sources, inside).any())

    def snapshot(self, slots: Array) -> dict[str, Array]:
        """Make the rows in `slots`, which are all that are held, durable. Returns what `restore` needs."""
        numbers, counts = np.unique(self._places["file"][slots], return_counts=True)
        held = {int(number): int(count) for number, count in zip(numbers, counts, strict=True) if number != UNSAVED}
        stale = self._tainted | {
            number for number in self._files if held.get(number, 0) < SPARSE * self._files[number][0]
        }
        if len(held) > FILES_MAX:
            stale.update(sorted(held, key=held.__getitem__)[: FILES_MAX // 2])
        self._save(slots[np.isin(self._places["file"][slots], [UNSAVED, *stale])])
        self._files = {number: file for number, file in self._files.items() if number not in stale}
        self._tainted = set()
        return {
            "places": self._places[slots],
            "files": np.array(
                [(number, rows, len(inside)) for number, (rows, inside) in self._files.items()], np.int64
            ),
            "file_sources": np.concatenate([np.empty(0, np.int64), *(inside for _, inside in self._files.values())]),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        """Put the rows of a snapshot into the first slots."""
        self._places[: len(state["places"])] = state["places"]
        start = 0
        for number, rows, count in state["files"].tolist():
            self._files[number] = (rows, state["file_sources"][start : start + count])
            start += count
        with _reading(self._folder):
            self._load(len(state["places"]))

    def rotate(self) -> None:
        for path in [*self._folder.glob("*.rows"), *self._folder.glob(".*.part")]:
            if path.suffix == ".part" or int(path.stem) not in self._files:
                path.unlink()

    def close(self) -> None:  # noqa: B027
        """Release open files."""

    @abstractmethod
    def _hold(self, slots: Array, rows: Array) -> None: ...

    @abstractmethod
    def _save(self, slots: Array) -> None: ...

    @abstractmethod
    def _load(self, count: int) -> None: ...

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08}.rows"

    def _write(self, slots: Array, parts: list[bytes], starts: Array) -> None:
        self._last_file += 1
        self._disk.write(
            self._path(self._last_file), (b"".join(parts[at : at + 256]) for at in range(0, len(parts), 256))
        )
        self._places["file"][slots] = self._last_file
        self._places["start"][slots] = starts
        self._files[self._last_file] = (len(slots), np.unique(self.sources(slots)))


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, IndexError, lz4.block.LZ4BlockError) as error:
        raise MalformedError(f"the buffers' copy in {folder} is damaged: {error}") from error


class ResidentRows(RowStore):
    """Every row is in memory. A file is one lz4 frame, and a row that comes and goes between snapshots is in none."""

    def __init__(self, folder: Path, disk: Disk, slots: int, row_bytes: int) -> None:
        super().__init__(folder, disk, slots, row_bytes)
        self._rows = np.empty((slots, row_bytes), np.uint8)

    def take(self, slots: Array) -> Array:
        return self._rows.take(slots, axis=0)

    def _hold(self, slots: Array, rows: Array) -> None:
        self._rows[slots] = rows

    def _save(self, slots: Array) -> None:
        if len(slots):
            self._write(slots, [lz4.frame.compress(self.take(slots), content_checksum=True)], np.arange(len(slots)))

    def _load(self, count: int) -> None:
        for number in self._files:
            rows = np.frombuffer(lz4.frame.decompress(self._path(number).read_bytes()), np.uint8)
            slots = np.flatnonzero(self._places["file"][:count] == number)
            self._rows[slots] = rows.reshape(-1, self._row_bytes)[self._places["start"][slots]]


class SpilledRows(RowStore):
    """Each row is compressed by itself. Only the newest are in memory, and the rest are read from their files."""

    def __init__(self, folder: Path, disk: Disk, slots: int, row_bytes: int, memory_bytes: int) -> None:
        super().__init__(folder, disk, slots, row_bytes)
        self._memory_bytes = memory_bytes
        self._unsaved: dict[int, bytes] = {}
        self._unsaved_bytes = 0
        self._descriptors: dict[int, int] = {}

    def take(self, slots: Array) -> Array:
        size, rows = self._row_bytes, np.empty((len(slots), self._row_bytes), np.uint8)
        view = rows.reshape(-1).data
        with _reading(self._folder):
            for start, cell in zip(range(0, rows.size, size), self._cells(slots), strict=True):
                view[start : start + size] = lz4.block.decompress(cell, size)
        return rows

    def rotate(self) -> None:
        self.close()
        super().rotate()

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _hold(self, slots: Array, rows: Array) -> None:
        self._keep(slots, [lz4.block.compress(row, store_size=False) for row in rows])

    def _keep(self, slots: Array, cells: list[bytes]) -> None:
        self._unsaved.update(zip(slots.tolist(), cells, strict=True))
        self._unsaved_bytes += sum(map(len, cells)) + len(cells) * _CELL_OVERHEAD_BYTES
        if self._unsaved_bytes > self._memory_bytes:  # It only counts up, so it may be too high.
            self._unsaved_bytes = sum(map(len, self._unsaved.values())) + len(self._unsaved) * _CELL_OVERHEAD_BYTES
            if self._unsaved_bytes > self._memory_bytes // 2:
                self._spill()

    def _cells(self, slots: Array) -> list[bytes]:
        """The compressed rows. Those in memory leave it."""
        places = self._places.take(slots)
        for number in set(places["file"].tolist()).difference(self._descriptors, [UNSAVED]):
            self._descriptors[number] = os.open(self._path(number), os.O_RDONLY | getattr(os, "O_BINARY", 0))
        return [
            self._unsaved.pop(slot) if number == UNSAVED else _read_at(self._descriptors[number], length, start)
            for slot, (_, start, number, length) in zip(slots.tolist(), places.tolist(), strict=True)
        ]

    def _spill(self) -> None:
        slots, cells = np.fromiter(self._unsaved, np.int64), list(self._unsaved.values())
        lengths = np.fromiter(map(len, cells), np.int64)
        self._write(slots, cells, lengths.cumsum() - lengths)
        self._places["length"][slots] = lengths
        self._unsaved, self._unsaved_bytes = {}, 0

    def _save(self, slots: Array) -> None:
        moving = slots[self._places["file"][slots] != UNSAVED]
        moving = moving[np.lexsort((self._places["start"][moving], self._places["file"][moving]))]
        for some in np.array_split(moving, len(moving) * self._row_bytes // _MOVED_BYTES + 1):
            self._keep(some, self._cells(some))
        if self._unsaved:
            self._spill()

    def _load(self, count: int) -> None:
        places = self._places[:count]
        sizes = {number: self._path(number).stat().st_size for number in self._files}
        for number, size in sizes.items():
            inside = places[places["file"] == number]
            if (inside["start"] + inside["length"]).max(initial=0) > size:
                raise ValueError(f"{self._path(number).name} is too short")
