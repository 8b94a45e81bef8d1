"""The forward process, which masks finished levels as the device's sampler will find them, and the loss."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peerloom.node.models.generators.legend import PHRASES_MAX
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN, Array
from peerloom.trainer.tasks.levels.network import LevelLogits

TERRAIN_SHARE = 0.4  # Of samples, when there are pieces. Terrain gives many labels a sample, and needs fewer.
KEEP_SHARE = 0.15  # Of samples, which have a part fixed from the start, as an edit does.


class DiffusionBatch(NamedTuple):
    masked: Array
    grids: Array
    weights: Array  # How much to imitate each level.


def turn(grids: Array, symmetry: str, rng: np.random.Generator) -> Array:
    """Mirror and rotate each level at random, as far as the game's rules allow. Any further axis goes along."""
    moves = [lambda each: each[:, :, ::-1], lambda each: each[:, ::-1], lambda each: each.swapaxes(1, 2)]
    count = {"none": 0, "mirror": 1, "all": 2 + (grids.shape[1] == grids.shape[2])}[symmetry]
    for move in moves[:count]:
        is_moved = rng.random((len(grids), *[1] * (grids.ndim - 1))) < 0.5
        grids = np.where(is_moved, move(grids), grids)  # type: ignore[no-untyped-call]
    return grids


def mask(grids: Array, pieces: Sequence[int], rng: np.random.Generator) -> Array:
    """Each level at a random moment of its generation."""
    count = len(grids)
    is_piece = np.isin(grids, pieces)
    early = rng.random((count, 1, 1)) < (TERRAIN_SHARE if pieces else 1)
    # Giving the moment the same law as each piece's makes every number of placed pieces equally likely.
    done = rng.random(grids.shape) < rng.random((count, 1, 1))
    masked = np.where((grids == GROUND) | (is_piece & (early | ~done)), OPEN, grids.astype(np.int64))
    return np.where(_kept(grids.shape, rng), grids, np.where(early & ~done, HIDDEN, masked))


def _kept(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """For some levels, a rectangle or all that is outside one."""
    count, *sides = shape
    spans = []
    for side in sides:
        ends = np.sort(rng.integers(-1, side + 1, (count, 2)), axis=1)
        spans.append((ends[:, :1] <= np.arange(side)) & (np.arange(side) <= ends[:, 1:]))
    inside = spans[0][:, :, None] & spans[1][:, None, :]
    return np.asarray((inside ^ (rng.random((count, 1, 1)) < 0.5)) & (rng.random((count, 1, 1)) < KEEP_SHARE))


def loss(heads: LevelLogits, batch: DiffusionBatch, pieces: Sequence[int]) -> Tensor:
    """Cross-entropy of every action still to come."""
    tiles = heads.cells.shape[2]
    masked, grids = batch.masked.reshape(len(batch.grids), -1), batch.grids.reshape(len(batch.grids), -1)
    is_piece = np.isin(np.arange(tiles), pieces)
    hidden = masked == HIDDEN
    late = ~hidden.any(axis=1, keepdims=True)
    laid = np.eye(tiles, dtype=np.float32)[np.where(is_piece[grids], GROUND, grids)] * hidden[..., None]
    placed = np.eye(tiles, dtype=np.float32)[grids] * ((masked == OPEN) & is_piece[grids] & late)[..., None]
    left = placed.sum(axis=1)
    left[:, GROUND] = late[:, 0] & ~left.any(axis=1)
    # A level with more pieces has more moments, and is caught less often at each. Unweighted, placing would stop early.
    moments = is_piece[grids].sum(axis=1) + 1
    tensor = functools.partial(torch.as_tensor, device=heads.cells.device)

    def shares(actions: Array, power: float, weights: Array) -> Tensor:
        totals = np.maximum(actions.reshape(len(actions), -1).sum(axis=1), 1) ** power
        return tensor((actions.T * (weights / totals)).T.astype(np.float32, order="C"))

    by_tile = heads.cells.transpose(1, 2).contiguous()  # A softmax over a few adjacent numbers is slow.
    terrain = (by_tile - 1e4 * tensor(is_piece)[:, None]).log_softmax(1).transpose(1, 2)
    where = (by_tile - 1e4 * tensor(masked != OPEN)[:, None]).log_softmax(2).transpose(1, 2)
    imitation = (
        (terrain * shares(laid, 0.5, batch.weights)).sum()
        + (where * shares(placed, 0.5, batch.weights)).sum()
        + (heads.upcoming.log_softmax(1) * shares(left, 1, batch.weights * moments / moments.mean())).sum()
    )
    return -imitation / len(grids)


def partial_prompts(descriptions: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """A random part of each description, and by phrase number how much each of the rest should follow it."""
    is_given = rng.random(descriptions.shape) < rng.random((len(descriptions), 1))
    rest = np.zeros((len(descriptions), PHRASES_MAX + 1), np.float32)
    np.put_along_axis(rest, descriptions * ~is_given, 1, axis=1)
    rest[:, 0] = ~rest[:, 1:].any(axis=1)
    moments = np.count_nonzero(descriptions, axis=1) + 1  # As for pieces.
    rest *= (moments / moments.mean() / rest.sum(axis=1))[:, None]
    return (descriptions * is_given).astype(np.int64), rest
