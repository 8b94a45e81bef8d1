"""The writing end of the spool.

An append is one `write` system call, so it survives the death of the process the moment it returns, and a full disk
makes it fail and do no harm. Segments are never mapped into memory: on a copy-on-write file system (APFS, Btrfs, ZFS)
a store to a mapped page needs new disk space, and the system ends a process that finds none with SIGBUS.
"""

import contextlib
import ctypes
import errno
import functools
import itertools
import math
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_64_intdigest

from peerloom.netflow.base.disk import Disk
from peerloom.node.spool.records import HEAD, MAGIC, Position, segment_name, segment_names

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)

_SEGMENT_BYTES_MIN = 2**17
_SEGMENT_BYTES_MAX = 2**25
_SEGMENT_ROWS = 256  # At least, so that a spare is ready long before a game that records frames needs it.
_GROW_BELOW_S = 2.0  # A segment that fills faster than this is followed by larger ones.
_LEAVE_FREE_BYTES = 2**27  # For the game's saves, and for sealing, without which the spool could never empty.
_RETRY_S = 0.1  # How long a refusal stands, so that a full spool costs the game next to nothing.
_pack_head = HEAD.pack

# The C library's `write`, which PyDLL calls without releasing the interpreter's lock. `os.write` releases it, and
# if the game has another busy thread, each sample then waits 5 ms to get it back.
# It has no `argtypes`, whose conversions cost as much as the system call, so lengths go through `_size_argument`.
if sys.platform == "win32":
    _write = ctypes.PyDLL("ucrtbase")["_write"]
    _size_argument = functools.lru_cache(ctypes.c_uint)
else:
    _write = ctypes.PyDLL(None)["write"]
    _write.restype = ctypes.c_ssize_t
    _size_argument = functools.lru_cache(ctypes.c_size_t)


class _Segment:
    """A segment's file, open for writing from its start."""

    def __init__(self, path: Path, size: int) -> None:
        self.name, self.size = path.name, size
        self.descriptor = os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0))
        self._closer = weakref.finalize(self, os.close, self.descriptor)
        self._closer.atexit = False  # The node still writes its last records at exit.

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A network file system may report a full disk only here.
            self._closer()


