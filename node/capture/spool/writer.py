"""The writing end of the spool.

Segments are mapped into memory, so an append is a copy with no system call, and survives the death of the process
the moment it returns. A segment's disk space is claimed before it is mapped: a full disk refuses a new segment,
and does not fault a write. A copy-on-write file system needs new space for each write all the same, so segments
are given up once the disk could no longer hold what is left of them.
"""

import contextlib
import errno
import itertools
import mmap
import os
import random
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from peerloom.netflow.disk import Disk
from peerloom.node.capture.spool.records import HEAD, MAGIC, Position, segment_name, segment_names

_SEGMENT_BYTES_MIN = 2**17
_SEGMENT_BYTES_MAX = 2**25
_SEGMENT_ROWS = 256  # At least, so that a spare is ready long before a game that records frames needs it.
_GROW_BELOW_S = 2.0  # A segment that fills faster than this is followed by larger ones.
_LEAVE_FREE_BYTES = 2**27  # For the game's saves, and for sealing, without which the spool could never empty.
_RETRY_S = 0.1  # How long a refusal stands, so that a full spool costs the game next to nothing.
_HEAD_BYTES = HEAD.size
_pack_head = HEAD.pack_into


class _Segment(NamedTuple):
    name: str
    memory: mmap.mmap


class SpoolWriter:
    """Threads must take turns to `append`. Any thread may `prepare` meanwhile."""

    def __init__(
        self, folder: Path, disk: Disk, rng: random.Random, now: Callable[[], float], bytes_max: int, row_bytes: int
    ) -> None:
        self.on_turn: Callable[[int], None] = lambda filled_bytes: None  # Called when a new segment comes into use.
        self.refusal = "spool_full"  # Why the last append failed.
        self._folder, self._disk, self._rng, self._now, self._bytes_max = folder, disk, rng, now, bytes_max
        self._next_bytes = max(_SEGMENT_BYTES_MIN, _SEGMENT_ROWS * row_bytes)
        self._sizes: dict[str, int] = {}
        self._number = max((int(name[:12]) for name in segment_names(folder)), default=0)
        self._start = (f"{self._number + 1:012}", 0)
        self._preparing = threading.Lock()
        self._spare: _Segment | None = None
        self._filled: list[mmap.mmap] = []
        self._name = ""
        self._memory: mmap.mmap
        self._offset = self._size = 0
        self._turned_at = self._refused_at = -np.inf

    @property
    def position(self) -> Position:
        """After every record so far, and before every later one."""
        return (self._name, self._offset) if self._name else self._start

    def append(self, label: int, payload: bytes) -> bool:
        start = self._offset
        end = start + _HEAD_BYTES + len(payload)
        if end > self._size:
            return self._turn(end - start + len(MAGIC)) and self.append(label, payload)
        memory = self._memory
        memory[start + _HEAD_BYTES : end] = payload
        length, checksum = len(payload), xxh3_64_intdigest(payload, label)
        self._offset = end  # Ctrl-C lands after a call. It must not leave a finished record to be written over.
        _pack_head(memory, start, label, length, checksum)
        return True

    def prepare(self) -> None:
        """Do the slow part of a later `append` now, in this thread."""
        with self._preparing:
            unwritten = max(0, self._size - self._offset) + (len(self._spare.memory) if self._spare else 0)
            if unwritten and self._disk.free_bytes(self._folder) < unwritten:
                self._size = 0
                self._drop_spare()
            self._provide(0)

    def close(self) -> None:
        with self._preparing:
            self._bytes_max = self._size = 0
            self._drop_spare()
            self._unmap_filled()
            if self._name:
                self._memory.close()
                with contextlib.suppress(OSError):
                    os.truncate(self._folder / self._name, self._offset)

    def _turn(self, needed_bytes: int) -> bool:
        now = self._now()
        spare = self._spare
        if spare is None or len(spare.memory) < needed_bytes:
            if 0 <= now - self._refused_at < _RETRY_S:
                return False
            with self._preparing:
                self._provide(needed_bytes)
            if (spare := self._spare) is None:
                self._refused_at = now
                return False
        if now - self._turned_at < _GROW_BELOW_S:
            self._next_bytes = min(_SEGMENT_BYTES_MAX, self._next_bytes * 4)
        if self._name:
            self._filled.append(self._memory)  # Unmapping is slow, so `prepare` does it.
        filled_bytes = self._offset
        self._name, self._memory = spare
        self._memory[: len(MAGIC)] = MAGIC
        self._offset, self._size, self._turned_at, self._spare = len(MAGIC), len(self._memory), now, None
        self.on_turn(filled_bytes)
        return True

    def _provide(self, needed_bytes: int) -> None:
        self._unmap_filled()
        spare = self._spare
        if spare is not None and len(spare.memory) >= needed_bytes:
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
        except OSError:
            self.refusal = "disk_full"
            self._next_bytes = max(_SEGMENT_BYTES_MIN, self._next_bytes // 4)

    def _create(self, size: int) -> _Segment:
        self._number += 1
        name = segment_name(self._number, self._rng.randbytes(4))
        # Few large writes: each gives up the interpreter, and a busy game takes 5 ms to hand it back.
        zeros = memoryview(bytes(min(size, 2**23)))
        whole, rest = divmod(size, len(zeros))
        self._disk.write(self._folder / name, [*itertools.repeat(zeros, whole), zeros[:rest]], durable=False)
        with (self._folder / name).open("r+b", buffering=0) as file:
            memory = mmap.mmap(file.fileno(), size)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0  # Take the page faults here.
        self._sizes[name] = size
        return _Segment(name, memory)

    def _held_bytes(self) -> int:
        sizes = {}
        for name in segment_names(self._folder):
            with contextlib.suppress(FileNotFoundError):  # The reader has just finished with it.
                sizes[name] = self._sizes.get(name) or (self._folder / name).stat().st_size
        self._sizes = sizes
        return sum(sizes.values())

    def _unmap_filled(self) -> None:
        while self._filled:
            self._filled.pop().close()

    def _drop_spare(self) -> None:
        if self._spare is not None:
            (name, memory), self._spare = self._spare, None
            memory.close()
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
