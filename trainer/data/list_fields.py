"""A list as examples and graphs have it: two fields of fixed shape, its padded items and their count."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.fields import COUNT, COUNT_PREFIX, ITEMS


class _CountField(Field):
    def __post_init__(self) -> None:
        """Its name starts with "_", which no declared field's may."""


def padded_field(field: Field) -> Field:
    return replace(field.item, shape=field.padded_shape) if field.max_items else field


def count_fields(fields: Iterable[Field]) -> list[Field]:
    return [_CountField(COUNT_PREFIX + field.name, "int32") for field in fields if field.max_items]


def padded_columns(columns: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """A batch's columns, with those of both fields in place of each list's."""
    padded = dict(columns)
    for name, column in columns.items():
        if column.dtype.names:
            padded[name], padded[COUNT_PREFIX + name] = column[ITEMS], column[COUNT]
    return padded


def list_groups(fields: Sequence[Field]) -> dict[str, list[Field]]:
    """The lists among some padded fields and counts, grouped under the name of each group's first.

    Lists are columns of one table if their `max_items` and their names' first words agree: `unit.hp` and `unit_kind`.
    """
    names, groups = {field.name for field in fields}, dict[tuple[str, int], list[Field]]()
    for field in fields:
        if COUNT_PREFIX + field.name in names:
            word = re.split(r"[._]", field.name.removeprefix("observation."))[0]
            groups.setdefault((word, field.shape[0]), []).append(field)
    return {group[0].name: group for group in groups.values()}
