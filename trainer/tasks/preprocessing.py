"""From recorded fields to a network's inputs. All of it is torch modules, so all of it is in the exported graph.

Where a model looks back, each input has a second axis that holds the last steps, oldest first.
A list comes as two fields, its padded items and their count, and the count is also one of the vector's numbers.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.fields import COUNT_PREFIX
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import ModelSpec, class_count
from peerloom.trainer.data.examples import exact_float
from peerloom.trainer.data.list_fields import list_groups
from peerloom.trainer.tasks.measures import plain_moments, robust_moments

Tensors = Mapping[str, Tensor]

VECTOR = "_vector"  # No field's name starts with "_".
ONE_HOT_MAX = 64
EMBEDDING_WIDTH = 16
IMAGE_SIDE_MIN = 8  # A smaller grid learns as well through an MLP, at half the cost.
WIDE_IMAGE_SIDE_MIN = 24  # Tables of floats or wide integers seldom have this many columns.
CHANNELS_LAST_MAX = 4
LINEAR_DEVIATIONS = 4.0  # Beyond about this many standard deviations, inputs grow only with the logarithm.
UNALIGNED_SHARE_MIN = 0.2  # Of a batch. A few false samples must not part two lists.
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


def _image_axes(field: Field, images: Sequence[str] | None) -> tuple[int, int] | None:
    """Where height and width are in a field's shape, if it is an image. `images` names them all, where the user has."""
    shape = field.shape
    if len(shape) < 2:
        return None
    last = len(shape) - 1 - (len(shape) > 2 and (shape[-1] <= CHANNELS_LAST_MAX or shape[-1] < min(shape[-3:-1])))
    is_image = _looks_like_image(field, *sorted(shape[last - 1 : last + 1])) if images is None else field.name in images
    return (last - 1, last) if is_image else None


def _looks_like_image(field: Field, short: int, long: int) -> bool:
    """A CNN treats every column alike, which ruins a table, and an MLP is merely slower on a small image.

    So numbers with only two axes count as an image if they are about square, and either bytes or many.
    """
    if len(field.shape) > 2 or class_count(field):
        return short >= IMAGE_SIDE_MIN
    return long < 2 * short and short >= (IMAGE_SIDE_MIN if field.storage.itemsize == 1 else WIDE_IMAGE_SIDE_MIN)


class _Encoding(nn.Module):
    """One field as floats, with the batch first and then (height, width) for an image or (steps, places) for a list."""

    def __init__(self, field: Field, spec: ModelSpec, *, is_list: bool = False) -> None:
        super().__init__()
        self.field, self.axes, self._is_list = field, None if is_list else _image_axes(field, spec.images), is_list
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
        if self._is_list:
            return values.flatten(3) if values.dim() > 3 else values.unsqueeze(3)
        if self.axes is None:
            return values.flatten(1)
        return values.movedim((self.axes[0] + 2, self.axes[1] + 2), (1, 2)).flatten(3)


class _Table(nn.Module):
    """Lists that are columns of one table, as (batch, steps, places, features). The first says if a place is used."""

    def __init__(self, fields: Sequence[Field], spec: ModelSpec, blank: Tensors) -> None:
        super().__init__()
        self.places, self._fields, self._spec = fields[0].shape[0], fields, spec
        self.encodings = nn.ModuleList(_Encoding(field, spec, is_list=True) for field in fields)
        numbers, _ = self._encode(blank)
        self.normalizer = Normalizer(sum(each.shape[3] for each in numbers)) if numbers else None

    def counts(self, inputs: Tensors) -> Tensor:
        """(batch, steps)"""
        counts = functools.reduce(torch.maximum, [inputs[COUNT_PREFIX + field.name] for field in self._fields])
        return counts[:, -self._spec.history :] if self._spec.window > 1 else counts.unsqueeze(1)

    def observe(self, inputs: Tensors) -> None:
        if self.normalizer is not None and (present := self._present(inputs)).any():
            self.normalizer.observe(torch.cat(self._encode(inputs)[0], 3)[present])

    def forward(self, inputs: Tensors) -> Tensor:
        numbers, parts = self._encode(inputs)
        if self.normalizer is not None:
            parts = [soften(self.normalizer(torch.cat(numbers, 3))), *parts]
        present = self._present(inputs).unsqueeze(3)
        return torch.cat([present.float(), torch.where(present, torch.cat(parts, 3), 0.0)], 3)

    def _present(self, inputs: Tensors) -> Tensor:
        counts = self.counts(inputs)
        return torch.arange(self.places, device=counts.device).int() < counts.unsqueeze(2)

    def _encode(self, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """The numbers, and the encoded classes."""
        parts = [
            (field, encode(inputs[field.name])) for field, encode in zip(self._fields, self.encodings, strict=True)
        ]
        return [each for field, each in parts if not field.classes], [each for field, each in parts if field.classes]


class _Lists(nn.Module):
    """Each table as (batch, places, features). The items of earlier steps follow the newest, marked with their age.

    Two tables that have always had equal counts may describe the same things under different names. Each then also
    gets the other's features at the same place.
    """

    aligned: Tensor

    def __init__(self, groups: Mapping[str, Sequence[Field]], spec: ModelSpec, blank: Tensors) -> None:
        super().__init__()
        self._names, self._steps = list(groups), spec.history
        self._tables = [_Table(fields, spec, blank) for fields in groups.values()]
        self.tables = nn.ModuleList(self._tables)
        sizes = [table.places for table in self._tables]
        self._pairs = [(a, b) for a, b in itertools.permutations(range(len(sizes)), 2) if sizes[a] == sizes[b]]
        self.register_buffer("aligned", torch.ones(len(self._pairs), dtype=torch.bool))

    def observe(self, inputs: Tensors) -> None:
        for table in self._tables:
            table.observe(inputs)
        for pair, (one, other) in enumerate(self._pairs):
            unequal = self._tables[one].counts(inputs) != self._tables[other].counts(inputs)
            self.aligned[pair] &= unequal.float().mean() < UNALIGNED_SHARE_MIN

    def forward(self, inputs: Tensors) -> dict[str, Tensor]:
        tables, lists = [table(inputs) for table in self._tables], {}
        for number, (name, own) in enumerate(zip(self._names, tables, strict=True)):
            parts = [tables[b] * self.aligned[pair].float() for pair, (a, b) in enumerate(self._pairs) if a == number]
            if self._steps > 1:
                parts.append(own[..., :1] * torch.eye(self._steps, device=own.device)[:, None])
            steps = torch.cat([own, *parts], 3)
            lists[name] = torch.cat([steps[:, step] for step in reversed(range(self._steps))], 1)
        return lists


class Preprocessor(nn.Module):
    """Gives a dict of each image as (batch, C, H, W), each list as (batch, places, n), and "_vector" as (batch, n).

    The vector holds all other inputs, if there are any.
    """

    def __init__(self, spec: ModelSpec, fields: Sequence[Field], features: Sequence[nn.Module]) -> None:
        super().__init__()
        groups = list_groups(fields)
        self._plain = [field for field in fields if not any(field in group for group in groups.values())]
        self.encodings = nn.ModuleList(_Encoding(field, spec) for field in self._plain)
        self.features = nn.ModuleList(features)
        self._fields = list(fields)
        steps = (spec.window,) if spec.window > 1 else ()
        blank = {each.name: torch.zeros(2, *steps, *each.shape, dtype=getattr(torch, each.dtype)) for each in fields}
        with torch.no_grad():
            self.lists = _Lists(groups, spec, blank) if groups else None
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
