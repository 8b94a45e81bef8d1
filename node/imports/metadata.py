"""Reads the columns that are not fields: labels, and the keys that an export writes about each episode."""

import math
import operator
from typing import Any

import msgspec
import numpy as np

from peerloom.datavault.batch import Context
from peerloom.datavault.schema import FieldError, RowCodec, readable, unfit_rows
from peerloom.datavault.tables.cells import TRUTHS
from peerloom.datavault.tables.jsonl import parse_json
from peerloom.datavault.tables.rows import CONTEXT_KEYS, JSON_KEYS

_CONTEXT_KEYS = [key for key in CONTEXT_KEYS if key != "_schema"]


def label_of(row: dict[str, Any], column: str | None) -> str | None:
    """An episode's or a player's name, as it would be typed."""
    value = row[column] if column else None
    if value is None or type(value) is str:
        return (value or "").strip() or None
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip() or None


def check_values(codec: RowCodec, packed: dict[str, bytes]) -> None:
    """Refuse a value that the studio would quarantine."""
    for name, value in codec.unpack_some(packed).items():
        field = codec.fields[name]
        for reason in unfit_rows(field, value[None]):
            bounds = [
                f"{word} {bound}" for word, bound in (("min", field.min), ("max", field.max)) if bound is not None
            ]
            why = "is not finite" if reason == "non_finite" else f"is outside its range ({', '.join(bounds)})"
            shown = readable(field, value).tolist()
            raise FieldError(name, f"holds {shown!r:.80}, which {why}; --quarantine-unfit lets such rows pass")


def _structured(row: dict[str, Any], key: str) -> Any:
    value = row.get(key)
    try:
        return parse_json(value) if key in JSON_KEYS and isinstance(value, str) else value
    except ValueError:
        raise FieldError(key, "is not valid JSON") from None


def table_of(row: dict[str, Any], key: str) -> dict[str, Any]:
    """The values under `_outcome` or `_final`."""
    if (table := _structured(row, key)) is None:
        return {}
    if not isinstance(table, dict):
        raise FieldError(key, "must be an object with a key for each field")
    return {name: value for name, value in table.items() if value is not None}


def offset_of(row: dict[str, Any], expected: int) -> int:
    value = row.get("_offset")
    if value is None or (type(value) is int and value == expected):
        return expected
    text = label_of(row, "_offset") or ""
    if not text.isdecimal() or len(text) > 15 or int(text) < expected:
        raise FieldError("_offset", f"is {text!r:.40}, and must be {expected} or more: keep an episode's rows in order")
    return int(text)


def exported_episode(label: str | None) -> bytes:
    try:
        if len(id := bytes.fromhex(label or "")) == 16:
            return id
    except ValueError:
        pass
    raise FieldError("_episode", f"must be 32 hexadecimal digits, not {label!r:.40}")


class Contexts:
    """Remembers the last row's context, which the next one mostly shares."""

    def __init__(self) -> None:
        self._values: tuple[Any, ...] = (None,) * len(_CONTEXT_KEYS)
        self._spelled, self._context = repr(self._values), Context()

    def of(self, row: dict[str, Any]) -> Context:
        values = tuple(map(row.get, _CONTEXT_KEYS))
        is_same = all(map(operator.is_, values, self._values))  # A coded column's rows share their very objects.
        if not is_same and (spelled := repr(values)) != self._spelled:
            self._spelled, self._context = spelled, self._parse(row)
        self._values = values
        return self._context

    def _parse(self, row: dict[str, Any]) -> Context:
        context = Context()
        for key in _CONTEXT_KEYS:
            if (value := _structured(row, key)) is None:
                continue
            try:
                if key == "_units":
                    value = {model: bytes.fromhex(unit) for model, unit in value.items()}
                elif key == "_bot" and isinstance(value, str):
                    value = TRUTHS.get(value.strip().lower(), value)
                given = msgspec.convert({key[1:]: str(value) if key == "_build" else value}, Context, strict=False)
            except (ValueError, TypeError, AttributeError, msgspec.ValidationError):
                raise FieldError(key, f"cannot hold {value!r:.60}") from None
            context = msgspec.structs.replace(context, **{key[1:]: getattr(given, key[1:])})
        return context
