"""One buffer for each key. A batch takes the same number from each, at random, and what it takes is gone.

A newcomer to a full buffer replaces a random sample, so a common key is thinned and never holds up a rare one.
Each row keeps the number of its source, a shard, so that it can be erased.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.disk import Disk
from peerloom.trainer.data.buffers.storage import ResidentRows, RowStore, SpilledRows

_TAKEN = -1
_FILLS_REMEMBERED = 10  # The keys' shares are measured over about this many fillings of all buffers.


def _ranks(counts: Array) -> Array:
    """0 to n - 1 for each count n, joined."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)  # type: ignore[no-any-return]


class BalancedBuffers:
    """To save them, store `snapshot()` durably and then call `rotate()`. `restore` takes it back after a crash."""

    samples_each = 1.0  # How many samples a row stands for, on average.

    def __init__(
        self,
        folder: Path,
        dtype: np.dtype[Any],
        keys: int = 1,
        capacity: int = 25_000,
        *,
        memory_bytes: int = 256 * 2**20,
        seed: int = 0,
        disk: Disk | None = None,
    ) -> None:
        self.dtype, self.capacity = dtype, capacity
        self.levels = np.zeros(keys, np.int64)
        self.arrived = np.zeros(keys)  # Of late, by key.
        self.kept = np.zeros(keys)  # Of those, the ones that found room.
        self.drawn = self.thinned = 0
        self._rng = np.random.default_rng(seed)
        slots = keys * capacity
        self._table = np.empty(slots, np.int64)  # Buffer k lists its slots from k × capacity on.
        self._free = np.empty(slots, np.int64)
        self._free_count = self._slots_used = 0
        store = (folder, disk or Disk(), slots, dtype.itemsize)
        fits = slots * dtype.itemsize <= memory_bytes
        self._store: RowStore = ResidentRows(*store) if fits else SpilledRows(*store, memory_bytes)

    def __len__(self) -> int:
        return int(self.levels.sum())

    def add(self, rows: Array, keys: Array, sources: Array | int) -> Array:
        """Returns how many have arrived for each buffer."""
        counts = np.bincount(keys, minlength=len(self.levels))
        admitted = np.minimum(counts, self.capacity - self.levels)
        order = np.argsort(keys.astype(np.uint16), kind="stable") if len(self.levels) <= 2**16 else keys.argsort()
        place = np.empty(len(rows), np.int64)
        place[order] = _ranks(counts) + np.repeat(self.levels, counts)
        fits = place < self.capacity
        cells = keys.astype(np.int64) * self.capacity
        self._table[(cells + place)[fits]] = self._allocate(int(admitted.sum()))
        chosen: Array | slice = slice(None)
        if not fits.all():
            place[~fits] = self._rng.integers(self.capacity, size=len(rows) - int(admitted.sum()))
            last = np.unique((cells + place)[::-1], return_index=True)[1]
            chosen = slice(None) if len(last) == len(rows) else len(rows) - 1 - last
        matrix = np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), self.dtype.itemsize)
        self._store.put(
            self._table[(cells + place)[chosen]], matrix[chosen], np.broadcast_to(sources, len(rows))[chosen]
        )
        self.levels += admitted
        self.thinned += len(rows) - int(admitted.sum())
        fading = np.exp(-len(rows) / (_FILLS_REMEMBERED * len(self._table)))
        self.arrived = self.arrived * fading + counts
        self.kept = self.kept * fading + admitted
        return counts

    def draw(self, size: int) -> tuple[Array, Array]:
        """About `size` rows and their keys: an equal share from each buffer, or all that a shorter one has."""
        keys = np.flatnonzero(self.levels)
        if len(keys) > size:
            keys = self._rng.choice(keys, size, replace=False)
        counts = np.minimum(self.levels[keys], round(size / max(len(keys), 1)))
        self.levels[keys] -= counts
        key, count, rank = np.repeat(keys, counts), np.repeat(counts, counts), _ranks(counts)
        start, left = key * self.capacity, self.levels[key]
        level = left + count
        # One from each of `count` equal stretches, so they are distinct. A random turn gives each the same chance.
        low, high = rank * level // count, (rank + 1) * level // count
        turn = np.repeat(self._rng.integers(2**40, size=len(keys)), counts)
        place = (low + (self._rng.random(len(key)) * (high - low)).astype(np.int64) + turn) % level
        slots = self._table[start + place]
        self._table[start + place] = _TAKEN
        tail = self._table[start + left + rank]
        self._table[(start + place)[place < left]] = tail[tail != _TAKEN]
        self._release(slots)
        self.drawn += len(slots)
        return self._store.take(slots).view(self.dtype).reshape(len(slots)), key

    def sources(self) -> Array:
        """The source of each row that is held."""
        return self._store.sources(self._held()[1])

    def erase(self, sources: Array) -> None:
        """Drop every row of these sources. They leave the disk at the next snapshot and rotation."""
        key, slots = self._held()
        erased = np.isin(self._store.sources(slots), sources)
        self._store.erase(slots[erased], sources)
        self._release(slots[erased])
        self._arrange(np.bincount(key[~erased], minlength=len(self.levels)), slots[~erased])

    def snapshot(self) -> dict[str, Array]:
        totals = np.array([self.drawn, self.thinned])
        counts = {"levels": self.levels.copy(), "arrived": self.arrived, "kept": self.kept, "totals": totals}
        return counts | self._store.snapshot(self._held()[1])

    def restore(self, state: Mapping[str, Array]) -> None:
        """Fill new buffers of the same layout. Raises MalformedError if their files are damaged."""
        self._store.restore(state)
        self._arrange(state["levels"].copy(), self._allocate(int(state["levels"].sum())))
        self.arrived, self.kept = state["arrived"], state["kept"]
        self.drawn, self.thinned = state["totals"].tolist()
        self._rng = np.random.default_rng([self.drawn, self._rng.integers(2**62)])

    def rotate(self) -> None:
        self._store.rotate()

    def close(self) -> None:
        self._store.close()

    def _cells(self) -> Array:
        return np.repeat(np.arange(len(self.levels)) * self.capacity, self.levels) + _ranks(self.levels)

    def _held(self) -> tuple[Array, Array]:
        cells = self._cells()
        return cells // self.capacity, self._table[cells]

    def _arrange(self, levels: Array, slots: Array) -> None:
        self.levels = levels
        self._table[self._cells()] = slots

    def _allocate(self, count: int) -> Array:
        reused = min(count, self._free_count)
        self._free_count -= reused
        self._slots_used += count - reused
        new = np.arange(self._slots_used - (count - reused), self._slots_used)
        return np.concatenate([self._free[self._free_count : self._free_count + reused], new])

    def _release(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)
