"""The default network: an encoder for each input that needs one, an MLP over all of it, and optionally memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from peerloom.trainer.tasks.list_encoder import ListEncoder, item_width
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


class DefaultNetwork(nn.Module):
    """`features` is the body, on which a task may put heads of its own. `forward` adds one linear layer.

    `pointed` has the `max_items` of the lists that targets point at. Their encoded items follow the outputs, flattened.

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
        pointed: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self._encoded = [name for name, shape in shapes.items() if len(shape) == 3]
        towers = [_convolutions(*shapes[name]) for name in self._encoded]
        self.towers = nn.ModuleList(tower for tower, _ in towers)
        features = shapes.get(VECTOR, (0,))[0] + sum(count for _, count in towers)
        lists, self._pointed = {name: shape for name, shape in shapes.items() if len(shape) == 2}, dict(pointed or {})
        self.lists = ListEncoder(lists, shapes[VECTOR][0], item_width(width)) if lists else None
        features += self.lists.size if self.lists else 0
        middle = [nn.Linear(width, bottleneck)] if bottleneck else []
        self.layers = nn.Sequential(
            *(nn.Linear(features, width), nn.ReLU(), nn.Dropout(dropout), *middle),
            *(nn.Linear(bottleneck or width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, outputs)),
        )
        self.core = RecurrentCore(width, shapes.get(VECTOR, (0,))[0]) if recurrent else None
        self.state_size = self.core.state_size if self.core else 0

    def features(self, inputs: Mapping[str, Tensor], memory: Memory | None = None) -> Tensor:
        """(rows, width), from preprocessed inputs. A recurrent network needs `memory`, and advances its state."""
        return self._body(inputs, memory)[0]

    def forward(self, inputs: Mapping[str, Tensor], memory: Memory | None = None) -> Tensor:
        hidden, items = self._body(inputs, memory)
        parts = [self.layers[-1](hidden)]
        for name, places in self._pointed.items():
            newest = items[name][:, :places]
            parts.append(nn.functional.pad(newest, (0, 0, 0, places - newest.shape[1])).flatten(1))
        return torch.cat(parts, 1) if self._pointed else parts[0]

    def hidden_weights(self) -> list[Tensor]:
        """The matrices that feed the hidden layers. A GRU's recurrent weights are not among them."""
        layers = [layer for layer in list(self.layers)[:-1] if isinstance(layer, nn.Linear)]
        core = self.core.input_weights() if self.core else []
        layers += [each for each in (self.lists.embeddings if self.lists else ()) if isinstance(each, nn.Linear)]
        return [*(layer.weight for layer in layers), *core]

    def _body(self, inputs: Mapping[str, Tensor], memory: Memory | None) -> tuple[Tensor, dict[str, Tensor]]:
        parts = [tower(inputs[name]) for name, tower in zip(self._encoded, self.towers, strict=True)]
        parts += [inputs[VECTOR]] if VECTOR in inputs else []
        items = {}
        if self.lists is not None:
            pooled, items = self.lists(inputs, inputs[VECTOR])
            parts.append(pooled)
        hidden = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        for place, layer in enumerate(list(self.layers)[:-1]):
            if place == CORE_PLACE and self.core is not None:
                hidden = self.core(hidden, inputs.get(VECTOR), memory)
            hidden = layer(hidden)
        return hidden, items
