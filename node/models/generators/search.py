"""From a prompt to a level: complete the prompt, draft by masked diffusion, and repair the draft until it passes.

A draft is made many cells at a time and undoes nothing, so one wrong cell can cut a path or join two regions. For a
finished grid the network is a critic, which predicts the judge's verdict, and it also scores each edit of one cell.
So every pass both tests a candidate and proposes the next ones. The judge itself never runs here.

Games of version 0.2.0 accept no other outputs, so the further scores follow the tiles' in `upcoming`, where such a
game does not look. It gets the first draft.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from peerloom.node.models.generators.legend import PHRASES_MAX
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN, UNLIKELY_TERRAIN, Array, draw, unmask

# From rows of the batch, their grids and their prompts: the graph's `cells` and `upcoming`.
Network = Callable[[Array, Array, Array], tuple[Array, Array]]

VERDICTS = slice(-2 * (PHRASES_MAX + 1), -(PHRASES_MAX + 1))  # Logits of being playable, and of each phrase.
NEXT_PHRASE = slice(-(PHRASES_MAX + 1), None)  # Logits of what else to ask for. Number 0 is nothing more.
PLAYABLE_WEIGHT = 3.0  # Against one phrase of the prompt.
GOOD_ENOUGH = -0.06  # A candidate with this score ends the search. It is a sum of weighted log probabilities.
CANDIDATES = 6  # In each round of repair.
SWAP_SHARE_MAX = 0.8
_EDITS = np.array([1, 1, 1, 1, 2, 3, 1, 2, 1, 2, 3, 3])  # For each proposal of a round. The first new ones are tested.


class Effort(NamedTuple):
    drafts: int
    rounds: int


def effort_for(cells: int) -> Effort:
    """Usual grids all get about the same time. It never depends on a clock, so that a seed repeats."""
    return Effort(2, min(max(720 // cells, 5), 12))


def search(
    network: Network,
    starts: Array,
    prompts: Array,
    avoided: Array,
    pieces: Sequence[int],
    rng: np.random.Generator,
    effort: Effort,
) -> Array:
    """A level for each start. `avoided` marks, by phrase number, what must not be true of it."""
    levels = np.arange(len(starts))
    whole = complete_prompts(network, starts, prompts, avoided, rng)
    owners = levels.repeat(effort.drafts)
    drafts = unmask(lambda rows, grids: network(owners[rows], grids, whole[owners[rows]]), starts[owners], pieces, rng)
    wanted = np.zeros(avoided.shape)
    wanted[levels[:, None], prompts], wanted[:, 0] = 1, PLAYABLE_WEIGHT

    def criticize(rows: Array, grids: Array) -> tuple[Array, Array]:
        edits, upcoming = network(rows, grids.reshape(-1, *starts.shape[1:]).astype(np.int64), prompts[rows])
        logits = upcoming[:, VERDICTS]
        doubts = wanted[rows] * np.logaddexp(0, -logits) + avoided[rows] * np.logaddexp(0, logits)
        edits = edits.reshape(*grids.shape, -1)
        start, movable = starts[rows].reshape(*grids.shape, 1), np.isin(np.arange(edits.shape[2]), [GROUND, *pieces])
        allowed = (start == HIDDEN) | ((start == OPEN) & movable)
        return -doubts.sum(axis=1), np.exp(np.maximum(edits - edits.max(axis=(1, 2), keepdims=True), -50)) * allowed

    return _repair(criticize, drafts.reshape(len(starts), effort.drafts, -1), effort.rounds, rng).reshape(starts.shape)


def complete_prompts(
    network: Network, starts: Array, prompts: Array, avoided: Array, rng: np.random.Generator
) -> Array:
    """Draw a phrase for whatever each prompt leaves free. Left to the cells, it would nearly always come out average.

    The prompt of an edit stays as it is, since the kept cells have settled much of the rest.
    """
    prompts, rows = prompts.copy(), np.flatnonzero((starts == HIDDEN).all(axis=(1, 2)))
    while len(rows := rows[prompts[rows, -1] == 0]):
        scores = network(rows, starts[rows], prompts[rows])[1][:, NEXT_PHRASE]
        barred = avoided[rows]
        barred[np.arange(len(rows))[:, None], prompts[rows]], barred[:, 0] = True, False
        prompts[rows, -1] = added = draw(np.where(barred, -np.inf, scores), rng, UNLIKELY_TERRAIN)
        prompts, rows = -np.sort(-prompts, axis=1), rows[added > 0]
    return prompts


def edit(grids: Array, odds: Array, counts: Array, rng: np.random.Generator) -> Array:
    """Each flat grid after its number of edits, which are drawn by the `odds` of each cell and tile.

    An edit sets a cell. As far as the opposite change is as likely elsewhere, it makes that too, and so moves a tile.
    """
    grids, tiles = grids.copy(), np.arange(odds.shape[2])
    for turn in range(counts.max(initial=0)):
        rows = np.flatnonzero(counts > turn)
        chances = odds[rows] * (grids[rows, :, None] != tiles)
        is_free = chances.any(axis=(1, 2))
        rows, chances = rows[is_free], chances[is_free]
        cells, new = np.divmod(_pick(chances.reshape(len(rows), odds[0].size), rng), len(tiles))
        old, each = grids[rows, cells], np.arange(len(rows))
        forth, back = (chances[each, :, to] * (grids[rows] == was[:, None]) for was, to in ((old, new), (new, old)))
        share = rng.random(len(rows))
        swaps = (share < SWAP_SHARE_MAX) & (share * forth.sum(axis=1) < back.sum(axis=1))
        grids[rows[swaps], _pick(back[swaps], rng)] = old[swaps]
        grids[rows, cells] = new
    return grids


def _pick(chances: Array, rng: np.random.Generator) -> Array:
    totals = chances.cumsum(axis=1, dtype=np.float64)
    return np.asarray((totals <= rng.random((len(totals), 1)) * totals[:, -1:]).sum(axis=1))


def _repair(
    criticize: Callable[[Array, Array], tuple[Array, Array]], drafts: Array, rounds: int, rng: np.random.Generator
) -> Array:
    """Local search, with the drafts as each level's first candidates. Returns the best that the critic has seen.

    Half of a round's candidates are edits of the best so far. The others go on from the last round's best, even if
    that was worse, since some faults take several edits to mend.
    """
    best, best_scores = drafts[:, 0].copy(), np.full(len(drafts), -np.inf)
    best_odds: dict[int, Array] = {}
    seen: list[set[bytes]] = [set() for _ in drafts]
    rows, proposals = np.arange(len(drafts)), drafts
    for rounds_left in range(rounds, -1, -1):
        fresh = [_unseen(each, seen[row]) for row, each in zip(rows.tolist(), proposals, strict=True)]
        owners, grids = rows.repeat([len(each) for each in fresh]), np.concatenate(fresh)
        if not len(grids):
            break
        scores, odds = criticize(owners, grids)
        going, parents, parent_odds = [], [], []
        for row in np.unique(owners).tolist():
            top = np.where(owners == row, scores, -np.inf).argmax()
            if scores[top] > best_scores[row]:
                best[row], best_scores[row], best_odds[row] = grids[top], scores[top], odds[top]
            if best_scores[row] < GOOD_ENOUGH:
                going.append(row)
                parents += [best[row], grids[top]] * (len(_EDITS) // 2)
                parent_odds += [best_odds[row], odds[top]] * (len(_EDITS) // 2)
        if not (going and rounds_left):
            break
        rows = np.array(going)
        edited = edit(np.array(parents), np.array(parent_odds), np.tile(_EDITS, len(rows)), rng)
        proposals = edited.reshape(len(rows), len(_EDITS), -1)
    return best


def _unseen(grids: Array, seen: set[bytes]) -> Array:
    places = {key: place for place, grid in enumerate(grids) if (key := grid.tobytes()) not in seen}
    keys = list(places)[:CANDIDATES]
    seen.update(keys)
    return grids[[places[key] for key in keys]]
