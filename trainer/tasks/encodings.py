"""One field as floats: one-hot or embedded classes, standardized numbers, and which arrays are images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.node.releases.model_fields import class_count
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.examples import exact_float
from peerloom.trainer.tasks.measures import plain_moments, robust_moments

ONE_HOT_MAX = 64
EMBEDDING_WIDTH = 16
IMAGE_SIDE_MIN = 8  # A smaller grid learns as well through an MLP, at half the cost.
WIDE_IMAGE_SIDE_MIN = 24  # Tables of floats or wide integers seldom have this many columns.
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


class Encoding(nn.Module):
    """One field as floats, with the batch first and then (height, width) for an image or (steps, places) for a list."""

    def __init__(self, field: Field, spec: ModelSpec, *, is_list: bool = False) -> None:
        super().__init__()
        self.field, self.axes, self._is_list = field, None if is_list else _image_axes(field, spec.images), is_list
        self._history, self._windowed = spec.history, spec.window > 1
        self._differences = field.name in spec.differences
        wide = (field.classes or 0) > ONE_HOT_MAX
        self.embedding = nn.Embedding(field.classes or 0, EMBEDDING_WIDTH) if wide else None

    def forward(self, window: Tensor) -> Tensor:
        if not self._windowed and (self._is_list or self.axes is not None):
            window = window.unsqueeze(1)  # A vector needs no axis of steps, and each operator adds to a call's time.
        values = window[:, -self._history :] if self._windowed and self._history < window.shape[1] else window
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
            return values if values.dim() == 2 else values.reshape(-1, math.prod(values.shape[1:]))
        return values.movedim((self.axes[0] + 2, self.axes[1] + 2), (1, 2)).flatten(3)
