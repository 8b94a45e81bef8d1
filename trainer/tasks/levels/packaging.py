"""Turns the averaged network into a version, with its legend and attachment inside."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from peerloom.node.models import Version
from peerloom.node.models.generators.attachment import Attachment
from peerloom.node.models.generators.generator import INPUTS, OUTPUTS
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.sprites import SpriteSheet
from peerloom.trainer.export import Exporter
from peerloom.trainer.tasks.levels.critic import spoil, usual_places
from peerloom.trainer.tasks.levels.diffusion import mask
from peerloom.trainer.tasks.levels.glossary import Glossary
from peerloom.trainer.tasks.levels.judging import posed
from peerloom.trainer.tasks.levels.network import LevelNetwork
from peerloom.trainer.tasks.levels.record_network import RecordNetwork

SAMPLES = 128  # On which a diff's fidelity is measured. Each has hundreds of outputs.


class _Deployed(nn.Module):
    legend: Tensor
    attachment: Tensor

    def __init__(self, network: LevelNetwork | RecordNetwork, legend_bytes: int, attachment_bytes: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("legend", torch.zeros(legend_bytes, dtype=torch.uint8))
        self.register_buffer("attachment", torch.zeros(attachment_bytes, dtype=torch.uint8))

    def forward(self, grid: Tensor, prompt: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        # A version holds only tensors that its graph uses. The attachment ends in a space, which a legend may too.
        legend = torch.cat([self.legend, self.attachment[-1:]])
        return *self.network.outputs(grid, prompt, context), legend.expand(grid.shape[0], -1)


class LevelPackager:
    def __init__(self, network: LevelNetwork | RecordNetwork, glossary: Glossary, sprites: SpriteSheet | None) -> None:
        self._network, self._glossary, self._sprites = network, glossary, sprites
        self._traced: tuple[_Deployed, Exporter] | None = None

    def pack(self, legend: Legend, examples: Array) -> tuple[Version, dict[str, Array]]:
        """The version, and inputs like those that it will meet. It knows the phrases that some example still has."""
        used = set(np.unique(examples["description"]).tolist())
        phrases = tuple(phrase * (number in used) for number, phrase in enumerate(legend.phrases, 1))
        legend = replace(legend, phrases=phrases, has_critic=True)
        data = legend.encode()
        attached = Attachment(self._glossary.lexicon(legend, examples["description"]), self._sprites).encode()
        rng = np.random.default_rng(0)
        rows = posed(np.resize(examples[:SAMPLES], SAMPLES), rng)
        grids = mask(rows["grid"], legend.piece_numbers, rng)
        grids[::2] = spoil(rows["grid"][::2], usual_places(examples["grid"], legend.classes), rng)
        columns = grids, rows["prompt"].astype(np.int64), rows["context"].copy()
        samples = dict(zip(INPUTS, columns, strict=True))
        sizes = len(data), len(attached)
        if self._traced is None or (len(self._traced[0].legend), len(self._traced[0].attachment)) != sizes:
            deployed = _Deployed(self._network, *sizes)
            self._traced = deployed, Exporter(deployed, samples, OUTPUTS)
        deployed, exporter = self._traced
        deployed.legend.numpy()[:] = np.frombuffer(data, np.uint8)
        deployed.attachment.numpy()[:] = np.frombuffer(attached, np.uint8)
        return exporter.export(samples), samples