class SpoolWriter:
    """Only one thread at a time may `append`. Any thread may `prepare` meanwhile."""

    def __init__(
        self, folder: Path, disk: Disk, rng: random.Random, now: Callable[[], float], bytes_max: int, row_bytes: int
    ) -> None:
        self.on_turn: Callable[[int], None] = lambda filled_bytes: None  # Called when a new segment comes into use.
        self.refusal = "spool_full"  # Why the last append failed.
        self.blocked = ""  # Why the folder must be left alone, if so. `open` clears it.
        self._folder, self._disk, self._rng, self._now, self._bytes_max = folder, disk, rng, now, bytes_max
        self._next_bytes = max(_SEGMENT_BYTES_MIN, _SEGMENT_ROWS * row_bytes)
        self._sizes: dict[str, int] = {}
        self._number = 0
        self._preparing = threading.Lock()
        self._taking = threading.RLock()
        self._current: _Segment
        self._spare: _Segment | None = None
        self._filled: list[_Segment] = []
        self._name = ""
        self._start: Position = ("", 0)
        self._offset = self._size = 0
        self._turned_at = self._refused_at = -math.inf

    def open(self) -> bool:
        """Go on after the segments that are there, and say whether there are any. No other game may write from now."""
        with self._preparing:
            self._number = max((int(name[:12]) for name in segment_names(self._folder)), default=0)
            self._start = (f"{self._number + 1:012}", 0)
            self.blocked, self._refused_at = "", -math.inf
            return self._number > 0

    @property
    def position(self) -> Position:
        """The end of the spool: after every record so far, and before every later one."""
        return (self._name, self._offset) if self._name else self._start

    def append(self, label: int, payload: bytes) -> bool:
        record = b"".join((_pack_head(label, len(payload), xxh3_64_intdigest(payload, label)), payload))
        length = len(record)
        start, count = self._offset, _size_argument(length)
        if start + length > self._size:
            return self._turn(length + len(MAGIC)) and self.append(label, payload)
        self._offset = start + length  # First, since Ctrl-C lands after a call, when the record is in the file.
        if _write(self._current.descriptor, record, count) == length:
            return True
        self._offset, self._size = start, 0  # No more goes into this segment.
        self._trim()
        return self._refuse_write()

    def prepare(self) -> None:
        """Do the slow part of a later `append` now, in this thread."""
        with self._preparing:
            spare = self._spare
            unwritten = max(0, self._size - self._offset) + (spare.size if spare else 0)
            if unwritten and self._disk.free_bytes(self._folder) < unwritten:
                self._size = 0  # Leave the last of the disk to the game's saves.
                self._drop_spare()
            self._provide(0)

    def close(self) -> None:
        with self._preparing:
            self._bytes_max = self._size = 0
            self._drop_spare()
            self._close_filled()
            if self._name:
                self._current.close()
                self._trim()

    def _trim(self) -> None:
        """Cut off what follows the last whole record."""
        with contextlib.suppress(OSError):
            os.truncate(self._folder / self._name, self._offset)

    def _refuse_write(self) -> bool:
        self.refusal, self._refused_at = "disk_full", self._now()
        self._drop_spare()  # Its space is no more certain.
        return False

    def _turn(self, needed_bytes: int) -> bool:
        now = self._now()
        spare = self._take_spare(needed_bytes)
        if spare is None:
            if 0 <= now - self._refused_at < _RETRY_S:
                return False
            with self._preparing:
                self._provide(needed_bytes)
                spare = self._take_spare(needed_bytes)
            if spare is None:
                self._refused_at = now
                return False
        if _write(spare.descriptor, MAGIC, _size_argument(len(MAGIC))) != len(MAGIC):
            self._delete(spare)
            return self._refuse_write()
        if now - self._turned_at < _GROW_BELOW_S:
            self._next_bytes = min(_SEGMENT_BYTES_MAX, self._next_bytes * 4)
        if self._name:
            self._filled.append(self._current)  # Closing releases the interpreter's lock, so `prepare` does it.
        filled_bytes = self._offset
        self._current, self._name = spare, spare.name
        self._offset, self._size, self._turned_at = len(MAGIC), spare.size, now
        self.on_turn(filled_bytes)
        return True

    def _provide(self, needed_bytes: int) -> None:
        if self.blocked:
            self.refusal = self.blocked
            return
        self._close_filled()
        spare = self._spare
        if spare is not None and spare.size >= needed_bytes:
            return
        if spare is not None:
            self._drop_spare()
        size = max(needed_bytes, min(self._next_bytes, _SEGMENT_BYTES_MAX, self._bytes_max // 8))
        try:
            held = self._held_bytes() + size
            if size == 0 or held > self._bytes_max:
                self.refusal = "spool_full"
                return
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._disk.free_bytes(self._folder) - size < min(2 * held, _LEAVE_FREE_BYTES):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            self._spare = self._create(size)
        except OSError as error:
            self.refusal = "read_only" if error.errno in READ_ONLY else "disk_full"
            self._next_bytes = max(_SEGMENT_BYTES_MIN, self._next_bytes // 4)

    def _create(self, size: int) -> _Segment:
        self._number += 1
        name = segment_name(self._number, self._rng.randbytes(4))
        # Zeros claim the disk space, and put the pages in the system's cache, which halves the time of a large append.
        # Few large writes: each gives up the interpreter, and a busy game takes 5 ms to hand it back.
        zeros = memoryview(bytes(min(size, 2**23)))
        whole, rest = divmod(size, len(zeros))
        self._disk.write(self._folder / name, [*itertools.repeat(zeros, whole), zeros[:rest]], durable=False)
        self._sizes[name] = size
        return _Segment(self._folder / name, size)

    def _held_bytes(self) -> int:
        sizes = {}
        for name in segment_names(self._folder):
            with contextlib.suppress(FileNotFoundError):  # The reader has just finished with it.
                sizes[name] = self._sizes.get(name) or (self._folder / name).stat().st_size
        self._sizes = sizes
        return sum(sizes.values())

    def _close_filled(self) -> None:
        while self._filled:
            self._filled.pop().close()

    def _take_spare(self, needed_bytes: int) -> _Segment | None:
        """The spare, if it is large enough. Only one thread gets it, so none writes a file that another has closed."""
        with self._taking:
            spare = self._spare
            if spare is None or spare.size < needed_bytes:
                return None
            self._spare = None
            return spare

    def _drop_spare(self) -> None:
        if spare := self._take_spare(0):
            self._delete(spare)

    def _delete(self, segment: _Segment) -> None:
        segment.close()
        with contextlib.suppress(OSError):
            (self._folder / segment.name).unlink()
