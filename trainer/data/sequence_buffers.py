"""Balanced, use-once buffers whose unit is a sequence, for a model with `memory`.

A sequence goes to the buffer of the rarest key among its steps, so play that holds a rare move is never thinned to
make room for play that holds none. It is kept, thinned, drawn and erased whole. `levels` and `capacity` count
sequences, while `add` and `draw` take and give flat rows.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.data.examples import KEY, PICKED, Array
from peerloom.trainer.data.sequences import sequence_edges

CAPACITY_MIN = 10
PADDED_BYTES_MAX = 2**23  # How much is padded at once. The padding is zeros, which cost next to nothing on disk.


class SequenceBuffers(BalancedBuffers):
    def __init__(
        self, folder: Path, dtype: np.dtype[Any], keys: int, capacity: int, length: int, *, memory_bytes: int, seed: int
    ) -> None:
        """Each buffer has room for `capacity` samples, if its sequences are of the full `length`."""
        padded = np.dtype([("length", "<i8"), ("steps", (np.void, dtype.itemsize), (length,))])
        super().__init__(
            folder, padded, keys, max(CAPACITY_MIN, capacity // length), memory_bytes=memory_bytes, seed=seed
        )
        self._row_dtype, self._length = dtype, length
        self._seen = np.zeros(keys, np.int64)  # Steps, by their own keys.
        self._joint_sources: dict[
            int, list[int]
        ] = {}  # A sequence from several shards has a source that stands for them.

    def add(self, rows: Array, keys: Array, sources: Array | int) -> Array:
        edges, counts = sequence_edges(rows, self._length), np.zeros(len(self.levels), np.int64)
        if not len(rows):
            return counts
        starts, lengths = edges[:-1], np.diff(edges)
        self._seen += np.bincount(keys[rows[PICKED]], minlength=len(self.levels))
        by_rarity = np.argsort(self._seen, kind="stable")
        ranks = np.where(rows[PICKED], by_rarity.argsort()[keys], len(by_rarity) - 1)
        keys, sources = by_rarity[np.minimum.reduceat(ranks, starts)], np.broadcast_to(sources, len(rows))
        joint = sources[starts]
        for number in np.flatnonzero(np.minimum.reduceat(sources, starts) != np.maximum.reduceat(sources, starts)):
            shards = np.unique(sources[edges[number] : edges[number + 1]])
            joint[number] = xxhash.xxh3_64_intdigest(shards.tobytes()) >> 1
            self._joint_sources[int(joint[number])] = shards.tolist()
        steps, size = rows.view(self.dtype["steps"].base), max(1, PADDED_BYTES_MAX // self.dtype.itemsize)
        for first in range(0, len(starts), size):
            some = slice(first, first + size)
            padded = np.zeros(len(starts[some]), self.dtype)
            padded["length"] = lengths[some]
            padded["steps"][self._present(padded)] = steps[starts[first] : starts[first] + lengths[some].sum()]
            counts += super().add(padded, keys[some], joint[some])
        self.samples_each += (lengths.mean() - self.samples_each) * min(1, len(starts) / self.arrived.sum())
        return counts

    def draw(self, size: int) -> tuple[Array, Array]:
        """The rows of about `size` sequences. Each row has its sequence's key."""
        padded, keys = super().draw(size)
        rows = padded["steps"][self._present(padded)].view(self._row_dtype)
        rows[KEY] = keys.repeat(padded["length"])
        return rows, rows[KEY]

    def sources(self) -> Array:
        return with_joint_sources(super().sources(), self._pairs())

    def erase(self, sources: Array) -> None:
        pairs = self._pairs()
        super().erase(np.union1d(sources, pairs[np.isin(pairs[:, 1], sources), 0]))

    def snapshot(self) -> dict[str, Array]:
        state = super().snapshot()
        in_use = set(state["file_sources"].tolist())
        self._joint_sources = {joint: shards for joint, shards in self._joint_sources.items() if joint in in_use}
        return state | {"joint_sources": self._pairs(), "seen": self._seen, "samples_each": np.array(self.samples_each)}

    def restore(self, state: Mapping[str, Array]) -> None:
        super().restore(state)
        self._seen, self.samples_each = state["seen"].copy(), float(state["samples_each"])
        for joint, shard in state["joint_sources"].tolist():
            self._joint_sources.setdefault(joint, []).append(shard)

    def _present(self, padded: Array) -> Array:
        return np.arange(self._length) < padded["length"][:, None]

    def _pairs(self) -> Array:
        pairs = [(joint, shard) for joint, shards in self._joint_sources.items() for shard in shards]
        return np.array(pairs, np.int64).reshape(-1, 2)


def with_joint_sources(sources: Array, pairs: Array) -> Array:
    """The sources, and the shards that those of them stand for which are in the first column of `pairs`."""
    return np.concatenate([sources, pairs[np.isin(pairs[:, 0], sources), 1]])
