"""Epochs for a model with `memory`: a shuffle buffer that draws whole sequences, and never tears one apart."""

from collections.abc import Callable, Iterable

import numpy as np

from peerloom.trainer.data.examples import EPISODE, OFFSET, Array, Examples, joined
from peerloom.trainer.data.sequences import BATCH_SEQUENCES_MIN, begins_sequence, sequence_edges, steps_of
from peerloom.trainer.data.shuffle_buffer import ShuffleBuffer

Read = Callable[[int], Iterable[Array]]


def shuffle_buffer_of(examples: Examples, memory_bytes: int, read: Read, seed: int) -> ShuffleBuffer:
    if examples.sequence_length:
        return SequenceShuffleBuffer(examples, memory_bytes, read, seed)
    return ShuffleBuffer(examples.dtype, memory_bytes, read, seed)


class SequenceShuffleBuffer(ShuffleBuffer):
    """Once the dataset overflows the pool, new rows overwrite the oldest."""

    def __init__(self, examples: Examples, memory_bytes: int, read: Read, seed: int) -> None:
        super().__init__(examples.dtype, memory_bytes, read, seed)
        self._length = examples.sequence_length
        self._edges = np.zeros(1, np.int64)  # Of the sequences that `_order` numbers.
        self._oldest = 0

    def _next_of_epoch(self, size: int) -> Array:
        if len(self._order) < BATCH_SEQUENCES_MIN:
            self._edges = sequence_edges(self.rows, self._length)
            self._order = self._rng.permutation(len(self._edges) - 1)
        ahead = self._order[: max(size, BATCH_SEQUENCES_MIN)]
        lengths = self._edges[ahead + 1] - self._edges[ahead]
        count = max(BATCH_SEQUENCES_MIN, int(np.searchsorted(lengths.cumsum() - lengths // 2, size)))
        chosen, self._order = self._order[:count], self._order[count:]
        return self._pool.take(steps_of(self._edges, chosen))

    def _sample(self, size: int) -> Array:
        """Random rows are tried until enough of them begin a sequence, so that each sequence has the same chance."""
        parts: list[Array] = []
        while size > 0 or len(parts) < BATCH_SEQUENCES_MIN:
            tried = self._rng.integers(self._size, size=self._length)
            before, here = ({name: self.rows[name][at] for name in (EPISODE, OFFSET)} for at in (tried - 1, tried))
            begins = begins_sequence(before, here, self._length) | (tried == 0)
            for start in tried[begins][:1]:
                rows = self.rows[start : start + self._length]
                parts.append(rows[: sequence_edges(rows, self._length)[1]])
                size -= len(parts[-1])
        return joined(parts, self._pool.dtype)

    def _replace(self, rows: Array) -> None:
        self._raw[(self._oldest + np.arange(len(rows))) % len(self._pool)] = rows
        self._oldest += len(rows)

    def _close_up(self, erased: Array) -> None:
        kept = self._raw[: self._size].compress(~erased)
        self._raw[: len(kept)] = kept
