"""Finds each item's neighbours: a ridge regression of whether a player has an item on which others they have.

This is EASE (Steck, 2019), with a penalty that grows with an item's popularity, as dropout would give (Steck, 2020).
Its cost is cubic, so a large catalog is solved in blocks of related items, each with its closest other items as
context. Only each item's strongest weights are kept, in eight bits.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import linalg as sparse_linalg

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.solved import Solution, Solver

ITEMS_MAX = 2**18  # Past it, the most popular are kept.
PLAYERS_MIN = 3  # With fewer, an item's neighbours would be little else than one player's items.
ITEMS_PER_PLAYER_MAX = 1000  # The newest. A player's cost is the square of this.
# These four were chosen by cross-validation on Steam's training players. The optimum is flat.
RIDGE, POPULARITY_RIDGE = 60.0, 0.75
EVENING = 0.25  # A player with n items makes n² pairs, so their say is divided by n to this power.
SHARP_AT = 0.1  # A weight is multiplied by the root of its ratio to this, which favours strong ties such as sequels.
ONE_BLOCK_MAX, BLOCK = 2048, 512  # Items.
NEIGHBOURS_MIN, NEIGHBOURS_MAX, WEIGHTS = 32, 128, 2**19  # Each item's; and the total, within those bounds.
CHANGE_MIN = 0.15  # Of the norm of an item's weights. A smaller change is not worth its bytes in a diff.
RENEWED_MIN, RENEWED_SHARE_MIN = 2048, 0.1  # How many items one solution may renew, however little the data has grown.


def emphasis(totals: Array, typical: float) -> Array:
    """What an item counts for, by the player's total weight for it: 1 if that is typical. The graph repeats this."""
    return (2 + np.log2(1 + totals / typical)) / 3  # type: ignore[no-any-return]


