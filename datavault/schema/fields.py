"""Fields, streams and schemas. Each is checked when it is made, whether from a project file or a peer's bytes.

Every field has a fixed size. Numbers are little-endian. Text is UTF-8, padded with zero bytes. An identifier is
16 hexadecimal digits of a hash. A timestamp is whole seconds since 1970. For lists, see `lists.py`.
"""

import functools
import math
import re
import typing
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import force_setattr, replace

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Message

SCHEMA_FORMAT = 1
ROW_BYTES_MAX = 7 * 2**19  # A row that does not compress must still fit one shard.
FIELDS_MAX = 1024
STREAMS_MAX = 256
DIMENSIONS_MAX = 8
TEXT_BYTES_DEFAULT = 256
TEXT_BYTES_MAX = 2**16
IDENTIFIER_DIGITS = 16
RESOLUTION_DEFAULT_S = 3600
COUNT, ITEMS = "count", "items"  # The two parts of a list.
COUNT_BYTES = 4
COUNT_PREFIX = "_count_"  # Before a list's name, it names the count where items come padded: in C, and in a graph.

Dtype = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "text", "identifier", "timestamp",
]  # fmt: skip
DTYPES: tuple[str, ...] = typing.get_args(Dtype)

# A name never starts with "_", which leaves that prefix to the metadata of an export.
_NAME = re.compile(r"[^\W\d_][\w.-]{0,63}")


class SchemaError(UsageError, ValueError):
    """A declaration is impossible. As a ValueError, msgspec reports it like any other invalid message."""


class FieldError(UsageError, ValueError):
    """A value does not fit its field. `row` is its place among several, where that is known."""

    def __init__(self, field: str, problem: str, row: int | None = None) -> None:
        super().__init__(f"field {field!r}{'' if row is None else f' of row {row}'} {problem}")
        self.field = field
        self.problem = problem
        self.row = row


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SchemaError(
            f"{name[:80]!r} is not a valid name: use a letter, then up to 63 letters, digits, '_', '-' or '.'"
        )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


class Field(Message, omit_defaults=True, dict=True):
    name: str
    dtype: Dtype
    shape: tuple[int, ...] = ()
    classes: int | None = None  # Values are 0 to classes - 1.
    min: int | float | None = None  # The studio quarantines samples outside the range.
    max: int | float | None = None
    default: Any = None  # One value or the whole shape. It stands in where a sample lacks the field.
    max_bytes: int | None = None  # Text only.
    resolution_s: int | None = None  # Timestamps only: they are rounded down to a multiple of this.
    max_items: int | None = None  # It makes the field a list. The keys above then describe an item, but for `default`.

    def __post_init__(self) -> None:
        _check_name(self.name)
        force_setattr(self, "default", _frozen(self.default))
        if self.dtype not in DTYPES:
            raise SchemaError(f"the dtype {self.dtype!r} is not known; {suggest(self.dtype, DTYPES)}")
        if len(self.shape) > DIMENSIONS_MAX or any(length < 1 for length in self.shape):
            raise SchemaError(f"a shape has up to {DIMENSIONS_MAX} lengths, each 1 or more")
        if self.max_bytes is not None and (self.dtype != "text" or not 1 <= self.max_bytes <= TEXT_BYTES_MAX):
            raise SchemaError(f"max_bytes is for text, and is from 1 to {TEXT_BYTES_MAX}")
        if self.resolution_s is not None and (self.dtype != "timestamp" or not 1 <= self.resolution_s < 2**31):
            raise SchemaError("resolution_s is for timestamps, and is a whole number of seconds from 1 up")
        if self.max_items is not None and self.max_items < 1:
            raise SchemaError("max_items is the length of the longest list, 1 or more")
        if self.max_items and not isinstance(self.default, tuple | None):
            raise SchemaError("the default of a list is a list, such as []")
        if self.size > ROW_BYTES_MAX:
            raise SchemaError(f"it takes {self.size:,} bytes, and a sample may take {ROW_BYTES_MAX:,}")
        if self.classes is not None:
            if "int" not in self.dtype:
                raise SchemaError(f"classes need an integer dtype, not {self.dtype}")
            if not 1 <= self.classes <= np.iinfo(self.storage).max + 1:
                raise SchemaError(f"{self.dtype} holds from 1 to {np.iinfo(self.storage).max + 1} classes")
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        if bounds and self.storage.kind not in "iuf":
            raise SchemaError(f"min and max are for numbers, not {self.dtype}" + "; text has max_bytes" * self.is_text)
        if any(bound != bound for bound in bounds) or bounds != sorted(bounds):
            raise SchemaError(f"no value is between min {self.min} and max {self.max}")

    @property
    def is_text(self) -> bool:
        """Whether the column holds byte strings: text or identifiers."""
        return self.dtype in ("text", "identifier")

    @functools.cached_property
    def storage(self) -> np.dtype[Any]:
        """The dtype of one element."""
        if self.dtype == "text":
            return np.dtype(f"S{self.max_bytes or TEXT_BYTES_DEFAULT}")
        if self.dtype == "identifier":
            return np.dtype(f"S{IDENTIFIER_DIGITS}")
        return np.dtype("int64" if self.dtype == "timestamp" else self.dtype)

    @functools.cached_property
    def size(self) -> int:
        """Bytes in one sample."""
        size = self.storage.itemsize * math.prod(self.shape)
        return COUNT_BYTES + self.max_items * size if self.max_items else size

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape of the elements, with room for all of a list's items."""
        return (self.max_items, *self.shape) if self.max_items else self.shape

    @functools.cached_property
    def value_dtype(self) -> np.dtype[Any]:
        """The dtype of one sample's whole value, so that `np.empty(rows, value_dtype)` is a column."""
        if self.max_items:
            return np.dtype([(COUNT, "<u4"), (ITEMS, self.storage, self.padded_shape)])
        return np.dtype((self.storage, self.shape))

    @functools.cached_property
    def item(self) -> "Field":
        """One item of a list, as a field of its own. For any other field, its whole value."""
        return replace(self, max_items=None, default=None)

    def describe(self) -> str:
        kind = self.dtype + (str(list(self.shape)) if self.shape else "")
        return f"list of up to {self.max_items} {kind}" if self.max_items else kind


