"""Samples as rows of bytes: each field's value in the order declared, with no gaps.

`pack` runs in the game's frame. Each field gets a packer that handles the usual types in one or two calls, and
leaves every other value, and every error message, to `as_value`.
"""

import datetime
import difflib
import functools
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from peerloom.datavault.schema.fields import Field, FieldError
from peerloom.datavault.schema.lists import list_value, pack_items, trimmed, unpack_items
from peerloom.datavault.schema.times import seconds_of
from peerloom.datavault.schema.values import (
    TIMESTAMP_MAX_S,
    Array,
    as_column,
    as_items,
    as_value,
    default_of,
    integer_range,
    text_converter,
)
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import MalformedError

Packer = Callable[[Any], Any]  # Returns something with the buffer protocol.

_STRUCT_CODES = {
    "bool": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint8": "B", "uint16": "H", "uint32": "I",
    "uint64": "Q", "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip
_INTEGER_TYPES = frozenset({int, bool, *(np.dtype(code).type for code in "bhilqBHILQ")})
_FLOAT_TYPES = _INTEGER_TYPES | {float, np.float16, np.float32, np.float64}
_TIME_TYPES = frozenset({int, float, str, datetime.datetime})
_STRUCT_LENGTH_MAX = 128  # Past this many values, NumPy converts faster than struct.
_COPY_BYTES_MAX = 4096  # Past this size, using an array's buffer is faster than copying it once more.
_SIMILARITY_MIN = 0.75  # One wrong letter in four.
_NAME_LENGTH_MAX = 200


def _general_packer(field: Field) -> Packer:
    return lambda value: as_value(field, value).tobytes()


def _integer_packer(field: Field) -> Packer:
    general, pack = _general_packer(field), struct.Struct("<" + _STRUCT_CODES[field.dtype]).pack
    low, high = integer_range(field)
    types = _INTEGER_TYPES | {np.bool_} if field.dtype == "bool" else _INTEGER_TYPES

    def pack_integer(value: Any) -> Any:
        return pack(value) if type(value) in types and low <= int(value) <= high else general(value)

    return pack_integer


def _float_packer(field: Field) -> Packer:
    general, pack = _general_packer(field), struct.Struct("<" + _STRUCT_CODES[field.dtype]).pack

    def pack_float(value: Any) -> Any:
        try:
            return pack(value) if type(value) in _FLOAT_TYPES else general(value)
        except (OverflowError, struct.error):
            return general(value)

    return pack_float


def _array_packer(field: Field) -> Packer:
    general, dtype, shape = _general_packer(field), field.storage, field.shape
    limited = field.classes is not None or field.dtype == "bool"
    lend = field.size > _COPY_BYTES_MAX
    short = len(shape) == 1 and shape[0] <= _STRUCT_LENGTH_MAX and (not limited or dtype.itemsize == 1)
    pack = struct.Struct(f"<{shape[0]}{_STRUCT_CODES[field.dtype].replace('?', 'B')}").pack
    allowed = bytes(range(field.classes or 2)) if limited and dtype.itemsize == 1 else b""

    def pack_array(value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.dtype == dtype and value.shape == shape:
            if not limited:
                return value if lend and value.flags.c_contiguous else value.tobytes()
            data = value.tobytes() if allowed else b"?"
        elif short and (kind is list or kind is tuple or (kind is np.ndarray and value.shape == shape)):
            try:
                data = pack(*(value.tolist() if kind is np.ndarray else value))
            except (struct.error, OverflowError, TypeError):
                return general(value)
        else:
            return general(value)
        return general(value) if limited and data.translate(None, allowed) else data

    return pack_array


def _text_packer(field: Field) -> Packer:
    general, size, convert = _general_packer(field), field.size, text_converter(field)
    return lambda value: convert(field, value).ljust(size, b"\0") if type(value) in (str, int) else general(value)


def _timestamp_packer(field: Field) -> Packer:
    general, pack = _general_packer(field), struct.Struct("<q").pack

    def pack_timestamp(value: Any) -> Any:
        try:
            if type(value) in _TIME_TYPES and 0 <= (seconds := seconds_of(value)) <= TIMESTAMP_MAX_S:
                return pack(int(seconds))
        except (ValueError, OverflowError):
            pass
        return general(value)

    return pack_timestamp


def _list_packer(field: Field) -> Packer:
    dtype, shape, size, most = field.storage, field.shape, field.size, field.max_items or 0
    is_plain = dtype.kind in "iuf" and field.dtype != "timestamp" and field.classes is None
    axes = len(shape) + 1

    def pack_list(value: Any) -> Any:
        is_ready = is_plain and type(value) is np.ndarray and value.dtype == dtype and value.ndim == axes
        items = value if is_ready and value.shape[1:] == shape and len(value) <= most else as_items(field, value)
        return pack_items(items).ljust(size, b"\0")

    return pack_list


def _packer(field: Field) -> Packer:
    if field.max_items:
        return _list_packer(field)
    if field.dtype not in _STRUCT_CODES:
        single = _text_packer if field.is_text else _timestamp_packer
        return _general_packer(field) if field.shape else single(field)
    if field.shape:
        return _array_packer(field)
    return _float_packer(field) if field.storage.kind == "f" else _integer_packer(field)


@functools.lru_cache(maxsize=4096)
def _is_misspelling(typed: str, name: str) -> bool:
    """Whether two names differ by only a typo. `pos_z` is no misspelling of `pos_x`, nor `slot2` of `slot1`."""
    stems = [re.sub(r"(\d+|(?<=[_.])[a-z]|(?<=[a-z])[A-Z])$", "#", word) for word in (typed, name)]
    typed, name = (re.sub(r"[\W_]", "", word).casefold() for word in (typed, name))
    if typed == name:
        return True
    if stems[0] == stems[1] or abs(len(typed) - len(name)) > 2 or len(name) < 3:
        return False
    return sorted(typed) == sorted(name) or difflib.SequenceMatcher(None, typed, name).ratio() >= _SIMILARITY_MIN


class RowCodec:
    """Packs and unpacks the values of some fields. Whatever does not fit raises a FieldError."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = {field.name: field for field in fields}
        self.dtype = np.dtype([(field.name, field.value_dtype) for field in fields])
        self.size = self.dtype.itemsize
        self.packers = [(field.name, _packer(field)) for field in fields]

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """One row. A field with a default may be left out. Undeclared keys are ignored, unless one misspells it."""
        parts = []
        for name, pack in self.packers:
            parts.append(pack(values[name]) if name in values else self._default(name, values).tobytes())
        return b"".join(parts)

    def pack_many(self, columns: Mapping[str, Any]) -> bytes:
        """Several rows, from values that have a batch axis in front."""
        cast = {name: as_column(field, columns[name]) for name, field in self.fields.items() if name in columns}
        return self.join({**columns, **cast})

    def join(self, columns: Mapping[str, Array]) -> bytes:
        """Several rows, from columns that are already in their fields' storage dtypes."""
        given = {name: columns[name] for name in self.fields if name in columns}
        defaults = {name: self._default(name, columns) for name in self.fields if name not in given}
        first = next(iter(given), "")
        rows = np.empty(len(given[first]) if given else 0, self.dtype)
        for name, column in given.items():
            if len(column) != len(rows):
                raise FieldError(name, f"has {len(column)} rows, and field {first!r} has {len(rows)}")
        for name, column in (given | defaults).items():
            rows[name] = column
        return rows.tobytes()

    def unpack(self, buffer: bytes | bytearray | memoryview) -> dict[str, Array]:
        """The columns of some rows. They do not share memory with `buffer`."""
        if len(buffer) % self.size:
            raise MalformedError(f"{len(buffer)} bytes are not whole rows of {self.size}")
        rows = np.frombuffer(buffer, self.dtype)
        return {name: rows[name].copy() for name in self.fields}

    def pack_some(self, values: Mapping[str, Any]) -> dict[str, bytes]:
        """Whichever declared fields are given, each by itself: the form of a segment's `final` and `outcome`."""
        if not values.keys() <= self.fields.keys():
            for name in self.fields:
                if name not in values:
                    self._refuse_misspelling(name, values)
        packed = {name: b"".join([pack(values[name])]) for name, pack in self.packers if name in values}
        return {name: trimmed(self.fields[name], data) for name, data in packed.items()}

    def unpack_some(self, packed: Mapping[str, bytes]) -> dict[str, Array]:
        """The reverse of `pack_some`. A field with no shape gives an array with no dimensions."""
        values = {}
        for name, data in packed.items():
            field = self.fields.get(name)
            if field is not None and field.max_items:
                values[name] = list_value(field, unpack_items(field, data))
            elif field is not None and len(data) == field.size:
                values[name] = np.frombuffer(data, field.storage).reshape(field.shape)
            else:
                raise MalformedError(f"the value of {name[:80]!r} does not fit a declared field")
        return values

    def _default(self, name: str, given: Mapping[str, Any]) -> Array:
        if self.fields[name].default is None:
            undeclared = [str(key) for key in given if key not in self.fields]
            if (hint := suggest(name, undeclared)).startswith("did you mean"):
                raise FieldError(name, f"is missing (is {hint.removeprefix('did you mean ')[:-1]} a misspelling?)")
        else:
            self._refuse_misspelling(name, given)
        return default_of(self.fields[name])

    def _refuse_misspelling(self, name: str, given: Mapping[str, Any]) -> None:
        """Raise if a key looks like a misspelling of `name`, an optional field that was not given."""
        for key in given:
            if key not in self.fields and _is_misspelling(str(key)[:_NAME_LENGTH_MAX], name):
                raise FieldError(name, f"is missing (is {key!r:.80} a misspelling?)")
