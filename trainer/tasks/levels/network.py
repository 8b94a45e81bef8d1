"""The generator's network. It scores every action, a tile in a cell, for a grid that is partly masked.

Each action has three numbers: how likely a good level is to take it, and how likely a level is then to be playable, and
to be true to its prompt. The generator follows their product.

Training is bound by the CPU, so the body is a few narrow convolutions with no normalization, and whatever concerns the
whole grid goes through one small vector.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.node.models.generators.sampling import GROUND, HIDDEN

BLOCKS = 8
TRIALS = 2  # A level must be playable, and true to its prompt.
_COUNTED = 12  # Up to this many of a tile are told apart exactly.
_REACH_MAX = 24  # Steps. What is farther looks out of reach.
_WHOLE_WIDTH = 96


class LevelLogits(NamedTuple):
    cells: Tensor  # Logits by cell and tile.
    upcoming: Tensor  # Logits of the next piece.
    success: Tensor  # By cell, tile and trial, the logit that the level passes after that action.


class Features(nn.Module):
    """Reads the observation into a vector for each cell, and one for the whole grid.

    Besides tiles and their counts, it measures how far each cell is over the ground from each kind of piece, and
    from the roomiest spot. A few convolutions cannot see that far, and most tile games turn on it.
    """

    states: Tensor
    steps: Tensor
    sources: Tensor
    passable: Tensor
    down: Tensor
    across: Tensor

    def __init__(self, legend: Legend, width: int) -> None:
        super().__init__()
        states, pieces = torch.arange(HIDDEN, len(legend.tiles)), torch.tensor(legend.piece_numbers or [GROUND])
        self.register_buffer("states", states)
        self.register_buffer("steps", torch.arange(float(_COUNTED)))
        self.register_buffer("sources", pieces)
        self.register_buffer("passable", ((states <= GROUND) | torch.isin(states, pieces)).float())
        for name, side in zip(("down", "across"), legend.shape, strict=True):
            self.register_buffer(name, torch.ones(side, side).triu(-1).tril(1))
        self._shape, self._reach = legend.shape, min(sum(legend.shape), _REACH_MAX)
        self.position = nn.Parameter(torch.randn(math.prod(legend.shape), width) * 0.1)
        self.cell = nn.Linear(len(states) + 2 * (len(pieces) + 1), width, bias=False)
        self.whole = nn.Linear(
            len(states) * (_COUNTED + 1) + (len(pieces) + 1) ** 2 + 1 + len(legend.traits), _WHOLE_WIDTH
        )
        nn.init.normal_(self.cell.weight, std=0.3)

    def forward(self, grid: Tensor, context: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The cells, the whole, and each tile's count by itself."""
        holds = (grid.flatten(1)[..., None] == self.states).float()
        pieces = (grid[:, None] == self.sources[:, None, None]).float()
        ground = (holds * self.passable).sum(2).reshape(-1, 1, *self._shape)
        room = ground
        for _ in range(4):
            room = self._spread(room) * ground
        roomiest = (room > room.amax((2, 3), keepdim=True) - 0.5).float() * ground
        reached = nearness = pieces = torch.cat([pieces, roomiest], 1)
        for _ in range(self._reach):
            reached = torch.minimum(self._spread(reached), ground)
            nearness = nearness + reached
        pieces, reached = pieces.flatten(2), reached.flatten(2)
        distances = (reached * (self._reach + 1) - nearness.flatten(2)).transpose(1, 2) / 4
        apart = pieces @ distances / pieces.sum(2, keepdim=True).clamp(min=1)
        counts = holds.sum(1)
        exact = (counts[..., None] - self.steps).clamp(0, 1)
        whole = torch.cat([exact.flatten(1), counts * (16 / len(self.position)), apart.flatten(1), context], 1)
        cells = self.cell(torch.cat([2 * holds, reached.transpose(1, 2), distances], 2))
        return cells + self.position, self.whole(whole), exact.flatten(1)

    def _spread(self, planes: Tensor) -> Tensor:
        return (planes.transpose(2, 3) @ self.down).transpose(2, 3) + planes @ self.across


