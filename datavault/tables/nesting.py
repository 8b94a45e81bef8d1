"""Nested values as dotted columns: `{"observation": {"hp": 7}}` is the column `observation.hp`.

An object is always taken apart. A list, or text that holds JSON, is taken apart only where the stream declares a
field inside it, such as `action.0`. The keys of an export, which start with "_", stay whole.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from peerloom.datavault.schema import FieldError, Stream
from peerloom.datavault.tables.jsonl import parse_json
from peerloom.datavault.tables.rows import Row, RowBlock, RowError, standard_name

_NAME_LENGTH_MAX = 64  # No field has a longer name, so nothing deeper is taken apart.


def stems_of(stream: Stream | None) -> set[str]:
    """The names that have declared fields inside them, and are no field themselves."""
    names = [field.name for field in (*stream.fields, *stream.outcome)] if stream else []
    stems = {name[:place] for name in names for place, letter in enumerate(name) if letter == "."}
    return set(map(standard_name, stems)) - set(map(standard_name, names))


def flattened(parts: Iterable[Row | RowBlock], stream: Stream | None) -> Iterator[Row | RowBlock]:
    stems = stems_of(stream)
    for part in parts:
        if not isinstance(part, RowBlock):
            yield _flat_row(*part, stems) if stems or dict in map(type, part[1].values()) else part
        elif any(_nests(key, column, stems) for key, column in part.columns.items()):
            yield from (_flat_row(*row, stems) for row in part.rows())
        else:
            yield part


def _nests(key: str, column: Any, stems: set[str]) -> bool:
    if key.startswith("_"):
        return False
    return standard_name(key) in stems or (isinstance(column, list) and dict in map(type, column))


def _flat_row(number: int, row: dict[str, Any], stems: set[str]) -> Row:
    flat: dict[str, Any] = {}

    def put(key: str, value: Any) -> None:
        if (inner := _inside(key, value, stems)) is not None:
            for name, each in inner:
                put(f"{key}.{name}", each)
        elif key in flat:
            raise FieldError(key, "is given twice, under that name and nested")
        else:
            flat[key] = value

    try:
        for item in row.items():
            put(*item)
    except FieldError as error:
        raise RowError(number, str(error)) from None
    return number, flat


def _inside(key: str, value: Any, stems: set[str]) -> Iterable[tuple[object, Any]] | None:
    if key.startswith("_") or len(key) > _NAME_LENGTH_MAX:
        return None
    if isinstance(value, dict):
        return value.items()
    if not isinstance(value, str | list | np.ndarray) or standard_name(key) not in stems:
        return None
    if not isinstance(value, str):
        return enumerate(value)
    try:
        return _inside(key, parse_json(value), stems) if value.lstrip().startswith(("{", "[", "(")) else None
    except ValueError:
        raise FieldError(key, f"has fields inside it, so it must be JSON, and not {value!r:.60}") from None
