"""From recorded fields to a network's inputs. All of it is torch modules, so all of it is in the exported graph.

Where a model looks back, each input has a second axis that holds the last steps, oldest first.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.examples import exact_float
from peerloom.trainer.tasks.measures import plain_moments, robust_moments

VECTOR = "_vector"  # No field's name starts with "_".
ONE_HOT_MAX = 64
EMBEDDING_WIDTH = 16
IMAGE_SIDE_MIN = 8  # A smaller grid learns as well through an MLP, at half the cost.
CHANNELS_LAST_MAX = 4
LINEAR_DEVIATIONS = 4.0  # Beyond about this many standard deviations, inputs grow only with the logarithm.
MEMORY = 50  # The statistics are a mean over about this many batches.


class Normalizer(nn.Module):
    """Streaming mean and standard deviation of each column. The latter is `spread` in checkpoints and versions."""

    mean: Tensor
    spread: Tensor
    batches: Tensor

    def __init__(self, columns: int, *, robust: bool = True) -> None:
        super().__init__()
        self._robust = robust
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("spread", torch.ones(columns))
        self.register_buffer("batches", torch.zeros(()))

    @torch.no_grad()
    def observe(self, values: Tensor) -> None:
        moments = robust_moments if self._robust else plain_moments
        mean, spread = (torch.from_numpy(each).to(values) for each in moments(values.numpy(force=True)))
        self.batches += 1
        rate = 1 / self.batches.clamp(max=MEMORY)
        self.mean.lerp_(mean, rate)
        self.spread.lerp_(torch.where(spread > 0, spread, self.spread), rate)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread

    def invert(self, values: Tensor) -> Tensor:
        return values * self.spread + self.mean


def soften(values: Tensor) -> Tensor:
    return LINEAR_DEVIATIONS * torch.asinh(values.clamp(-1e9, 1e9) / LINEAR_DEVIATIONS)


def _image_axes(field: Field) -> tuple[int, int] | None:
    """Where height and width are in a field's shape, if it is an image."""
    shape = field.shape
    if len(shape) < 2:
        return None
    last = len(shape) - 1 - (len(shape) > 2 and (shape[-1] <= CHANNELS_LAST_MAX or shape[-1] < min(shape[-3:-1])))
    return (last - 1, last) if min(shape[last - 1 : last + 1]) >= IMAGE_SIDE_MIN else None


class _Encoding(nn.Module):
    """One field as floats, with the batch first and then (height, width) if it is an image."""

    def __init__(self, field: Field, spec: ModelSpec) -> None:
        super().__init__()
        self.field, self.axes = field, _image_axes(field)
        self._history, self._windowed = spec.history, spec.window > 1
        self._differences = field.name in spec.differences
        wide = (field.classes or 0) > ONE_HOT_MAX
        self.embedding = nn.Embedding(field.classes or 0, EMBEDDING_WIDTH) if wide else None

    def forward(self, window: Tensor) -> Tensor:
        window = window if self._windowed else window.unsqueeze(1)
        values = window[:, -self._history :] if self._history < window.shape[1] else window
        if self.embedding is not None:
            values = self.embedding(values.long().clamp(0, self.embedding.num_embeddings - 1))
        elif self.field.classes:
            values = (
                values.int().unsqueeze(-1) == torch.arange(self.field.classes, device=values.device).int()
            ).float()
        else:
            values = values.float()
        if self._differences:
            exact = window.to(getattr(torch, exact_float(self.field)))
            values = torch.cat([values, (exact[:, 1:] - exact[:, :-1]).float()], 1)
        if self.axes is None:
            return values.flatten(1)
        return values.movedim((self.axes[0] + 2, self.axes[1] + 2), (1, 2)).flatten(3)


class Preprocessor(nn.Module):
    """Gives a dict: "_vector" of shape (batch, n) if any input is not an image, and each image as (batch, C, H, W)."""

    def __init__(self, spec: ModelSpec, fields: Sequence[Field], features: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encodings = nn.ModuleList(_Encoding(field, spec) for field in fields)
        self.features = nn.ModuleList(features)
        self._fields = list(fields)
        steps = (spec.window,) if spec.window > 1 else ()
        blank = {each.name: torch.zeros(2, *steps, *each.shape, dtype=getattr(torch, each.dtype)) for each in fields}
        with torch.no_grad():
            numbers, _, images = self._encode(blank)
            self.normalizer = Normalizer(numbers.shape[1]) if numbers is not None else None
            self.image_normalizers = nn.ModuleList(Normalizer(each.shape[-1], robust=False) for each in images.values())
            self.shapes = {name: tuple(value.shape[1:]) for name, value in self(blank).items()}

    def observe(self, inputs: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            numbers, _, images = self._encode(inputs)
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
        return prepared

    def _encode(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor | None, list[Tensor], dict[str, Tensor]]:
        """The numbers that need normalizing, the encoded classes, and the images."""
        numbers: list[Tensor] = []
        classes: list[Tensor] = []
        images = {}
        for field, encoding in zip(self._fields, self.encodings, strict=True):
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
