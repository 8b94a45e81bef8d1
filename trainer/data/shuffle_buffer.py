"""Epochs over a dataset, in bounded memory and at the keys' natural frequencies.

While the dataset fits, an epoch is one shuffle of it. Otherwise shards stream through the pool in a random order,
and one row is drawn for each that enters.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from peerloom.netflow.base.errors import UnreachableError
from peerloom.trainer.data.examples import SOURCE, Array

log = logging.getLogger(__name__)

ROWS_MIN = 64


class ShuffleBuffer:
    def __init__(
        self, dtype: np.dtype[np.void], memory_bytes: int, read: Callable[[int], Iterable[Array]], seed: int
    ) -> None:
        self._pool = np.empty(max(ROWS_MIN, memory_bytes // dtype.itemsize), dtype)
        self._raw = self._pool.view((np.void, dtype.itemsize))  # Copies whole rows, not field by field.
        self._read = read
        self._rng = np.random.default_rng(seed)
        self._shards: dict[int, int] = {}  # Each source's seq.
        self._unread: list[int] = []
        self._stream: Iterator[Array] = iter(())
        self._order, self._erased = np.empty(0, np.int64), np.empty(0, np.int64)
        self._size = self._credit = self._streamed = 0
        self._overflowed = False

    @property
    def rows(self) -> Array:
        return self._pool[: self._size]

    @property
    def loading(self) -> bool:
        """Whether `draw` has reading to do before it can say that there is nothing."""
        return bool(self._unread or self._streamed or (self._overflowed and self._shards))

    def enlist(self, seq: int, source: int, *, read: bool) -> None:
        """Add a shard. Unless it is to be `read` here, its rows are handed to `add`."""
        self._shards[source] = seq
        if read and not self._overflowed:
            self._unread.insert(len(self._unread) - int(self._rng.integers(min(len(self._unread), 4096) + 1)), seq)

    def add(self, rows: Array) -> None:
        room = min(len(rows), len(self._pool) - self._size)
        self._raw[self._size : self._size + room] = rows[:room].view(self._raw.dtype)
        self._size += room
        self._overflowed |= room < len(rows)

    def erase(self, sources: Array) -> None:
        for source in sources.tolist():
            self._shards.pop(source, None)
        erased = np.isin(self.rows[SOURCE], sources)
        if erased.any():
            size = self._size - int(erased.sum())
            self._close_up(erased)
            self._raw[size : self._size] = np.zeros(1, self._raw.dtype)
            self._size, self._order = size, self._order[:0]
        self._erased = np.union1d(self._erased, sources)

    def draw(self, size: int) -> Array | None:
        """A batch, or None after a bounded piece of reading."""
        if self._overflowed:
            if self._credit < size:
                self._stream_on()
            if self._credit < size or not self._size:
                return None
            rows = self._sample(size)
            self._credit -= len(rows)
            return rows
        if self.loading:
            self._stream_on()
        if self.loading or not self._size:
            return None
        return self._next_of_epoch(size)

    def _next_of_epoch(self, size: int) -> Array:
        if len(self._order) < size:
            self._order = self._rng.permutation(self._size)
        chosen, self._order = self._order[:size], self._order[size:]
        return self._pool.take(chosen)

    def _sample(self, size: int) -> Array:
        return self._pool.take(self._rng.integers(self._size, size=size))

    def _replace(self, rows: Array) -> None:
        """Put rows into the pool, which is full."""
        self._raw[self._rng.integers(len(self._pool), size=len(rows))] = rows

    def _close_up(self, erased: Array) -> None:
        """Move the rows that are not erased to the front."""
        size = self._size - int(erased.sum())
        self._raw[np.flatnonzero(erased[:size])] = self._raw[size + np.flatnonzero(~erased[size:])]

    def _stream_on(self) -> None:
        if not self._unread and not self._streamed and self._overflowed:
            self._unread = self._rng.permutation(list(self._shards.values())).tolist()
        try:
            if not self._streamed and self._unread:
                self._stream, self._erased = iter(self._read(self._unread.pop())), self._erased[:0]
            rows = next(self._stream, None)
        except UnreachableError as error:
            log.warning("an epoch leaves out a shard that cannot be read now: %s", error)
            rows = None
            self._credit += ROWS_MIN * self._overflowed  # With the archive offline, what the pool holds must do.
        self._streamed = int(rows is not None)
        if rows is not None:
            rows, room = rows.compress(~np.isin(rows[SOURCE], self._erased)), len(self._pool) - self._size
            self.add(rows)
            self._replace(rows[room:].view(self._raw.dtype))
            self._credit += len(rows) * self._overflowed
