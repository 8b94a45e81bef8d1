"""The schema in a charter, laid out so that a game that has shipped can read whatever a later studio declares.

A field is of an unknown kind when it has a dtype or a key that the reader does not know, since either may change its
bytes. The reader leaves such a field out if samples may lack it, and otherwise leaves out the field's stream.

Version 0.2.0 has no such rule, so the studio applies it on that version's behalf. The section `schema` holds what
0.2.0 can record, and `schema/full` holds everything, where that is more.
"""

import functools
import logging
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import msgspec

from peerloom.datavault.schema.fields import DTYPES, SCHEMA_FORMAT, Field, Schema
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Message, check_format, decode, encode

if TYPE_CHECKING:
    from peerloom.netflow.charter import Trust

log = logging.getLogger(__name__)

BASIC_SECTION, FULL_SECTION = "schema", "schema/full"

# What version 0.2.0 knows. Never add to these.
_BASIC_KEYS = ("name", "dtype", "shape", "classes", "min", "max", "default", "max_bytes", "resolution_s")
_BASIC_DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "text", "identifier", "timestamp",
)  # fmt: skip

_Table = dict[str, Any]


class _StreamParts(Message):
    fields: tuple[_Table, ...]
    outcome: tuple[_Table, ...] = ()
    drop_repeats: bool | tuple[str, ...] = False


class _SchemaParts(Message):
    version: Count
    streams: dict[str, msgspec.Raw]
    format: int = SCHEMA_FORMAT


def schema_sections(schema: Schema) -> dict[str, bytes]:
    """The charter's sections that hold `schema`."""
    full = encode(schema)
    basic = _known_part(full, _BASIC_KEYS, _BASIC_DTYPES)
    return {BASIC_SECTION: full} if basic == full else {BASIC_SECTION: basic, FULL_SECTION: full}


def schema_of(trust: "Trust", *, whole: bool = False) -> Schema:
    """The streams and fields that this version of Peerloom knows. With `whole`, it is an error if there are others."""
    sections = trust.charter.sections
    section = sections.get(FULL_SECTION, sections.get(BASIC_SECTION))
    if section is None:
        return Schema(0, {})
    schema, is_whole = _read(section)
    if whole and not is_whole:
        raise UsageError("the charter has fields of a kind that this version of Peerloom does not know; upgrade it")
    return schema


@functools.lru_cache(maxsize=16)
def _read(section: bytes) -> tuple[Schema, bool]:
    known = _known_part(section, Field.__struct_fields__, DTYPES)
    if known != section:
        log.warning("the charter has fields of a kind that only a newer Peerloom can record; they are left out")
    return decode(known, Schema), known == section


def _known_part(section: bytes, keys: Collection[str], dtypes: tuple[str, ...]) -> bytes:
    """An encoded schema without the fields that have other keys or dtypes. If it has none, the same bytes."""

    def is_known(field: _Table) -> bool:
        return field.get("dtype") in dtypes and all(key in keys for key in field)

    parts = decode(section, _SchemaParts)
    check_format("the schema", parts.format, SCHEMA_FORMAT)
    streams = {name: kept for name, stream in parts.streams.items() if (kept := _known_fields(stream, is_known))}
    return section if streams == parts.streams else encode(msgspec.structs.replace(parts, streams=streams))


def _known_fields(stream: msgspec.Raw, is_known: Callable[[_Table], bool]) -> msgspec.Raw | None:
    """The stream with only its known fields, or None if it cannot be recorded without the others."""
    parts = decode(bytes(stream), _StreamParts)
    if all(map(is_known, (*parts.fields, *parts.outcome))):
        return stream
    fields = [field for field in parts.fields if is_known(field)]
    if not fields or any(field.get("default") is None for field in parts.fields if not is_known(field)):
        return None
    kept: _Table = {"fields": fields, "outcome": [field for field in parts.outcome if is_known(field)]}
    names = [field.get("name") for field in fields]
    if isinstance(parts.drop_repeats, tuple) and not all(name in names for name in parts.drop_repeats):
        kept["drop_repeats"] = False  # Samples that differ only in the missing field are no repeats.
    return msgspec.Raw(encode(decode(bytes(stream), _Table) | kept))