def solve(players: Array, items: Array, weights: Array | None, classes: int | None, old: Mapping[str, Array]) -> Solver:
    """Each array has a value for each sample, and `players` counts up from 0. `old` is the last solution."""
    items = items.astype(np.int64)
    kept = (items >= 0) & (np.searchsorted(players, players, "right") - np.arange(len(items)) <= ITEMS_PER_PLAYER_MAX)
    if not kept.any():
        return None
    seen, columns = np.unique(items[kept], return_inverse=True)
    places, shape = (players[kept], columns), (int(players[-1]) + 1, len(seen))
    plays = sparse.csc_array((np.ones(len(columns), np.float32), places), shape)
    counts, replays = np.diff(plays.indptr), (plays > 1).sum(0)
    learned = np.sort(np.argsort(-counts, kind="stable")[: min(ITEMS_MAX, np.count_nonzero(counts >= PLAYERS_MIN))])
    if not len(learned):
        return None
    values, typical = plays.sign(), 1.0
    if weights is not None:  # The tiny term keeps an entry whose weight is 0.
        values = sparse.csc_array(
            (np.nan_to_num(weights[kept].astype(np.float64)).clip(0, 1e30) + 1e-30, places), shape
        )
        typical = float(np.median(values.data[values.data > 1e-20])) if values.data.max() > 1e-20 else 1.0
        values.data = emphasis(values.data, typical).astype(np.float32)
    ids = np.arange(classes) if classes and classes <= ITEMS_MAX else seen[learned]
    slots = np.searchsorted(ids, seen[learned])

    width = min(int(np.clip(WEIGHTS // len(ids), NEIGHBOURS_MIN, NEIGHBOURS_MAX)), len(ids))
    neighbours = np.full((len(ids) + 1, width), len(ids), np.int32)  # The last row and slot stand for no item.
    strengths, errors = np.zeros(neighbours.shape, np.float32), list[Array]()
    by_item = _evened(values[:, learned])
    for block, targets in _blocks(by_item):
        found, error = _regress(by_item[:, block], targets)
        rows, errors = slots[block], [*errors, error]
        merged = np.hstack([strengths[rows], found])
        whose = np.hstack([neighbours[rows], np.broadcast_to(rows[:targets], found.shape)])
        best = np.argpartition(-np.abs(merged), width - 1, 1)[:, :width]
        strengths[rows], neighbours[rows] = np.take_along_axis(merged, best, 1), np.take_along_axis(whose, best, 1)
        yield
    arrays: dict[str, Any] = {"ids": ids, "typical": np.float32(typical), "plays": np.array(plays.nnz)} | _quantized(
        neighbours, strengths
    )
    for name, shares in (("popularity", counts / shape[0]), ("replay", replays / np.maximum(counts, 1))):
        arrays[name] = np.zeros(len(ids), np.float16)
        arrays[name][slots] = shares[learned]
    return Solution(_steadied(arrays, old), float(np.concatenate(errors).mean()))


def _evened(by_item: Any) -> Any:
    """Gives collectors less say."""
    say = np.maximum(np.bincount(by_item.indices, minlength=by_item.shape[0]), 1) ** -EVENING
    by_item.data *= np.sqrt(say / say.mean())[by_item.indices].astype(np.float32)
    return by_item


def _blocks(by_item: Any) -> Iterator[tuple[Array, int]]:
    """Each block's items, and how many of the first are its targets. Every item is a target once."""
    count, by_player = by_item.shape[1], by_item.tocsr()
    if count <= ONE_BLOCK_MAX:
        yield np.arange(count), count
        return
    popularity, unsolved = np.diff(by_item.indptr).astype(np.float32), np.ones(count, np.bool_)

    def shared_with(chosen: Array) -> Array:
        """For each item, how often it is played along with the chosen ones."""
        totals = by_item[:, chosen] @ popularity[chosen] ** -0.5
        return totals[rows := np.flatnonzero(totals)] @ by_player[rows]  # type: ignore[no-any-return]

    def highest(scores: Array, allowed: Array, size: int) -> Array:
        among = np.flatnonzero(allowed)
        return among if len(among) <= size else among[np.argpartition(-scores[among], size)[:size]]

    while unsolved.any():
        targets = highest(popularity, unsolved, 1)
        for size in (BLOCK // 64, BLOCK // 8, BLOCK):  # Grown from the most popular item that is left.
            scores = shared_with(targets) / (popularity + PLAYERS_MIN)
            scores[targets] = np.inf
            targets = highest(scores, unsolved, size)
        unsolved[targets] = False
        context = highest(shared_with(targets) / np.sqrt(popularity), ~np.isin(np.arange(count), targets), BLOCK)
        yield np.concatenate([targets, context]), len(targets)


def _regress(columns: Any, targets: int) -> tuple[Array, Array]:
    """The weight of each column for each of the first `targets`, and the share of each target left unexplained."""
    gram = (columns.T @ columns).toarray()
    gram[np.diag_indices_from(gram)] += RIDGE + POPULARITY_RIDGE * gram.diagonal()
    inverse = linalg.cho_solve(linalg.cho_factor(gram), np.eye(len(gram), targets, dtype=gram.dtype))
    weights = -inverse / inverse.diagonal()
    np.fill_diagonal(weights, 0)
    return weights * np.sqrt(np.abs(weights) / SHARP_AT), 1 / (inverse.diagonal() * gram.diagonal()[:targets])


def _quantized(neighbours: Array, strengths: Array) -> dict[str, Array]:
    scales = np.abs(strengths).max(1) / 127
    weights = np.rint(strengths / np.where(scales, scales, 1)[:, None]).astype(np.int8)
    neighbours = np.where(weights, neighbours, len(neighbours) - 1)
    order = np.argsort(neighbours, 1, kind="stable")  # Sorted rows compress better.
    tables = {"neighbours": neighbours, "weights": weights}
    return {name: np.take_along_axis(table, order, 1) for name, table in tables.items()} | {"scales": scales}


def _steadied(new: dict[str, Any], old: Mapping[str, Array]) -> dict[str, Array]:
    """The new solution, in which only the items that have changed most have new neighbours, so that its diff is small.

    What is left out counts towards the next solution's changes.
    """
    if not old or not np.array_equal(old["ids"], new["ids"]):
        return new

    def matrix(arrays: Mapping[str, Array]) -> Any:
        count, width = arrays["weights"].shape
        places = np.arange(count).repeat(width), arrays["neighbours"].ravel()
        return sparse.csr_array(((arrays["weights"] * arrays["scales"][:, None]).ravel(), places), (count, count))

    fresh = matrix(new)
    changes = sparse_linalg.norm(fresh - matrix(old), axis=1) / np.maximum(sparse_linalg.norm(fresh, axis=1), 1e-9)
    changes[old["scales"] == 0] = np.inf  # A new item comes first.
    growth = abs(new["plays"] - old["plays"]) / min(new["plays"], old["plays"])
    renewed = np.argsort(-changes)[: max(RENEWED_MIN, int(max(RENEWED_SHARE_MIN, 2 * growth) * len(changes)))]
    steady = (changes < CHANGE_MIN) | ~np.isin(np.arange(len(changes)), renewed)
    for name in ("neighbours", "weights", "scales"):
        new[name][steady] = old[name][steady]
    return new
