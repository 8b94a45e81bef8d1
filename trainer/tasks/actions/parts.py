"""The distribution of one target, whose elements are independent: `Classes` or `Numbers`.

Every tensor begins with an axis of rows, and in a mixture goes on with an axis of components. The last `axes` axes are
the field's own, and whatever is reported for a target is summed over them.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from peerloom.datavault.schema import Field
from peerloom.trainer.tasks.encodings import Normalizer

ILLEGAL = -1e30  # The logit of a masked class. It is finite, so that no product with it is NaN.
DEVIATIONS_MAX = 1e3  # A standardized target is clipped to this.
TAIL = 16.0  # Past this many scales, which no draw reaches, a false sample's loss grows only with the logarithm.
LOGISTIC_VARIANCE = math.pi**2 / 3  # At a scale of 1.
SMOOTHING = 0.2  # In standard deviations of the target. Modes that are nearer to each other count as one.


def _total(values: Tensor, field: Field) -> Tensor:
    return values.sum(tuple(range(-len(field.shape), 0))) if field.shape else values


def along(values: Tensor, like: Tensor) -> Tensor:
    """`values` with axes added at its end, so that it broadcasts against `like`."""
    return functools.reduce(torch.unsqueeze, range(values.dim(), like.dim()), values)


def split(values: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Along the last axis. `Tensor.split` is exported as operators on sequences, which some engines lack."""
    if len(sizes) == 1:
        return [values]
    return [values[..., start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@dataclass(frozen=True)
class Classes:
    """A categorical distribution for each element."""

    field: Field
    logits: Tensor  # With a last axis of classes. In a mixture they are log-probabilities.

    def log_prob(self, actions: Tensor) -> Tensor:
        chosen = actions.long().expand(self.logits.shape[:-1]).unsqueeze(-1)
        return _total(self._logs.gather(-1, chosen)[..., 0], self.field)

    def entropy(self) -> Tensor:
        logs = self._logs
        return -_total((logs.exp() * logs).sum(-1), self.field)

    def kl(self, other: Self) -> Tensor:
        logs = self._logs
        return _total((logs.exp() * (logs - other._logs)).sum(-1), self.field)

    def summary(self, log_weights: Tensor | None) -> Tensor:
        """The logits of each element by itself."""
        if log_weights is None:
            return self.logits
        return (self.logits + along(log_weights, self.logits)).logsumexp(1)

    def overlap(self) -> Tensor:
        """At [row, k, j], the log-probability that component j gives to the likeliest action of component k."""
        classes = torch.arange(self.logits.shape[-1], device=self.logits.device)
        likeliest = (self.logits.argmax(-1, keepdim=True) == classes).float()
        return likeliest.flatten(2) @ self.logits.flatten(2).transpose(1, 2)

    def component(self, chosen: Tensor, neighbours: Tensor, temperature: Tensor) -> Self:
        return replace(self, logits=(self.logits * along(chosen, self.logits)).sum(1))

    def draw(self, noise: Tensor | None) -> Tensor:
        """`noise` is Gumbel values times the temperature. With none, this is the likeliest action."""
        if noise is not None and self.field.shape:
            noise = noise.reshape(-1, *self.logits.shape[1:])
        drawn = (self.logits if noise is None else self.logits + noise).argmax(-1)
        return drawn.bool() if self.field.dtype == "bool" else drawn

    @property
    def _logs(self) -> Tensor:
        is_mixture = self.logits.dim() == len(self.field.shape) + 3
        return self.logits if is_mixture else self.logits.log_softmax(-1)


@dataclass(frozen=True)
class Numbers:
    """A logistic distribution for each element, in standard units. What lies past the field's bound counts as on it.

    Its tails are heavier than a Gaussian's, so a false sample moves it less, and drawing from it takes no special
    operator. With no `scales`, it is a point, which has only a summary and a draw.
    """

    field: Field
    units: Normalizer
    centres: Tensor
    scales: Tensor | None

    def standardized(self, actions: Tensor) -> Tensor:
        flat = self.units(actions.float().reshape(-1, math.prod(self.field.shape)))
        return flat.reshape(actions.shape).clamp(-DEVIATIONS_MAX, DEVIATIONS_MAX)  # type: ignore[no-any-return]

    def in_field_units(self, values: Tensor) -> Tensor:
        shape = self.field.shape
        return values * self.units.spread.reshape(shape) + self.units.mean.reshape(shape)

    def log_prob(self, actions: Tensor) -> Tensor:
        """The log of the density or, for a value on a bound, of all the probability past it."""
        assert self.scales is not None
        gaps = (self.standardized(actions) - self.centres) / self.scales
        gaps = torch.where(gaps.abs() > TAIL, gaps.sign() * TAIL * (1 + (gaps.abs() / TAIL).clamp(min=1).log()), gaps)
        below, above = functional.logsigmoid(gaps), functional.logsigmoid(-gaps)
        logs = below + above - self.scales.log()
        if self.field.min is not None:
            logs = torch.where(actions.float() <= self.field.min, below, logs)
        if self.field.max is not None:
            logs = torch.where(actions.float() >= self.field.max, above, logs)
        return _total(logs, self.field)

    def entropy(self) -> Tensor:
        """As if the field had no bounds."""
        assert self.scales is not None
        return _total(self.scales.log() + 2, self.field)

    def kl(self, other: Self) -> Tensor:
        """That of Gaussians with the same means and variances. Two logistic distributions have no closed form."""
        assert self.scales is not None
        assert other.scales is not None
        ratio, gap = self.scales / other.scales, (self.centres - other.centres) / other.scales
        return _total((ratio.square() + gap.square() / LOGISTIC_VARIANCE - 1) / 2 - ratio.log(), self.field)

    def summary(self, log_weights: Tensor | None) -> Tensor:
        """The mean, in standard units."""
        return self.centres if log_weights is None else (self._modes() * along(log_weights.exp(), self.centres)).sum(1)

    def overlap(self) -> Tensor:
        """At [row, k, j], about the log of component j's smoothed density at the mode of component k."""
        modes, variances = self._modes(), self._variances()[:, None]
        return _total((modes[:, :, None] - modes[:, None]).square() / variances + variances.log(), self.field) / -2

    def component(self, chosen: Tensor, neighbours: Tensor, temperature: Tensor) -> Self:
        """Several components can share one peak. As the temperature falls, the chosen one moves to its top."""
        assert self.scales is not None
        chosen, pulls = along(chosen, self.centres), along(neighbours, self.centres) / self._variances()
        centres, top = (self.centres * chosen).sum(1), (self._modes() * pulls).sum(1) / pulls.sum(1)
        centres = top + (centres - top) * along(temperature[:, 0].clamp(max=1), top)
        return replace(self, centres=centres, scales=(self.scales * chosen).sum(1))

    def draw(self, noise: Tensor | None) -> Tensor:
        values = self.centres
        if self.scales is not None and noise is not None:
            first, second = split(noise, [noise.shape[1] // 2] * 2)  # Two Gumbel values differ by a logistic one.
            values = values + self.scales * (first - second).reshape(-1, *self.field.shape)
        return self._bounded(self.in_field_units(values))

    def _bounded(self, values: Tensor) -> Tensor:
        low, high = (None if bound is None else float(bound) for bound in (self.field.min, self.field.max))
        return values if low is high is None else values.clamp(low, high)

    def _modes(self) -> Tensor:
        if self.field.min is self.field.max is None:
            return self.centres
        shape = self.field.shape
        bounded = self._bounded(self.in_field_units(self.centres))
        return (bounded - self.units.mean.reshape(shape)) / self.units.spread.reshape(shape)

    def _variances(self) -> Tensor:
        assert self.scales is not None
        return self.scales.square() * LOGISTIC_VARIANCE + SMOOTHING**2
