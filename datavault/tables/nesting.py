"""Nested values as dotted columns: `{"observation": {"hp": 7}}` is the column `observation.hp`.

An object is always taken apart. A list, or text that holds JSON, is taken apart only where the stream declares a
field inside it, such as `action.0`. The keys of an export, which start with "_", stay whole.

A list of objects is a list for each of their keys: `{"units": [{"hp": 7}, {"hp": 2}]}` gives `units.hp` as `[7, 2]`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from peerloom.datavault.schema import FieldError, Stream
from peerloom.datavault.tables.jsonl import parse_json
from peerloom.datavault.tables.rows import Row, RowBlock, RowError, standard_name

_NAME_LENGTH_MAX = 64  # No field has a longer name, so nothing deeper is taken apart.


class Items(list[Any]):
    """One key's values in a list of objects."""


def stems_of(stream: Stream | None) -> set[str]:
    """The names that have declared fields inside them, and are no field themselves."""
    names = [field.name for field in (*stream.fields, *stream.outcome)] if stream else []
    stems = {name[:place] for name in names for place, letter in enumerate(name) if letter == "."}
    return set(map(standard_name, stems)) - set(map(standard_name, names))


def _item_keys(stream: Stream | None) -> dict[str, set[str]]:
    """For each name that has declared lists inside it, the keys that lead to them."""
    keys: dict[str, set[str]] = defaultdict(set)
    for field in (*stream.fields, *stream.outcome) if stream else ():
        words = field.name.split(".")
        for depth in range(1, len(words)) if field.max_items else ():
            keys[standard_name(".".join(words[:depth]))].add(words[depth])
    return dict(keys)


class _Declared(NamedTuple):
    stems: set[str]
    item_keys: dict[str, set[str]]
    is_draft: bool  # There is no stream yet, so any list of objects is taken apart.


def flattened(parts: Iterable[Row | RowBlock], stream: Stream | None) -> Iterator[Row | RowBlock]:
    stems = stems_of(stream)
    declared = _Declared(stems, _item_keys(stream), stream is None)
    for part in parts:
        if not isinstance(part, RowBlock):
            nests = stems or declared.is_draft or dict in map(type, part[1].values())
            yield _flat_row(*part, declared) if nests else part
        elif declared.is_draft or any(_nests(key, column, stems) for key, column in part.columns.items()):
            yield from (_flat_row(*row, declared) for row in part.rows())
        else:
            yield part


def _nests(key: str, column: Any, stems: set[str]) -> bool:
    if key.startswith("_"):
        return False
    return standard_name(key) in stems or (isinstance(column, list) and dict in map(type, column))


def _flat_row(number: int, row: dict[str, Any], declared: _Declared) -> Row:
    flat: dict[str, Any] = {}

    def put(key: str, value: Any) -> None:
        if (inner := _inside(key, value, declared)) is not None:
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


def _inside(key: str, value: Any, declared: _Declared) -> Iterable[tuple[object, Any]] | None:
    if key.startswith("_") or len(key) > _NAME_LENGTH_MAX:
        return None
    if isinstance(value, dict):
        return value.items()
    if declared.is_draft and isinstance(value, list) and set(map(type, value)) == {dict}:
        return _by_key(value, ())
    if not isinstance(value, str | list | np.ndarray) or standard_name(key) not in declared.stems:
        return None
    wanted = declared.item_keys.get(standard_name(key))
    if wanted and not isinstance(value, str) and set(map(type, value)) <= {dict}:
        return _by_key(value, wanted)
    if not isinstance(value, str):
        return enumerate(value)
    try:
        return _inside(key, parse_json(value), declared) if value.lstrip().startswith(("{", "[", "(")) else None
    except ValueError:
        raise FieldError(key, f"has fields inside it, so it must be JSON, and not {value!r:.60}") from None


def _by_key(objects: Any, wanted: Iterable[str]) -> Iterator[tuple[str, Items]]:
    """An empty list has no keys of its own, and gives an empty list for each that is wanted."""
    for key in dict.fromkeys(key for each in objects for key in each) or sorted(wanted):
        yield key, Items(each.get(key) for each in objects)
