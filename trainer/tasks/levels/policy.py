"""Turns the network's heads into the scores that the sampler draws from.

The chance of success says where a tile goes, but not how much terrain there is: left to it, rooms would empty.
How much is steered by a table of how often each phrase is true of an example with that many of a tile. The phrases of
a prompt multiply, so the table holds for combinations that no example has.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.node.models.generators.legend import PHRASES_MAX, Legend
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, Array
from peerloom.trainer.tasks.levels.network import LevelNetwork

PIECE_TEMPERATURE = 0.6  # Terrain has none: cooled cell after cell, a sparse tile dies out.
_BANDS = 256  # Of a tile's count. They widen as it grows, and hold one count each on grids of up to 127 cells.
_UNSEEN = 1e-3  # Examples, credited to a phrase in a band where it was never true.
_SCALINGS = 5  # Taking off the mean is not enough: uneven guidance makes a sparse tile more common.
_STEERING_MAX = 4.0  # Logits. A cell that the network is sure of, such as a border's, stays as it is.


class LevelPolicy(nn.Module):
    """`guidance` is the power of the chances of success, for terrain and for pieces."""

    guidance: Tensor
    sharpness: Tensor
    barred: Tensor
    terrain: Tensor
    bands: Tensor
    truth: Tensor

    def __init__(self, network: LevelNetwork, legend: Legend, guidance: tuple[float, float]) -> None:
        super().__init__()
        self.network = network
        is_piece = torch.tensor([tile in legend.pieces for tile in legend.tiles])
        self._terrain = [tile for tile in range(GROUND + 1, len(is_piece)) if not is_piece[tile]] or [GROUND]
        roots = torch.linspace(0, 1, math.prod(legend.shape) + 1).sqrt()
        bands = torch.unique((roots * (_BANDS - 1)).round(), return_inverse=True)[1]
        self.register_buffer("guidance", torch.tensor(guidance)[is_piece.long()])
        self.register_buffer("sharpness", torch.where(is_piece, 1 / PIECE_TEMPERATURE, 1.0))
        self.register_buffer("barred", -1e4 * is_piece)
        self.register_buffer("terrain", torch.tensor(self._terrain))
        self.register_buffer("bands", bands)
        self.register_buffer("truth", torch.zeros(PHRASES_MAX + 1, len(self._terrain), int(bands[-1]) + 1))
        self.to(network.phrases.device)

    def study(self, examples: Array) -> "LevelPolicy":
        """Fill the table with logarithms of shares. A phrase speaks only of the tile that predicts it best."""
        phrases, width = examples["description"].astype(np.int64), self.truth.shape[2]
        counts = np.stack([(examples["grid"] == tile).sum(axis=(1, 2)) for tile in self._terrain])
        bands = self.bands.numpy(force=True)[counts]
        seen = np.stack([np.bincount(each, minlength=width) for each in bands])
        truth = np.zeros(self.truth.shape, np.float32)
        for phrase in np.flatnonzero(np.bincount(phrases.ravel())[1:]) + 1:
            true = np.stack([np.bincount(each, minlength=width) for each in bands[:, (phrases == phrase).any(axis=1)]])
            logs = np.log((true + _UNSEEN) / (seen + 1))
            best = (true * logs).sum(axis=1).argmax()
            truth[phrase, best] = logs[best]
        self.truth.copy_(torch.from_numpy(truth))
        return self

    def forward(self, grid: Tensor, prompt: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        heads, cells = self.network(grid, prompt, context), grid.flatten(1)[..., None]
        # ONNX Runtime's sigmoid is only exact to about 1e-7, which a smaller floor would magnify.
        promise = self.guidance * torch.log(torch.sigmoid(heads.success) + 1e-3).sum(3)
        scores = self._guided(heads.cells, promise, cells)
        return (scores + self._steering(scores, cells, prompt)[:, None]) * self.sharpness, heads.upcoming

    def _chances(self, scores: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """For each hidden cell and tile, the mean and the variance of its being laid there."""
        chances = (scores + self.barred).softmax(2) * (cells == HIDDEN)
        return chances, chances * (1 - chances)

    def _guided(self, plain: Tensor, promise: Tensor, cells: Tensor) -> Tensor:
        """The sum of both, shifted by tile so that each is expected as often as under `plain` alone."""
        chances, doubt = self._chances(plain, cells)
        lean = ((promise - promise[..., :1]) * doubt).sum(1) / (doubt.sum(1) + 1e-6)
        scores, wanted = plain + promise - lean[:, None], chances.sum(1, keepdim=True) + 1e-3
        for _ in range(_SCALINGS):
            scores = scores + torch.log(wanted / (self._chances(scores, cells)[0].sum(1, keepdim=True) + 1e-3))
        return scores

    def _steering(self, scores: Tensor, cells: Tensor, prompt: Tensor) -> Tensor:
        """For each tile, the logit that takes its expected total to where the prompt would have it."""
        chances, doubt = (each.sum(1)[:, self.terrain] for each in self._chances(scores, cells))
        expected, totals = (
            chances + (cells == self.terrain).sum(1),
            torch.arange(float(len(self.bands)), device=scores.device),
        )
        variance = doubt + 0.25
        # Twice the variance of independent cells, since a tile tends to bring more of its kind.
        unprompted = -((totals - expected[..., None]) ** 2) / (4 * variance[..., None])
        prompted = unprompted + self.truth[prompt].sum(1)[..., self.bands]
        shift = ((prompted.softmax(2) - unprompted.softmax(2)) * totals).sum(2) / variance
        tiles = self.terrain[:, None] == torch.arange(len(self.barred), device=scores.device)
        return shift.clamp(-_STEERING_MAX, _STEERING_MAX) @ tiles.float()
