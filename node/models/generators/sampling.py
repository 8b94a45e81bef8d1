"""Masked diffusion: a grid is unmasked step by step, terrain first and then pieces.

A cell holds a tile's number, or one of two masks. A HIDDEN cell may become anything. An OPEN cell is known to be
ground, and may yet receive a piece. Terrain is common, so a step unmasks many cells of it. A piece is rare and changes
what the others should be, so a step places one, until the network says that there are enough. Nothing is undone
or checked here: `search.py` does that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# From rows of the batch and their grids: a score for each cell and tile, and for the next piece (GROUND for none).
Predict = Callable[[Array, Array], tuple[Array, Array]]

HIDDEN, OPEN = -2, -1
GROUND = 0
TERRAIN_STEPS = 8
# An action that scores this far below the best is never taken. Terrain may be sparse by design, so it gets more room.
UNLIKELY_TERRAIN, UNLIKELY_PIECE = 6.0, 3.5


def unmask(predict: Predict, start: Array, pieces: Sequence[int], rng: np.random.Generator) -> Array:
    """Finish a batch of grids. Cells of `start` that hold a tile stay as they are."""
    grids = start.reshape(len(start), -1).astype(np.int64)

    def scores(rows: Array) -> tuple[Array, Array]:
        cells, upcoming = predict(rows, grids[rows].reshape(-1, *start.shape[1:]))
        return cells.reshape(len(rows), grids.shape[1], -1), upcoming

    turns = _terrain_turns(grids == HIDDEN, rng)
    for step in range(TERRAIN_STEPS):
        if len(rows := np.flatnonzero((turns == step).any(axis=1))):
            choices = scores(rows)[0][turns[rows] == step]
            choices[:, list(pieces)] = -np.inf
            tiles = draw(choices, rng, UNLIKELY_TERRAIN)
            grids[turns == step] = np.where(tiles == GROUND, OPEN, tiles)

    rows = np.arange(len(grids) if pieces else 0)
    kinds = np.array([GROUND, *pieces])
    while len(rows := rows[(grids[rows] == OPEN).any(axis=1)]):
        cells, upcoming = scores(rows)
        tiles = kinds[draw(upcoming[:, kinds], rng)]
        places = draw(np.where(grids[rows] == OPEN, cells[np.arange(len(rows)), :, tiles], -np.inf), rng)
        grids[rows, places] = tiles
        rows = rows[tiles != GROUND]
    return np.maximum(grids, GROUND).astype(np.uint8).reshape(start.shape)


def _terrain_turns(hidden: Array, rng: np.random.Generator) -> Array:
    """The step that unmasks each cell, or -1. The last steps are the smallest, since they settle the totals."""
    order = np.where(hidden, rng.random(hidden.shape), 2).argsort(axis=1, kind="stable").argsort(axis=1, kind="stable")
    shares = order / np.maximum(hidden.sum(axis=1, keepdims=True), 1)
    ends = np.sin(np.linspace(0, np.pi / 2, TERRAIN_STEPS + 1)[1:-1]) ** 1.5
    return np.where(hidden, np.searchsorted(ends, shares), -1)


def draw(scores: Array, rng: np.random.Generator, unlikely: float = UNLIKELY_PIECE) -> Array:
    """One choice from each row of log probabilities."""
    below = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    totals = np.where(below > -unlikely, np.exp(below), 0).cumsum(axis=1)
    return np.asarray((totals <= rng.random((len(scores), 1)) * totals[:, -1:]).sum(axis=1))
