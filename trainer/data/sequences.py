"""With `memory`, examples stay flat rows, but travel in sequences: consecutive steps of one episode, in order.

An episode is cut at each multiple of the sequence length, so a short one is one sequence, and no cut depends on shards.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from peerloom.trainer.data.examples import EPISODE, OFFSET, Array

Columns = Array | Mapping[str, Array]

BATCH_SEQUENCES_MIN = 4  # The steps of one sequence are alike, so a batch of fewer would be mostly noise.


def begins_sequence(before: Columns, rows: Columns, length: int) -> Array:
    """Whether each of `rows` begins a sequence, given the row before it."""
    elsewhere = (rows[EPISODE] != before[EPISODE]) | (rows[OFFSET] <= before[OFFSET])
    return elsewhere | (rows[OFFSET] // length != before[OFFSET] // length)  # type: ignore[no-any-return]


def sequence_edges(rows: Array, length: int) -> Array:
    """The index at which each sequence begins, and then the number of rows."""
    return _edges(rows, begins_sequence(rows[:-1], rows[1:], length))


def run_edges(rows: Array, length: int) -> Array:
    """As `sequence_edges`, but sequences that follow each other in an episode are joined, as a game plays them."""
    numbers = rows[OFFSET] // length
    follows = (rows[EPISODE][1:] == rows[EPISODE][:-1]) & (np.diff(numbers) == 1)
    return _edges(rows, begins_sequence(rows[:-1], rows[1:], length) & ~follows)


def _edges(rows: Array, begins: Array) -> Array:
    return np.flatnonzero(np.concatenate([[True], begins, [True]])) if len(rows) else np.zeros(1, np.int64)


def steps_of(edges: Array, chosen: Array) -> Array:
    """The indices of the rows of the chosen sequences, one sequence after another."""
    lengths = edges[chosen + 1] - edges[chosen]
    return np.arange(lengths.sum()) + np.repeat(edges[chosen] - lengths.cumsum() + lengths, lengths)  # type: ignore[no-any-return]


def chunks_of_runs(edges: Array, size: int) -> Iterator[tuple[list[int], bool]]:
    """Cuts runs into chunks of at most `size` rows. For each, its runs' lengths, and whether it goes on from the last.

    A chunk holds whole runs, or else a piece of one alone.
    """
    lengths: list[int] = []
    for length in np.diff(edges).tolist():
        if lengths and sum(lengths) + length > size:
            yield lengths, False
            lengths = []
        if length > size:
            yield from (([min(size, length - start)], start > 0) for start in range(0, length, size))
        else:
            lengths.append(length)
    if lengths:
        yield lengths, False


def dealt(rows: Array, length: int, batch_size: int) -> list[Array]:
    """The indices of batches of about `batch_size` rows. Sequences are dealt in turn, which keeps their balance."""
    edges = sequence_edges(rows, length)
    count = max(1, min(round(len(rows) / batch_size), len(edges) - 1))
    return [steps_of(edges, np.arange(first, len(edges) - 1, count)) for first in range(count)]
