"""The default network: an encoder for each input that needs one, an MLP over all of it, and optionally memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from peerloom.trainer.tasks.preprocessing import VECTOR
from peerloom.trainer.tasks.recurrent import Memory, RecurrentCore

Shapes = Mapping[str, tuple[int, ...]]

FEATURE_CELLS_MAX = 64  # An image is halved until it has no more cells than this.
CORE_PLACE = 3  # In `layers`: the recurrent core comes after the first hidden layer's dropout.


def _convolutions(channels: int, height: int, width: int) -> tuple[nn.Module, int]:
    """The layers, and how many features they give. Nothing is pooled, because position matters in a game."""
    patch = 4 if min(height, width) >= 48 else 2 if min(height, width) >= 24 else 1
    layers: list[nn.Module] = [nn.Conv2d(channels, 16, patch + 2, patch, padding=1), nn.ReLU()]
    channels, height, width = 16, height // patch, width // patch
    while height * width > FEATURE_CELLS_MAX:
        layers += [nn.Conv2d(channels, 32, 3, 2, padding=1), nn.ReLU()]
        channels, height, width = 32, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width


def _encoder(shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """What turns a preprocessed input of this shape into (rows, n) features, and n."""
    return _convolutions(*shape)


class DefaultNetwork(nn.Module):
    """`features` is the body, on which a task may put heads of its own. `forward` adds one linear layer.

    Checkpoints and versions name the weights by their places in `towers` and `layers`.
    """

    def __init__(
        self,
        shapes: Shapes,
        outputs: int,
        width: int,
        dropout: float,
        bottleneck: int | None = None,
        *,
        recurrent: bool = False,
    ) -> None:
        super().__init__()
        self._encoded = [name for name in shapes if name != VECTOR]
        towers = [_encoder(shapes[name]) for name in self._encoded]
        self.towers = nn.ModuleList(tower for tower, _ in towers)
        features = shapes.get(VECTOR, (0,))[0] + sum(count for _, count in towers)
        middle = [nn.Linear(width, bottleneck)] if bottleneck else []
        self.layers = nn.Sequential(
            *(nn.Linear(features, width), nn.ReLU(), nn.Dropout(dropout), *middle),
            *(nn.Linear(bottleneck or width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, outputs)),
        )
        self.core = RecurrentCore(width) if recurrent else None
        self.state_size = self.core.state_size if self.core else 0

    def features(self, inputs: Mapping[str, Tensor], memory: Memory | None = None) -> Tensor:
        """(rows, width), from preprocessed inputs. A recurrent network needs `memory`, and advances its state."""
        parts = [tower(inputs[name]) for name, tower in zip(self._encoded, self.towers, strict=True)]
        parts += [inputs[VECTOR]] if VECTOR in inputs else []
        hidden = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        for place, layer in enumerate(list(self.layers)[:-1]):
            if place == CORE_PLACE and self.core is not None:
                hidden = self.core(hidden, memory)
            hidden = layer(hidden)
        return hidden

    def forward(self, inputs: Mapping[str, Tensor], memory: Memory | None = None) -> Tensor:
        return self.layers[-1](self.features(inputs, memory))  # type: ignore[no-any-return]
