"""Preprocesses lists. Each comes as two fields: its padded items, and their count."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.fields import COUNT_PREFIX
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.tasks.encodings import Encoding, Normalizer, soften

Tensors = Mapping[str, Tensor]

COMPARISONS_MAX = 128  # For each item.
UNALIGNED_SHARE_MIN = 0.2  # Of a batch. A few false samples must not part two lists.


class _Table(nn.Module):
    """Lists that are columns of one table, as (batch, steps, places, features). The first says if a place is used.

    The last say whether each of an item's values is below, at or above each value of the smallest `others`. Rules often
    turn on such a comparison, like a price with the player's gold, and a network needs much data to find its edge.
    """

    def __init__(self, fields: Sequence[Field], others: Sequence[Field], spec: ModelSpec, blank: Tensors) -> None:
        super().__init__()
        self.places, self._fields, self._spec = fields[0].shape[0], fields, spec
        self.encodings = nn.ModuleList(Encoding(field, spec, is_list=True) for field in fields)
        room = COMPARISONS_MAX // sum(math.prod(field.shape[1:]) for field in fields)
        others = sorted(others, key=lambda field: math.prod(field.shape))
        totals = itertools.accumulate(math.prod(field.shape) for field in others)
        self._compared = [field for field, total in zip(others, totals, strict=True) if total <= room]
        numbers, _ = self._encode(blank)
        self.normalizer = Normalizer(sum(each.shape[3] for each in numbers)) if numbers else None

    def counts(self, inputs: Tensors) -> Tensor:
        """(batch, steps)"""
        counts = [inputs[COUNT_PREFIX + field.name] for field in self._fields]
        return self._steps(functools.reduce(torch.maximum, counts))

    def observe(self, inputs: Tensors) -> None:
        if self.normalizer is not None and (present := self._present(inputs)).any():
            self.normalizer.observe(torch.cat(self._encode(inputs)[0], 3)[present])

    def forward(self, inputs: Tensors) -> Tensor:
        numbers, parts = self._encode(inputs)
        if self.normalizer is not None:
            parts = [soften(self.normalizer(torch.cat(numbers, 3))), *parts]
        if self._compared:
            own, others = self._values(inputs, self._fields, 3), self._values(inputs, self._compared, 2)
            parts.append((own.unsqueeze(4) - others[:, :, None, None]).sign().flatten(3))
        present = self._present(inputs).unsqueeze(3)
        return torch.cat([present.float(), torch.where(present, torch.cat(parts, 3), 0.0)], 3)

    def _steps(self, values: Tensor) -> Tensor:
        return values[:, -self._spec.history :] if self._spec.window > 1 else values.unsqueeze(1)

    def _values(self, inputs: Tensors, fields: Sequence[Field], axis: int) -> Tensor:
        """Some fields as they were recorded, side by side along a last axis."""
        return torch.cat([self._steps(inputs[each.name]).float().unsqueeze(-1).flatten(axis) for each in fields], axis)

    def _present(self, inputs: Tensors) -> Tensor:
        counts = self.counts(inputs)
        return torch.arange(self.places, device=counts.device).int() < counts.unsqueeze(2)

    def _encode(self, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """The numbers, and the encoded classes."""
        parts = [
            (field, encode(inputs[field.name])) for field, encode in zip(self._fields, self.encodings, strict=True)
        ]
        return [each for field, each in parts if not field.classes], [each for field, each in parts if field.classes]


class ListInputs(nn.Module):
    """Each table as (batch, places, features). The items of earlier steps follow the newest, marked with their age.

    Two tables that have always had equal counts may describe the same things under different names. Each then also
    gets the other's features at the same place.
    """

    aligned: Tensor

    def __init__(
        self, groups: Mapping[str, Sequence[Field]], others: Sequence[Field], spec: ModelSpec, blank: Tensors
    ) -> None:
        """`others` are the inputs that are no lists."""
        super().__init__()
        others = [field for field in others if not field.name.startswith(COUNT_PREFIX)]
        self._names, self._steps = list(groups), spec.history
        self._tables = [_Table(fields, others, spec, blank) for fields in groups.values()]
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
