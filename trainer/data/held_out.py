"""The examples that judge a model and never train it: a stable share of the episodes, or a pinned dataset version.

Only a bounded sample is kept: the stretches of play with the lowest hashes, which no order of arrival changes.
"""

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.trainer.data.examples import EPISODE, OFFSET, SOURCE, Array, Examples, joined
from peerloom.trainer.data.reading import ExampleReader

ROWS_MAX = 8192
BYTES_MAX = 32 * 2**20
STRETCH = 64  # Rows of one episode that stay or go together. With `memory`, a sequence does.


def _priority(rows: Array, stretch: int) -> Array:
    mixed = (rows[EPISODE] + (rows[OFFSET] // stretch).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)  # type: ignore[no-any-return]


class HeldOut:
    def __init__(self, examples: Examples) -> None:
        self._examples, self._stretch = examples, examples.sequence_length or STRETCH
        self._rows_max = int(np.clip(BYTES_MAX // examples.dtype.itemsize, 16, ROWS_MAX))
        self._parts: list[Array] = []
        self._count = 0
        self._priority_max = np.uint64(2**64 - 1)
        self.changes = 0

    @classmethod
    def read(cls, examples: Examples, reader: ExampleReader, *, whole: bool) -> "HeldOut":
        """From all that `reader` has, or from its held-out episodes only."""
        held = cls(examples)
        for seq, _ in reader.listing():
            for rows in reader.read(seq):
                held.add(rows if whole else rows.compress(examples.is_held_out(rows)))
        return held

    def __len__(self) -> int:
        return min(self._count, self._rows_max)

    @property
    def rows(self) -> Array:
        """The rows that are kept, sorted by episode and offset."""
        if len(self._parts) != 1:
            rows = joined(self._parts, self._examples.dtype)
            if len(rows) > self._rows_max:
                priority = _priority(rows, self._stretch)
                kept = np.lexsort((rows[OFFSET], priority))[: self._rows_max]
                rows, self._priority_max = rows.take(kept), priority[kept[-1]]
            self._parts, self._count = [rows.take(np.lexsort((rows[OFFSET], rows[EPISODE])))], len(rows)
        return self._parts[0]

    def add(self, rows: Array) -> None:
        rows = rows.compress(_priority(rows, self._stretch) <= self._priority_max)
        if len(rows):
            self._parts = [*(self._parts or [rows[:0]]), rows]
            self._count += len(rows)
            self.changes += 1
            if self._count > 2 * self._rows_max:
                self._count = len(self.rows)

    def erase(self, sources: Array) -> None:
        erased = np.isin(self.rows[SOURCE], sources)
        if erased.any():
            self._parts, self._priority_max = [self.rows.compress(~erased)], np.uint64(2**64 - 1)
            self._count = len(self.rows)
            self.changes += 1


def held_out_of(examples: Examples, catalog: Catalog) -> HeldOut:
    """The same rows as training holds out, read afresh."""
    benchmark = examples.spec.benchmark
    return HeldOut.read(examples, ExampleReader(examples, catalog, benchmark), whole=benchmark is not None)
