"""Whole episodes in memory, for the tasks that learn from an episode and not from a sample.

Past `buffers.memory_mb`, the episodes with the lowest hashes are kept, which no order of arrival changes.
"""

from collections.abc import Iterator

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.trainer.data.cursor import ShardCursor
from peerloom.trainer.data.examples import EPISODE, OFFSET, SOURCE, Array, Examples, joined, source_of
from peerloom.trainer.data.reading import ExampleReader

READ_BYTES = 2**22  # At once.


def _priority(episodes: Array) -> Array:
    """Unrelated to the hash itself, whose lowest values are the held-out episodes."""
    return episodes * np.uint64(0x9E3779B97F4A7C15)


class Episodes:
    """Rows, episode after episode. The episodes come in a fixed random order, so the first few are a fair sample."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.starts = np.flatnonzero(np.append(True, rows[EPISODE][1:] != rows[EPISODE][:-1]))[: len(rows)]
        self.lengths = np.diff(self.starts, append=len(rows))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Array]:
        return (self.rows[start : start + length] for start, length in zip(self.starts, self.lengths, strict=True))

    @property
    def numbers(self) -> Array:
        """The number of each row's episode."""
        return np.arange(len(self)).repeat(self.lengths)

    def first(self, count: int) -> "Episodes":
        return self if count >= len(self) else Episodes(self.rows[: self.starts[count]])


class EpisodeStore:
    """Follows the catalog. Unless it is told to read, it holds nothing."""

    def __init__(self, examples: Examples, catalog: Catalog) -> None:
        self._examples, self._catalog = examples, catalog
        self._cursor = ShardCursor(ExampleReader(examples, catalog), lambda _: True, lambda *_: None)
        self._removed_seq = max((seq for seq, _ in catalog.removed()), default=0)
        self._rows_max = max(1, examples.spec.buffers.memory_mb * 2**20 // examples.dtype.itemsize)
        self._parts: list[Array] = []
        self._count, self._is_sorted = 0, False
        self._priority_max = np.uint64(2**64 - 1)
        self.samples = self.held_out_samples = 0  # Read so far, those that found no room included.

    @property
    def unread_shards(self) -> int:
        return len(self._cursor)

    @property
    def rows(self) -> Array:
        if not self._is_sorted:
            rows = joined(self._parts, self._examples.dtype)
            rows = rows.take(np.lexsort((rows[OFFSET], _priority(rows[EPISODE]))))
            if len(rows) > self._rows_max:
                rows = rows[: self._rows_max].copy()
                self._priority_max = _priority(rows[EPISODE][-1:])[0]
            self._parts, self._count, self._is_sorted = [rows], len(rows), True
        return self._parts[0]

    def training(self) -> Episodes:
        """The episodes that are not held out or, if all are, those."""
        rows = self.rows
        return Episodes(rows.compress(~self._examples.is_held_out(rows)) if self.samples else rows)

    def held_out(self) -> Episodes:
        return Episodes(self.rows.compress(self._examples.is_held_out(self.rows)))

    def follow(self) -> bool:
        """Look for new shards, and drop the samples of removed ones. Returns whether that dropped any."""
        self._cursor.look_for_more()  # First, or a shard that leaves and comes back could be dropped once read.
        if not (removed := self._catalog.removed(self._removed_seq)):
            return False
        self._removed_seq, sources = removed[-1][0], np.array([source_of(cid) for _, cid in removed])
        self._cursor.erase(sources)
        erased = np.isin(self.rows[SOURCE], sources)
        self._tally(self.rows.compress(erased), -1)
        self._parts = [self.rows.compress(~erased)]
        self._count = len(self._parts[0])
        return bool(erased.any())

    def read_on(self) -> None:
        """A bounded piece of reading."""
        for _, rows in self._cursor.take(max(1, READ_BYTES // self._examples.dtype.itemsize)):
            self._tally(rows, 1)
            self._parts.append(rows.compress(_priority(rows[EPISODE]) <= self._priority_max))
            self._count, self._is_sorted = self._count + len(self._parts[-1]), False
        if self._count > 1.25 * self._rows_max:
            self._count = len(self.rows)

    def read_all(self) -> "EpisodeStore":
        self.follow()
        while self.unread_shards:
            self.read_on()
        return self

    def holders(self) -> dict[str, Array]:
        return {"cursor": self._cursor.sources(), "episodes": self.rows[SOURCE]}

    def _tally(self, rows: Array, sign: int) -> None:
        held_out = int(self._examples.is_held_out(rows).sum())
        self.samples += sign * (len(rows) - held_out)
        self.held_out_samples += sign * held_out