Fields = Annotated[tuple[Field, ...], Meta(max_length=FIELDS_MAX)]


class Stream(Message, omit_defaults=True, dict=True):
    name: str
    fields: Fields
    outcome: Fields = ()  # Set once for an episode. Each may be left unset.
    drop_repeats: bool | tuple[str, ...] = False  # True compares all fields but timestamps; a list, only those named.
    drop_replays: int | None = None  # An episode of at least this many samples is dropped if it equals an earlier one.

    def __post_init__(self) -> None:
        _check_name(self.name)
        if not 1 <= len(self.fields) <= FIELDS_MAX or len(self.outcome) > FIELDS_MAX:
            raise SchemaError(f"a stream has from 1 to {FIELDS_MAX} fields")
        for group in (self.fields, self.outcome):
            if len({field.name for field in group}) != len(group):
                raise SchemaError("two fields have one name")
        size = self.row_bytes + sum(field.size for field in self.outcome)
        if size > ROW_BYTES_MAX:
            raise SchemaError(f"a sample and its outcome take {size:,} bytes, and may take {ROW_BYTES_MAX:,}")
        for name in self.drop_repeats if isinstance(self.drop_repeats, tuple) else ():
            self.field(name)
        if self.drop_replays is not None and self.drop_replays < 1:
            raise SchemaError("drop_replays is a number of samples, 1 or more")

    @functools.cached_property
    def row_bytes(self) -> int:
        return sum(field.size for field in self.fields)

    def field(self, name: str) -> Field:
        for field in self.fields:
            if field.name == name:
                return field
        hint = suggest(name, (field.name for field in self.fields))
        raise SchemaError(f"stream {self.name!r} has no field {name[:80]!r}; {hint}")


class Schema(Message):
    version: Count  # From 1. It grows with each change.
    streams: Annotated[dict[str, Stream], Meta(max_length=STREAMS_MAX)]
    format: int = SCHEMA_FORMAT

    def stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise UsageError(f"there is no stream {name!r}; {suggest(name, self.streams)}")
        return self.streams[name]
