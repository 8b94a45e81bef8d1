"""From recorded fields to a network's inputs. All of it is torch modules, so all of it is in the exported graph.

Where a model looks back, each input has a second axis that holds the last steps, oldest first.
A list's count is also one of the vector's numbers.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.list_fields import list_groups
from peerloom.trainer.tasks.encodings import Encoding, Normalizer, soften
from peerloom.trainer.tasks.list_inputs import ListInputs

VECTOR = "_vector"  # No field's name starts with "_".


class Preprocessor(nn.Module):
    """Gives a dict of each image as (batch, C, H, W), each list as (batch, places, n), and "_vector" as (batch, n).

    The vector holds all other inputs, if there are any.
    """

    def __init__(self, spec: ModelSpec, fields: Sequence[Field], features: Sequence[nn.Module]) -> None:
        super().__init__()
        groups = list_groups(fields)
        self._plain = [field for field in fields if not any(field in group for group in groups.values())]
        self.encodings = nn.ModuleList(Encoding(field, spec) for field in self._plain)
        self.features = nn.ModuleList(features)
        self._fields = list(fields)
        steps = (spec.window,) if spec.window > 1 else ()
        blank = {each.name: torch.zeros(2, *steps, *each.shape, dtype=getattr(torch, each.dtype)) for each in fields}
        with torch.no_grad():
            self.lists = ListInputs(groups, self._plain, spec, blank) if groups else None
            numbers, _, images = self._encode(blank)
            self.normalizer = Normalizer(numbers.shape[1]) if numbers is not None else None
            self.image_normalizers = nn.ModuleList(Normalizer(each.shape[-1], robust=False) for each in images.values())
            self.shapes = {name: tuple(value.shape[1:]) for name, value in self(blank).items()}

    def observe(self, inputs: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            numbers, _, images = self._encode(inputs)
            if self.lists is not None:
                self.lists.observe(inputs)
        if self.normalizer is not None and numbers is not None:
            self.normalizer.observe(numbers)
        for normalizer, image in zip(self.image_normalizers, images.values(), strict=True):
            assert isinstance(normalizer, Normalizer)
            normalizer.observe(image.flatten(0, 2))

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        numbers, parts, images = self._encode(inputs)
        if self.normalizer is not None:
            parts = [soften(self.normalizer(numbers)), *parts]
        prepared = {VECTOR: torch.cat(parts, 1) if len(parts) > 1 else parts[0]} if parts else {}
        for normalizer, (name, image) in zip(self.image_normalizers, images.items(), strict=True):
            prepared[name] = normalizer(image).permute(0, 3, 1, 2)
        return prepared if self.lists is None else prepared | self.lists(inputs)

    def _encode(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor | None, list[Tensor], dict[str, Tensor]]:
        """The numbers that need normalizing, the encoded classes, and the images."""
        numbers: list[Tensor] = []
        classes: list[Tensor] = []
        images = {}
        for field, encoding in zip(self._plain, self.encodings, strict=True):
            encoded = encoding(inputs[field.name])
            if encoding.axes is not None:
                images[field.name] = encoded
            else:
                (classes if field.classes else numbers).append(encoded)
        for feature in self.features:
            extra = feature({field.name: inputs[field.name] for field in self._fields})
            if not isinstance(extra, Tensor) or not extra.dim():
                raise UsageError(
                    f"the feature {type(feature).__name__} must return a tensor with a row for each sample"
                )
            numbers.append(extra.float().reshape(-1, math.prod(extra.shape[1:])))
        return torch.cat(numbers, 1) if numbers else None, classes, images
