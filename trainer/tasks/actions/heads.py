"""The module that reads a network's outputs as a distribution over the targets.

The outputs are each target's logits or standardized values, in order. Then come the log-scales of the numbers and, for
a mixture, its components' weights and `CONTEXT` values from which each component's departure from the rest is made.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.node.releases.model_fields import class_count
from peerloom.trainer.tasks.actions.mixture import Actions
from peerloom.trainer.tasks.actions.noise import GumbelNoise
from peerloom.trainer.tasks.actions.parts import ILLEGAL, Classes, Numbers, split
from peerloom.trainer.tasks.encodings import Normalizer

Tensors = Mapping[str, Tensor]

CONTEXT = 64
NUMBER_MODES = 8  # For each number. A guess at what a stick or a trigger needs.
COMPONENTS_MAX = 32  # More only where two targets each have more classes than this.
MIXTURE_VALUES_MAX = 2**14  # Components times the outputs of one. It bounds the time of a call.
SCALE_MIN, SCALE_FIRST = 0.002, 0.7  # In standard deviations of the target.
LOG_SHARE_MIN = -100.0  # Of a component that a mask leaves, which is none at all where nothing is legal.
PREFERENCE = 3.0  # What a new component adds to the logits of its own classes.


def component_count(targets: Sequence[Field]) -> int:
    """Enough for each combination of the elements' values, leaving out the element with the most classes."""
    choices = [(class_count(field) or 0, math.prod(field.shape)) for field in targets]
    classes = sorted(count for count, elements in choices if count for _ in range(min(elements, 8)))[:-1]
    numbers = min(sum(elements for count, elements in choices if not count), 2)
    wanted = min(math.prod(classes) * NUMBER_MODES**numbers, max([COMPONENTS_MAX, *classes]))
    size = sum((count or 2) * elements for count, elements in choices)
    return max(1, min(wanted, MIXTURE_VALUES_MAX // size))


class Heads(nn.Module):
    """The network must give `width` outputs. When they are all 0, the classes of a single component are equally likely.

    `components` is 1 for targets that are independent and have one mode. Without `spread`, a number is a point.
    A target in `pointers` chooses among a list's items: its outputs are a query of the given length, not logits.
    """

    def __init__(
        self,
        targets: Sequence[Field],
        components: int | None = None,
        *,
        spread: bool = True,
        pointers: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.targets, self._pointers = list(targets), dict(pointers or {})
        self.components = components or component_count(targets)
        self.scales = nn.ModuleList(_first_units(field) for field in targets)
        elements = [math.prod(field.shape) for field in targets]
        self._spread = [field.name for field in targets if spread and not class_count(field)]
        self._sizes = [
            count * self._pointers.get(field.name, class_count(field) or 1)
            for field, count in zip(targets, elements, strict=True)
        ]
        self._sizes += [count for field, count in zip(targets, elements, strict=True) if field.name in self._spread]
        self._noise_sizes = [n * (class_count(field) or 2) for field, n in zip(targets, elements, strict=True)]
        self.width, self.has_spread = sum(self._sizes), bool(self._spread)
        if self.components > 1:
            self.codes = nn.Parameter(torch.randn(self.components, CONTEXT) / 2)
            self.departures = nn.Linear(CONTEXT, self.width, bias=False)
            self.preferences = nn.Parameter(self._first_preferences())
            self.width += self.components + CONTEXT
            self._noise_sizes.append(self.components)
        self.noise = GumbelNoise(sum(self._noise_sizes))

    def forward(self, outputs: Tensor, masks: Tensors | None = None, keys: Tensors | None = None) -> Actions:
        """`masks` has the legal classes by target. `keys` has each pointer's items, as (rows, items, query length)."""
        weights = None
        if self.components > 1:
            shared, weights, context = split(outputs, [sum(self._sizes), self.components, CONTEXT])
            outputs = shared[:, None] + self.preferences + self.departures((context[:, None] + self.codes).relu())
        pieces = split(outputs, self._sizes)
        raw_scales = dict(zip(self._spread, pieces[len(self.targets) :], strict=True))
        parts: dict[str, Classes | Numbers] = {}
        legal = {}
        for field, units, piece in zip(self.targets, self.scales, pieces, strict=False):
            name, shape = field.name, (-1, *outputs.shape[1:-1], *field.shape)
            if not (classes := class_count(field)):
                assert isinstance(units, Normalizer)
                scales = raw_scales.get(name)
                if scales is not None:
                    scales = SCALE_MIN + SCALE_FIRST * nn.functional.softplus(scales.reshape(shape))
                parts[name] = Numbers(field, units, piece.reshape(shape), scales)
                continue
            if length := self._pointers.get(name):
                queries = piece.reshape(piece.shape[0], -1, length)
                piece = queries @ (keys or {})[name].transpose(1, 2) / math.sqrt(length)
            logits = piece.reshape(*shape, classes) if field.shape or length else piece
            if masks and name in masks:
                legal[name] = _legal(field, masks[name])
                masked = torch.where(legal[name] if weights is None else legal[name][:, None], logits, ILLEGAL)
                if weights is not None and not length:  # A component whose choice is illegal gives way to the others.
                    kept = (masked.logsumexp(-1) - logits.logsumexp(-1)).clamp(min=LOG_SHARE_MIN)
                    weights = weights + (kept.flatten(2).sum(2) if field.shape else kept)
                logits = masked
            parts[name] = Classes(field, logits if weights is None else logits.log_softmax(-1))
        return Actions(parts, None if weights is None else weights.log_softmax(1), legal, self._noise_sizes)

    def observe(self, actions: Tensors) -> None:
        """Update the means and standard deviations in which numbers are measured."""
        for field, units in zip(self.targets, self.scales, strict=True):
            assert isinstance(units, Normalizer)
            if not class_count(field):
                units.observe(actions[field.name].float().reshape(len(actions[field.name]), -1))

    def _first_preferences(self) -> Tensor:
        """The components begin at different combinations of values. If they were alike, they would part only slowly."""
        pieces, rest = {}, torch.arange(self.components)[:, None]
        elements = [(field, place) for field in self.targets for place in range(math.prod(field.shape))]
        for field, place in sorted(elements, key=lambda each: class_count(each[0]) or NUMBER_MODES):
            count = class_count(field) or NUMBER_MODES
            if field.name in self._pointers:  # An item's place in its list means nothing.
                piece = torch.zeros(self.components, self._pointers[field.name])
            elif class_count(field):
                piece = PREFERENCE * (rest % count == torch.arange(count)) * rest.any()
            else:
                piece = 3.0 * (
                    (rest * 3 % count if rest.any() else torch.randint_like(rest, count)) / (count - 1) - 0.5
                )
            pieces[field.name, place], rest = piece, rest if field.name in self._pointers else rest // count
        values = torch.cat([pieces[field.name, place] for field, place in elements], 1)
        return nn.functional.pad(values, (0, sum(self._sizes) - values.shape[1]), value=-1.0)


def _first_units(field: Field) -> Normalizer:
    """Until samples have been observed, a number's bounds are two standard deviations from its mean."""
    units = Normalizer(math.prod(field.shape))
    if field.min is not None and field.max is not None and 0 < field.max - field.min < 1e30:
        units.mean.fill_((field.min + field.max) / 2)
        units.spread.fill_((field.max - field.min) / 4)
    return units


def _legal(field: Field, mask: Tensor) -> Tensor:
    """A mask with a last axis of classes, and an axis for each of the target's. See `model_spec.mask_fields`."""
    mask = mask.bool()
    if field.dtype == "bool" and mask.shape[1:] == field.shape:
        return torch.stack([torch.ones_like(mask), mask], -1)
    return mask if mask.dim() == len(field.shape) + 2 else mask.reshape(-1, *[1] * len(field.shape), mask.shape[-1])
