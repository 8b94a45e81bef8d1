"""A character as a grid of one row. Each cell is a slot, and holds the number of the slot's part or value."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Label, Message
from peerloom.node.models.generators.sampling import HIDDEN, Array

HOLE = "?"  # In `keep`, a cell or a slot for the generator to fill.
SLOTS_MAX = 32
VALUES_MAX = 256  # Of one slot.

Record = dict[str, Any]


class Slot(Message):
    """It holds one of `options`, where "" is no part. With no options, it holds a whole number."""

    name: Label
    options: Annotated[tuple[Label, ...], msgspec.Meta(max_length=VALUES_MAX)] = ()
    low: int = 0
    high: int = 0

    def __post_init__(self) -> None:
        if not (self.options or 0 < self.high - self.low < VALUES_MAX):
            raise ValueError(f"the slot {self.name!r} needs parts, or 2 to {VALUES_MAX} whole numbers")

    @property
    def values(self) -> tuple[Any, ...]:
        return self.options or tuple(range(self.low, self.high + 1))


def record_of(slots: Sequence[Slot], grid: Array) -> Record:
    return {slot.name: slot.values[cell] for slot, cell in zip(slots, grid.ravel().tolist(), strict=True)}


def grid_of_record(slots: Sequence[Slot], record: Mapping[str, Any]) -> Array:
    """A slot that is missing, or holds "?", is hidden."""
    names, cells = [slot.name for slot in slots], []
    if not isinstance(record, Mapping):
        raise UsageError(f"keep must be a character, or a record with any of: {', '.join(names)}")
    if unknown := [str(name) for name in record if name not in names]:
        raise UsageError(f"keep has no slot {unknown[0][:80]!r}; {suggest(unknown[0], names)}")
    for slot in slots:
        value, values = record.get(slot.name, HOLE), slot.values
        if not np.isscalar(value) or (value != HOLE and value not in values):
            advice = suggest(str(value), values) if slot.options else f"it is from {slot.low} to {slot.high}"
            raise UsageError(f"the slot {slot.name!r} cannot hold {value!r:.80}; {advice}")
        cells.append(HIDDEN if value == HOLE else values.index(value))
    return np.array([cells])


def possible_values(slots: Sequence[Slot], held: Mapping[str, frozenset[Any]] = {}) -> Array:
    """By slot and number, whether the slot has such a value, and `held` lets it take that one."""
    possible = np.zeros((len(slots), max(len(slot.values) for slot in slots)), bool)
    for row, slot in zip(possible, slots, strict=True):
        row[: len(slot.values)] = [slot.name not in held or value in held[slot.name] for value in slot.values]
    return possible
