"""The last requests to record, in a file, so that one sent again to a restarted daemon is still stored once.

A request is noted with its place in the spool before it is written, and the place is cleared after. A daemon that
died in between has answered nothing and sealed none of it, so the next one erases that part and takes the retry.
A cleared place has no segment, and its offset says whether samples were dropped.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable
from pathlib import Path

from peerloom.netflow.base.disk import Disk
from peerloom.node.spool.reader import SpoolReader
from peerloom.node.spool.records import SESSION, Position, spool_folder

_FILE_NAME = "requests-1"  # The number is the format's.
_ENTRY = struct.Struct("<Q16s32sQ")  # Serial, digest, then the segment and offset of a request that is being written.
_ENTRIES = 4096  # A retry is of a request that had no answer yet, and there are only 256 connections.


class RetryLog:
    """Open it before anything seals or records in the home."""

    def __init__(self, home: Path, disk: Disk) -> None:
        folder = spool_folder(home)
        (folder / _FILE_NAME).touch(0o600)
        self._file = (folder / _FILE_NAME).open("r+b", buffering=0)
        data = self._file.read(_ENTRIES * _ENTRY.size)
        entries = list(_ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size]))
        # Whether each request that an earlier daemon answered was kept.
        self.earlier = {digest: not dropped for _, digest, segment, dropped in entries if not any(segment)}
        self._serial, _, segment, offset = max(entries, default=(0, b"", b"", 0))
        if any(segment):
            _erase_from(SpoolReader(folder, disk), (segment.rstrip(b"\0").decode(errors="replace"), offset))
            self._note(b"")

    def write(self, digest: bytes, position: Position, record: Callable[[], bool]) -> bool:
        """Note a request around `record`, which returns whether all its samples were kept."""
        self._serial += 1
        self._note(digest, position)
        kept = False
        try:
            return (kept := record())
        finally:
            self._note(digest, ("", int(not kept)))

    def close(self) -> None:
        self._file.close()

    def _note(self, digest: bytes, position: Position = ("", 0)) -> None:
        with contextlib.suppress(OSError):  # A disk this full takes no samples either.
            self._file.seek(self._serial % _ENTRIES * _ENTRY.size)
            self._file.write(_ENTRY.pack(self._serial % 2**64, digest, position[0].encode(), position[1]))


def _erase_from(spool: SpoolReader, start: Position) -> None:
    later = (record for record in spool.records(start) if (record.segment, record.end) > start)
    spool.blank([record.span for record in itertools.takewhile(lambda record: record.kind != SESSION, later)])
