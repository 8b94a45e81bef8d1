"""The generator's network for characters. It gives the same scores as a level's, for a row of slots.

Slots have no neighbours, so the body is a plain residual network on the sum of their vectors. A part's vector includes
one for each word of its name, so what is learned of one robe holds for the others.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.node.models.generators.prompts.vocabulary import words_of_part
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN
from peerloom.node.models.generators.slots import possible_values
from peerloom.trainer.tasks.levels.network import LevelLogits

WIDTH_FACTOR = 4  # There is one vector here, where a level has one for each cell.
BLOCKS = 4
_WORDS = 3  # Of a part's name.
_IMPOSSIBLE = -100.0


class DenseBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.near, self.mix = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, state: Tensor) -> Tensor:
        return state + self.mix(torch.relu(self.near(state)))  # type: ignore[no-any-return]


class RecordNetwork(nn.Module):
    entries: Tensor  # By slot and state: its row in the two tables below. A hidden slot has a row of its own.
    features: Tensor  # By entry: the vectors that it is the sum of.
    weights: Tensor  # By entry: how much of each.
    barred: Tensor

    def __init__(self, legend: Legend, width: int) -> None:
        super().__init__()
        width, context = WIDTH_FACTOR * width, 1 + len(legend.traits)
        for name, table in zip(("entries", "features", "weights"), _tables(legend), strict=True):
            self.register_buffer(name, torch.from_numpy(table))
        self.register_buffer("barred", _IMPOSSIBLE * torch.from_numpy(~possible_values(legend.slots)))
        vectors = int(self.features.max()) + 1
        self.inputs = nn.Parameter(torch.randn(vectors, width) * 0.05)
        self.scores = nn.Linear(width, 2 * vectors)  # Each vector's as an action, and as an edit.
        self.phrases = nn.Parameter(torch.randn(PHRASES_MAX + 1, width) * 0.1)
        self.context, self.aim = nn.Linear(context, width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(DenseBlock(width) for _ in range(BLOCKS))
        self.critic = nn.Linear(width, PHRASES_MAX + 1)
        self.wishes = nn.Linear(width, PHRASES_MAX + 1)
        nn.init.zeros_(self.scores.weight)
        for head in (self.critic, self.wishes):  # Most phrase numbers are never used.
            nn.init.constant_(head.bias, -4)

    def forward(self, grid: Tensor, prompt: Tensor, context: Tensor) -> LevelLogits:
        cells, asked = grid.flatten(1), self._read(prompt, context)
        is_masked = cells.float().amin(1, keepdim=True) < 0
        held = self.entries[torch.arange(len(self.entries)), cells - HIDDEN]
        state = (functional.embedding(self.features[held], self.inputs) * self.weights[held][..., None]).sum((1, 2))
        state = state + asked * is_masked  # The critic must not see the prompt, or it would find what was asked for.
        for block in self.blocks[:-1]:
            state = block(state)
        actions, edits = self.scores(self.blocks[-1](state + self.aim(asked))).chunk(2, 1)
        terms = torch.where(is_masked, actions, edits).index_select(1, self.features.flatten())
        by_entry = (terms.reshape(-1, *self.weights.shape) * self.weights).sum(2)
        scores = by_entry.index_select(1, self.entries[:, -HIDDEN:].flatten()).reshape(-1, *self.barred.shape)
        scores = scores + self.barred
        return LevelLogits(scores, torch.zeros_like(scores[:, 0]), self.critic(state))

    def next_phrase(self, prompt: Tensor, context: Tensor) -> Tensor:
        return self.wishes(torch.relu(self._read(prompt, context)))  # type: ignore[no-any-return]

    def outputs(self, grid: Tensor, prompt: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        heads = self(grid, prompt, context)
        return heads.cells, torch.cat([heads.upcoming, heads.verdicts, self.next_phrase(prompt, context)], 1)

    def _read(self, prompt: Tensor, context: Tensor) -> Tensor:
        asked = (functional.embedding(prompt, self.phrases) * (prompt > 0)[..., None]).sum(1)
        return asked + self.context(context)  # type: ignore[no-any-return]


def _tables(legend: Legend) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A part is its own vector and those of its words. A number is its own, and its slot's times its value."""
    vectors: dict[tuple[object, ...], int] = {}
    rows: list[list[tuple[int, float]]] = []
    entries = np.zeros((len(legend.slots), legend.classes - HIDDEN), np.int64)
    for slot, states in zip(legend.slots, entries, strict=True):
        states[:] = len(rows)
        states[-HIDDEN : len(slot.values) - HIDDEN] += 1 + np.arange(len(slot.values))
        states[OPEN - HIDDEN] = states[GROUND - HIDDEN]
        for value in (None, *slot.values):
            terms: dict[tuple[object, ...], float] = {("own", value): 1.0}
            if isinstance(value, str) and value:
                terms |= {("word", word): 1.0 for word in sorted(words_of_part(value))[:_WORDS]} | {("any",): 1.0}
            elif isinstance(value, int):
                terms["value",] = 6 * (value - slot.low) / (slot.high - slot.low) - 3
            row = [(vectors.setdefault((slot.name, *term), len(vectors)), weight) for term, weight in terms.items()]
            rows.append(row + [(0, 0.0)] * (2 + _WORDS - len(row)))
    table = np.array(rows)
    return entries, table[..., 0].astype(np.int64), table[..., 1].astype(np.float32)