class CrossAttention(nn.Module):
    """Each cell attends to the prompt's phrases. The projections are applied to the phrases, which are far fewer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.keys = nn.Linear(_WHOLE_WIDTH, width, bias=False)
        self.values = nn.Linear(_WHOLE_WIDTH, width, bias=False)

    def forward(self, cells: Tensor, phrases: Tensor) -> Tensor:
        weights = (self.keys(phrases) / cells.shape[-1] ** 0.5 @ cells.transpose(1, 2)).softmax(1)
        return torch.baddbmm(cells, weights.transpose(1, 2), self.values(phrases))


class ResidualBlock(nn.Module):
    """A convolution over a cell and its four neighbours. As one matrix product, it trains twice as fast as 3×3."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self._shape = shape
        self.near = nn.Linear(5 * width, width, bias=False)
        self.bias = nn.Linear(_WHOLE_WIDTH, width)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, cells: Tensor, whole: Tensor) -> Tensor:
        image = cells.reshape(-1, *self._shape, cells.shape[-1])
        edged = functional.pad(image, (0, 0, 1, 1, 1, 1))
        around = [image, edged[:, :-2, 1:-1], edged[:, 2:, 1:-1], edged[:, 1:-1, :-2], edged[:, 1:-1, 2:]]
        near = self.near(torch.cat(around, 3).flatten(1, 2))
        return cells + self.mix(torch.relu(near + self.bias(whole)[:, None]))  # type: ignore[no-any-return]


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _WHOLE_WIDTH), nn.ReLU(), nn.Linear(_WHOLE_WIDTH, outputs))


class LevelNetwork(nn.Module):
    def __init__(self, legend: Legend, width: int) -> None:
        super().__init__()
        shape, tiles = legend.shape, len(legend.tiles)
        self.features = Features(legend, width)
        self.phrases = nn.Parameter(torch.randn(PHRASES_MAX + 1, _WHOLE_WIDTH) * 0.3)  # Number 0 is no phrase.
        self.plan = _mlp(_WHOLE_WIDTH, _WHOLE_WIDTH)
        self.attention = CrossAttention(width)
        self.blocks = nn.ModuleList(ResidualBlock(shape, width) for _ in range(BLOCKS))
        self.review = _mlp(_WHOLE_WIDTH + width, _WHOLE_WIDTH)
        self.overall = _mlp(_WHOLE_WIDTH + width, (1 + TRIALS) * tiles)
        self.upcoming = _mlp(len(self.features.states) * _COUNTED + _WHOLE_WIDTH + 1 + len(legend.traits), tiles)
        self.actions = nn.Parameter(torch.randn((1 + TRIALS) * tiles, width) * 0.02)  # Each tile's, for each head.
        with torch.no_grad():  # Until the reward loop has run, no action looks more promising than another.
            for weights in (self.actions[tiles:], *self.overall[-1].parameters()):
                weights.zero_()

    def forward(self, grid: Tensor, prompt: Tensor, context: Tensor) -> LevelLogits:
        cells, whole, counts = self.features(grid, context)
        phrases = functional.embedding(prompt, self.phrases)
        asked = (phrases * (prompt > 0)[..., None]).sum(1)
        # Which piece comes next rests on the counts and the prompt alone. With more to look at, it sometimes miscounts.
        upcoming = self.upcoming(torch.cat([counts, asked, context], 1))
        whole = whole + asked
        whole = whole + self.plan(whole)
        for number, block in enumerate(self.blocks):
            if number == BLOCKS // 2:
                whole = whole + self.review(torch.cat([whole, cells.mean(1)], 1))
                cells = self.attention(cells, phrases)
            cells = block(cells, whole)
        scores = cells @ self.actions.T + self.overall(torch.cat([whole, cells.mean(1)], 1))[:, None]
        tiles = upcoming.shape[1]
        return LevelLogits(scores[..., :tiles], upcoming, scores[..., tiles:].unflatten(2, (tiles, TRIALS)))
