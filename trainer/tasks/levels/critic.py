"""Teaches the network to judge and repair finished levels.

The judge labels any level for free. Its most telling ones are examples with a few cells changed: they lie on both sides
of each rule, and undoing the change is a repair.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.search import edit
from peerloom.trainer.tasks.levels.judging import succeeds
from peerloom.trainer.tasks.levels.network import LevelLogits

PLAYABLE_WEIGHT = 2.0
EDITS = (0, 1, 1, 1, 1, 2, 2, 3, 3, 5)
_ANYWHERE = 0.03  # The share of a tile's edits that put it where no example has it.


def usual_places(grids: Array, tiles: int) -> Array:
    """By cell and tile, the share of the grids that have it there, smoothed."""
    shares = np.stack([(grids == tile).mean(axis=0).ravel() for tile in range(tiles)], axis=1)
    return np.asarray(shares + _ANYWHERE * shares.mean(axis=0) + 1e-6)


def spoil(grids: Array, places: Array, rng: np.random.Generator) -> Array:
    """Each grid after a few edits. A tile goes where examples have it, and rare tiles get more than their share."""
    flat, rarity = grids.reshape(len(grids), -1), np.maximum(places.sum(axis=0), 1) ** -0.5
    odds = places * rarity * rarity[flat][..., None]
    return edit(flat, odds, rng.choice(EDITS, len(grids)), rng).reshape(grids.shape)


def loss(heads: LevelLogits, rows: Array) -> Tensor:
    """Cross-entropy of the judge's verdicts and, for a level that fails, of the edits that lead to its goal."""

    def tensor(values: Array) -> Tensor:
        return torch.as_tensor(values.astype(np.float32), device=heads.cells.device)

    labels, weights = rows["true"].copy(), np.repeat(rows["playable"][:, None], rows["true"].shape[1], 1) * 1.0
    labels[:, 0], weights[:, 0] = rows["playable"], PLAYABLE_WEIGHT
    judging = functional.binary_cross_entropy_with_logits(
        heads.verdicts, tensor(labels), tensor(weights), reduction="sum"
    )
    tiles = np.arange(heads.cells.shape[2])
    now, goal = ((rows[name].reshape(len(rows), -1, 1) == tiles).reshape(len(rows), -1) for name in ("grid", "goal"))
    repairs = goal & ~now & ~succeeds(rows)[:, None]
    chances = (heads.cells.flatten(1) - 1e4 * tensor(now)).log_softmax(1)
    repairing = (chances * tensor(repairs / np.maximum(repairs.sum(axis=1, keepdims=True), 1))).sum()
    return (judging - repairing) / len(rows)
