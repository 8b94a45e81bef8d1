"""Holds the search for a character to the parts and numbers that a prompt names, and keeps an edit small.

The named slots are drawn first, so that the others are chosen to suit them. What was kept is changed only if the critic
finds that it no longer fits, as a shield does not beside a new bow.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from peerloom.node.models.generators.prompts.vocabulary import words_of_part
from peerloom.node.models.generators.sampling import HIDDEN, UNLIKELY_TERRAIN, Array, draw
from peerloom.node.models.generators.search import VERDICTS, Network, effort_for, search
from peerloom.node.models.generators.slots import HOLE

_BARRED = -1e9
_SURE = 2.0  # A logit. A kept slot is put back only if the critic stays this sure, or as sure as it was.
_ATTEMPTS = 2  # At mending, which can run into a dead end.


def nearest_to_kept(held: Mapping[str, frozenset[Any]], kept: Mapping[str, Any]) -> dict[str, frozenset[Any]]:
    """Where a kept part must go: none if that is allowed, or else the parts whose names are most like its own.

    So "drop the sword" leaves the hand empty, and "make her a dwarf" leaves her a woman.
    """
    narrowed = dict(held)
    for name, allowed in held.items():
        if isinstance(old := kept.get(name), str) and old not in (*allowed, HOLE):
            shared = {part: len(words_of_part(part) & words_of_part(old)) if part else math.inf for part in allowed}
            most = max(shared.values())
            narrowed[name] = frozenset(part for part in allowed if shared[part] == most)
    return narrowed


class Outfitter:
    """For one character. `possible` marks by slot the values that it may take, and `avoided` marks phrase numbers."""

    def __init__(
        self, network: Network, prompt: Array, avoided: Array, possible: Array, rng: np.random.Generator
    ) -> None:
        self._network, self._prompt, self._avoided, self._possible, self._rng = network, prompt, avoided, possible, rng
        self._slots = np.arange(len(possible))

    def outfit(self, kept: Array, named: Array) -> tuple[Array, bool]:
        """The cells, and whether the critic passes them. With no wish at all, every kept slot stays."""
        cells = np.where(self._possible[self._slots, kept.clip(0)], kept, HIDDEN)
        for slot in self._rng.permutation(np.flatnonzero(named & (cells == HIDDEN))):
            cells[slot] = draw(self._scores(cells[None])[0][:, 0, slot], self._rng, UNLIKELY_TERRAIN)[0]
        if (cells == HIDDEN).any():
            cells = self._search(cells, cells)
        if not (named.any() or self._prompt.any() or self._avoided.any()):
            return cells, True
        first, best = cells, self._margins(cells[None])[0]
        for _ in range(_ATTEMPTS):
            if best < _SURE:
                mended = self._undo_needless(self._search(np.full_like(first, HIDDEN), first), first)
                if (margin := self._margins(mended[None])[0]) > best:
                    cells, best = mended, margin
        # A change that mends nothing would only lose what the person had.
        return (cells, True) if best > 0 else (first, False)

    def _scores(self, grids: Array, prompts: Array | None = None) -> tuple[Array, Array]:
        rows = np.zeros(len(grids), np.int64)
        asked = self._prompt[None][rows] if prompts is None else prompts
        cells, upcoming = self._network(rows, grids.reshape(len(grids), 1, -1).astype(np.int64), asked)
        return np.where(self._possible, cells.reshape(len(grids), 1, *self._possible.shape), _BARRED), upcoming

    def _search(self, start: Array, draft: Array) -> Array:
        """Fill the hidden cells of `start`. Where `draft` has a value, the search begins with that."""
        is_other = (draft[:, None] != HIDDEN) & (draft[:, None] != np.arange(self._possible.shape[1]))

        def network(rows: Array, grids: Array, prompts: Array) -> tuple[Array, Array]:
            cells, upcoming = self._scores(grids, prompts)
            return np.where(is_other & (grids[..., None] < 0).any(axis=2, keepdims=True), _BARRED, cells), upcoming

        asked = self._prompt[None], self._avoided[None]
        found = search(network, start[None, None], *asked, (), self._rng, effort_for(len(start))).ravel()
        return np.where(self._possible[self._slots, found], found, draft)

    def _margins(self, grids: Array) -> Array:
        """For each grid, the critic's least logit among its being playable and its following each wish."""
        logits = self._scores(grids)[1][:, VERDICTS]
        return np.asarray(
            np.concatenate([logits[:, [0, *self._prompt]], -logits[:, self._avoided]], axis=1).min(axis=1)
        )

    def _undo_needless(self, cells: Array, first: Array) -> Array:
        while len(changed := np.flatnonzero(cells != first)):
            undone = np.where(self._slots == changed[:, None], first, cells)
            now, *margins = self._margins(np.concatenate([cells[None], undone]))
            if max(margins) < min(now, _SURE):
                break
            cells = undone[np.argmax(margins)]
        return cells
