"""The default network, which follows its inputs' shapes: a CNN for each image, and an MLP over all of it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from peerloom.trainer.tasks.preprocessing import VECTOR

Shapes = Mapping[str, tuple[int, ...]]

FEATURE_CELLS_MAX = 64  # An image is halved until it has no more cells than this.


def _convolutions(channels: int, height: int, width: int) -> tuple[nn.Module, int]:
    """The layers, and how many features they give. Nothing is pooled, because position matters in a game."""
    patch = 4 if min(height, width) >= 48 else 2 if min(height, width) >= 24 else 1
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, patch + 2, patch, padding=1), nn.ReLU()]
    channels, height, width = 16, height // patch, width // patch
    while height * width > FEATURE_CELLS_MAX:
        layers += [nn.Conv2d(channels, 32, 3, 2, padding=1), nn.ReLU()]
        channels, height, width = 32, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width


class DefaultNetwork(nn.Module):
    def __init__(self, shapes: Shapes, outputs: int, width: int, dropout: float, bottleneck: int | None = None) -> None:
        super().__init__()
        self._images = [name for name in shapes if name != VECTOR]
        towers = [_convolutions(*shapes[name]) for name in self._images]
        self.towers = nn.ModuleList(tower for tower, _ in towers)
        features = shapes.get(VECTOR, (0,))[0] + sum(count for _, count in towers)
        middle = [nn.Linear(width, bottleneck)] if bottleneck else []
        self.layers = nn.Sequential(
            *(nn.Linear(features, width), nn.ReLU(), nn.Dropout(dropout), *middle),
            *(nn.Linear(bottleneck or width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, outputs)),
        )

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        parts = [tower(inputs[name]) for name, tower in zip(self._images, self.towers, strict=True)]
        parts += [inputs[VECTOR]] if VECTOR in inputs else []
        return self.layers(torch.cat(parts, 1) if len(parts) > 1 else parts[0])  # type: ignore[no-any-return]
