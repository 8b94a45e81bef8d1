"""The reading end of the spool. The game may be appending at the same time, or may have died in mid-record."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64_intdigest

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.wire import check_format
from peerloom.node.spool.records import BLANK, HEAD, MAGIC, SPOOL_FORMAT, Position, segment_names

START: Position = ("", 0)
DAMAGED = 255  # The kind given to bytes that are not what the game wrote.
_PAYLOAD_BYTES_MAX = 2**23  # Twice the largest row.


Span = tuple[str, int, int]  # Segment, start, end.


class SpoolRecord(NamedTuple):
    kind: int
    slot: int
    payload: bytes
    segment: str
    end: int  # The offset after it.

    @property
    def span(self) -> "Span":
        return self.segment, self.end - len(self.payload) - HEAD.size, self.end


def _next_record(file: BinaryIO, name: str, offset: int) -> SpoolRecord | None:
    """The record at `offset`, where the file stands. None where nothing has been written."""
    head = file.read(HEAD.size)
    label, length, checksum = HEAD.unpack(head.ljust(HEAD.size, b"\0"))
    if not (label or length or checksum):
        return None
    payload = file.read(min(length, _PAYLOAD_BYTES_MAX))
    kind = label & 255
    if len(payload) != length or (kind != BLANK and xxh3_64_intdigest(payload, label) != checksum):
        kind = DAMAGED
    return SpoolRecord(kind, label >> 8, payload, name, offset + len(head) + len(payload))


class SpoolReader:
    def __init__(self, folder: Path, disk: Disk) -> None:
        self._folder = folder
        self._disk = disk
        self._wiped = START
        self._emptied: set[str] = set()  # Segments that could only be zeroed, and are still to be deleted.

    def records(self, after: Position) -> Iterator[SpoolRecord]:
        """Every whole record from `after` on, in order."""
        names = segment_names(self._folder)
        if after[0] in names:
            names = names[names.index(after[0]) :]
        # Found before any is read: a segment is known to be finished only if a later one was in use by then.
        last = next((name for name in reversed(names) if self._in_use(name)), "")
        for name in names:
            if name <= last:
                with contextlib.suppress(FileNotFoundError):
                    offset = self._unwiped(name) if after == START else after[1] if name == after[0] else len(MAGIC)
                    yield from self._segment(name, offset, name != last)

    def newest(self) -> str:
        return max(segment_names(self._folder), default="")

    def held_bytes(self) -> int:
        held = 0
        for name in segment_names(self._folder):
            with contextlib.suppress(FileNotFoundError):
                held += (self._folder / name).stat().st_size
        return held

    def release(self, cursor: Position) -> None:
        """Delete the segments before the cursor's. If a power cut took that one, those here may be newer, and stay."""
        names = segment_names(self._folder)
        for name in names[: names.index(cursor[0])] if cursor[0] in names else ():
            try:
                (self._folder / name).unlink(missing_ok=True)
                self._emptied.discard(name)
            except OSError:  # Windows refuses while it is open or mapped. Its samples must go now all the same.
                if name not in self._emptied:
                    self._zero(name, len(MAGIC), sys.maxsize)
                    self._emptied.add(name)

    def wipe(self, cursor: Position) -> None:
        """Zero what precedes the cursor in its segment, so that no sample outlasts its sealing in the clear."""
        name, end = cursor
        start = self._wiped[1] if self._wiped[0] == name else len(MAGIC)
        if start < end:
            self._zero(name, start, end)
            self._wiped = cursor

    def blank(self, spans: Iterable[Span]) -> None:
        """Erase runs of records. A crash leaves every other record readable."""
        by_segment: dict[str, list[tuple[int, int]]] = {}
        for name, start, end in spans:
            by_segment.setdefault(name, []).append((start, end))
        for name, runs in by_segment.items():
            with contextlib.suppress(FileNotFoundError), (self._folder / name).open("r+b", buffering=0) as file:
                for start, end in runs:
                    file.seek(start)
                    file.write(HEAD.pack(BLANK, end - start - HEAD.size, 0))
                    file.write(bytes(end - start - HEAD.size))
                self._disk.sync(self._folder / name)

    def _zero(self, name: str, start: int, end: int) -> None:
        with contextlib.suppress(FileNotFoundError), patiently((self._folder / name).open, "r+b") as file:
            file.seek(start)
            file.write(bytes(max(0, min(end, os.fstat(file.fileno()).st_size) - start)))

    def _in_use(self, name: str) -> bool:
        try:
            with (self._folder / name).open("rb", buffering=0) as file:
                magic = file.read(len(MAGIC))
        except FileNotFoundError:
            return False
        if len(magic) == len(MAGIC) and magic[:-1] == MAGIC[:-1] and magic[-1] > SPOOL_FORMAT:
            check_format("the spool", magic[-1], SPOOL_FORMAT)
        return any(magic)

    def _unwiped(self, name: str, seen: int = 0) -> int:
        """Where a segment's first record starts. If the cursor was lost, zeros stand for what was sealed."""
        with (self._folder / name).open("rb") as file:
            file.seek(len(MAGIC))
            rest = b""
            while not rest and (chunk := file.read(2**16)):
                rest = chunk.lstrip(b"\0")
            offset = file.tell() - len(rest)
        return offset if offset in (seen, len(MAGIC)) else self._unwiped(name, offset)  # The game may overtake a scan.

    def _segment(self, name: str, offset: int, finished: bool) -> Iterator[SpoolRecord]:
        with (self._folder / name).open("rb", buffering=2**16) as file:
            file.seek(offset)
            while record := _next_record(file, name, offset):
                if record.kind == DAMAGED and not finished:
                    again = self._look_again(record, offset)
                    if again != record:
                        if again is not None:
                            yield from self._segment(name, offset, finished)
                        return
                yield record
                offset = record.end

    def _look_again(self, suspect: SpoolRecord, offset: int) -> SpoolRecord | None:
        """None while the game may still be writing it: that is, until a sound record follows it."""
        with (self._folder / suspect.segment).open("rb", buffering=0) as file:
            file.seek(suspect.end)
            following = _next_record(file, suspect.segment, suspect.end)
            if following is None or following.kind == DAMAGED:
                return None
            file.seek(offset)
            return _next_record(file, suspect.segment, offset)
