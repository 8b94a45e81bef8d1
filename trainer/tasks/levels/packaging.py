"""Turns the averaged network into a version, with its legend inside."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from peerloom.node.models import Version
from peerloom.node.models.generators.generator import INPUTS, OUTPUTS
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import Array
from peerloom.trainer.export import Exporter
from peerloom.trainer.tasks.levels.critic import spoil, usual_places
from peerloom.trainer.tasks.levels.diffusion import mask
from peerloom.trainer.tasks.levels.judging import posed
from peerloom.trainer.tasks.levels.network import LevelNetwork

SAMPLES = 128  # On which a diff's fidelity is measured. Each has hundreds of outputs.


class _Deployed(nn.Module):
    legend: Tensor

    def __init__(self, network: LevelNetwork, legend_bytes: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("legend", torch.zeros(legend_bytes, dtype=torch.uint8))

    def forward(self, grid: Tensor, prompt: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        return *self.network.outputs(grid, prompt, context), self.legend.expand(grid.shape[0], -1)


class LevelPackager:
    def __init__(self, network: LevelNetwork) -> None:
        self._network = network
        self._traced: tuple[_Deployed, Exporter] | None = None

    def pack(self, legend: Legend, examples: Array) -> tuple[Version, dict[str, Array]]:
        """The version, and inputs like those that it will meet. It knows the phrases that some example still has."""
        used = set(np.unique(examples["description"]).tolist())
        phrases = tuple(phrase * (number in used) for number, phrase in enumerate(legend.phrases, 1))
        data = replace(legend, phrases=phrases, has_critic=True).encode()
        rng = np.random.default_rng(0)
        rows = posed(np.resize(examples[:SAMPLES], SAMPLES), rng)
        grids = mask(rows["grid"], legend.piece_numbers, rng)
        grids[::2] = spoil(rows["grid"][::2], usual_places(examples["grid"], len(legend.tiles)), rng)
        columns = grids, rows["prompt"].astype(np.int64), rows["context"].copy()
        samples = dict(zip(INPUTS, columns, strict=True))
        if self._traced is None or len(self._traced[0].legend) != len(data):
            deployed = _Deployed(self._network, len(data))
            self._traced = deployed, Exporter(deployed, samples, OUTPUTS)
        deployed, exporter = self._traced
        deployed.legend.numpy()[:] = np.frombuffer(data, np.uint8)
        return exporter.export(samples), samples
