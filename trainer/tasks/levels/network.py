"""The generator's network.

For a grid that is partly masked, it scores every action, a tile in a cell. For a finished one it predicts the judge's
verdict, and scores every edit. It also scores the phrases that a prompt could go on with.

Training is bound by the CPU, so the body is a few narrow convolutions with no normalization, and whatever concerns the
whole grid goes through one small vector.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.trainer.tasks.levels.features import Features

BLOCKS = 5
PIECE_TEMPERATURE = 0.6  # Terrain has none: cooled cell after cell, a sparse tile dies out.
_WHOLE_WIDTH = 96


class LevelLogits(NamedTuple):
    cells: Tensor  # By cell and tile: of the next action or, in a finished grid, of an edit.
    upcoming: Tensor  # Of the next piece.
    verdicts: Tensor  # Of a finished grid's being playable, and of each phrase's being true of it.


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
    """A convolution over a cell and its four neighbours, as one matrix product. It reads only a part of each
    neighbour's channels, which halves the cost.
    """

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self._shape, self._shared = shape, 3 * width // 8
        self.near = nn.Linear(width + 4 * self._shared, width, bias=False)
        self.bias = nn.Linear(_WHOLE_WIDTH, width)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, cells: Tensor, whole: Tensor) -> Tensor:
        image = cells.reshape(-1, *self._shape, cells.shape[-1])
        edged = functional.pad(image[..., : self._shared], (0, 0, 1, 1, 1, 1))
        around = [image, edged[:, :-2, 1:-1], edged[:, 2:, 1:-1], edged[:, 1:-1, :-2], edged[:, 1:-1, 2:]]
        near = self.near(torch.cat(around, 3).flatten(1, 2))
        return cells + self.mix(torch.relu(near + self.bias(whole)[:, None]))  # type: ignore[no-any-return]


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _WHOLE_WIDTH), nn.ReLU(), nn.Linear(_WHOLE_WIDTH, outputs))


class LevelNetwork(nn.Module):
    sharpness: Tensor

    def __init__(self, legend: Legend, width: int) -> None:
        super().__init__()
        self._shape, tiles, context = legend.shape, len(legend.tiles), 1 + len(legend.traits)
        self.features = Features(legend)
        self.position = nn.Parameter(torch.randn(math.prod(legend.shape), width) * 0.1)
        self.cell = nn.Linear(self.features.cell_width, width, bias=False)
        self.whole = nn.Linear(len(self.features.usual) + context, _WHOLE_WIDTH)
        self.phrases = nn.Parameter(torch.randn(PHRASES_MAX + 1, _WHOLE_WIDTH) * 0.3)  # Number 0 is no phrase.
        self.numbers = nn.Linear(self.features.amounts.shape[1], _WHOLE_WIDTH, bias=False)
        self.plan = _mlp(_WHOLE_WIDTH, _WHOLE_WIDTH)
        self.blocks = nn.ModuleList(ResidualBlock(legend.shape, width) for _ in range(BLOCKS))
        self.review = _mlp(_WHOLE_WIDTH + width, _WHOLE_WIDTH)
        self.rows, self.columns = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.critic = _mlp(_WHOLE_WIDTH + 2 * width, PHRASES_MAX + 1)
        self.aim = _mlp(2 * _WHOLE_WIDTH + 2 * width, _WHOLE_WIDTH)
        self.attention = CrossAttention(width)
        self.scores = nn.Linear(width, 2 * tiles, bias=False)  # An embedding of each tile as an action, and as an edit.
        self.amounts = nn.Linear(_WHOLE_WIDTH, 2 * tiles)
        self.upcoming = _mlp(self.features.counts_width + _WHOLE_WIDTH + context, tiles)
        self.wishes = _mlp(_WHOLE_WIDTH + context, PHRASES_MAX + 1)
        temperatures = torch.tensor([PIECE_TEMPERATURE if tile in legend.pieces else 1.0 for tile in legend.tiles])
        self.register_buffer("sharpness", 1 / temperatures)
        nn.init.normal_(self.cell.weight, std=0.2)
        nn.init.normal_(self.scores.weight, std=0.02)
        for head in (self.critic, self.wishes):  # Most phrase numbers are never used.
            nn.init.constant_(head[-1].get_parameter("bias"), -4)

    def forward(self, grid: Tensor, prompt: Tensor, context: Tensor) -> LevelLogits:
        measures, (phrases, asked), is_masked = self.features(grid), self._read(prompt), _is_masked(grid)
        # Which piece comes next rests on the counts and the prompt alone. With more to look at, it sometimes miscounts.
        upcoming = self.upcoming(torch.cat([measures.counts, asked, context], 1))
        cells = self.cell(measures.cells) + self.position
        # The critic must not see the prompt, or it would tend to find whatever was asked for.
        whole = self.whole(torch.cat([measures.whole - self.features.usual, context], 1)) + asked * is_masked
        whole = whole + self.plan(whole)
        for number, block in enumerate(self.blocks[:-1]):
            if number == BLOCKS // 2:
                whole = whole + self.review(torch.cat([whole, cells.mean(1)], 1))
                image = cells.unflatten(1, self._shape)
                cells = (image + self.rows(image.mean(2, True)) + self.columns(image.mean(1, True))).flatten(1, 2)
            cells = block(cells, whole)
        summary = torch.cat([whole, cells.mean(1), cells.amax(1)], 1)
        whole = whole + self.aim(torch.cat([summary, asked], 1))
        cells = self.blocks[-1](self.attention(cells, phrases), whole)
        actions, edits = (self.scores(cells) + self.amounts(whole)[:, None]).chunk(2, 2)
        return LevelLogits(torch.where(is_masked[..., None], actions, edits), upcoming, self.critic(summary))

    def next_phrase(self, prompt: Tensor, context: Tensor) -> Tensor:
        """Logits of a further phrase of the level's description. Number 0 says that the prompt has them all."""
        return self.wishes(torch.cat([self._read(prompt)[1], context], 1))  # type: ignore[no-any-return]

    def outputs(self, grid: Tensor, prompt: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """`cells` and `upcoming`, as the device's search reads them."""
        heads = self(grid, prompt, context)
        cells = heads.cells * torch.where(_is_masked(grid), self.sharpness, 1.0)[:, None]
        return cells, torch.cat([heads.upcoming, heads.verdicts, self.next_phrase(prompt, context)], 1)

    def _read(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """Each phrase's vector, and their sum. That of an amount is mostly its value, so neighbours learn together."""
        amounts = self.features.amounts
        own = 1 - 0.75 * amounts.abs().amax(1, keepdim=True).clamp(max=1)
        phrases = functional.embedding(prompt, self.phrases * own + self.numbers(3 * amounts))
        return phrases, (phrases * (prompt > 0)[..., None]).sum(1)


def _is_masked(grid: Tensor) -> Tensor:
    return grid.flatten(1).float().amin(1, keepdim=True) < 0
