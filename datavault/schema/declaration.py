"""The `streams` table of a project file, and the changes to it that a live network allows.

A change is allowed when every shard of an older schema still reads under the new one, with the same values.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from peerloom.datavault.schema.fields import STREAMS_MAX, Dtype, Field, FieldError, Schema, SchemaError, Stream
from peerloom.datavault.schema.values import default_of, unfit_rows
from peerloom.datavault.settings import convert
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message

_Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class _FieldTable(Message):
    dtype: Dtype
    shape: tuple[_Integer, ...] | _Integer = ()
    classes: _Integer | None = None
    min: _Integer | float | None = None
    max: _Integer | float | None = None
    default: bool | _Integer | float | str | list[Any] | None = None
    max_bytes: _Integer | None = None
    resolution_s: _Integer | None = None
    max_items: _Integer | None = None


class _StreamTable(Message):
    fields: dict[str, _FieldTable | Dtype]
    outcome: dict[str, _FieldTable | Dtype] = msgspec.field(default_factory=dict)
    drop_repeats: bool | tuple[str, ...] = False
    drop_replays: _Integer | None = None


def parse_streams(table: object) -> dict[str, Stream]:
    streams = {}
    for name, declared in convert(table, dict[str, _StreamTable], "streams").items():
        fields = tuple(_field(f"streams.{name}.fields", *item) for item in declared.fields.items())
        outcome = tuple(_field(f"streams.{name}.outcome", *item) for item in declared.outcome.items())
        try:
            streams[name] = Stream(name, fields, outcome, declared.drop_repeats, declared.drop_replays)
        except SchemaError as error:
            raise UsageError(f"streams.{name}: {error}") from None
    if len(streams) > STREAMS_MAX:
        raise UsageError(f"streams: there are {len(streams)}, and a network may have {STREAMS_MAX}")
    return streams


def _field(where: str, name: str, declared: _FieldTable | Dtype) -> Field:
    table = _FieldTable(declared) if isinstance(declared, str) else declared
    shape = (table.shape,) if isinstance(table.shape, int) else table.shape
    try:
        field = Field(name, **msgspec.structs.asdict(replace(table, shape=shape)))
        if field.default is not None and unfit_rows(field, default_of(field)[None]):
            raise SchemaError("the default is not a finite value within the field's range")
        if field.dtype == "identifier" and field.default not in (None, () if field.max_items else ""):
            raise SchemaError("the default of an identifier can only be " + ("[]" if field.max_items else '""'))
    except SchemaError as error:
        raise UsageError(f"{where}.{name}: {error}") from None
    except FieldError as error:
        raise UsageError(f"{where}.{name}.default: the field {error.problem}") from None
    return field


def _field_conflicts(old: Sequence[Field], new: Sequence[Field], what: str) -> Iterator[str]:
    today = {field.name: field for field in new}
    for before in old:
        after, subject = today.get(before.name), f"{what} {before.name!r}"
        if after is None:
            yield f"{subject} was removed or renamed, and stored samples hold it; keep it, and give it a default"
        elif (before.dtype, before.shape, not before.max_items) != (after.dtype, after.shape, not after.max_items):
            yield f"{subject} changed from {before.describe()} to {after.describe()}; add a field with a new name"
        elif (after.max_items or 0) < (before.max_items or 0):
            yield f"{subject} has a smaller max_items, which stored lists may exceed"
        elif after.storage.itemsize < before.storage.itemsize:
            yield f"{subject} has a smaller max_bytes, which stored text may exceed"
        elif after.classes is not None and (before.classes is None or after.classes < before.classes):
            yield f"{subject} has fewer classes than stored samples may use"


def conflicts(old: Stream, new: Stream) -> Iterator[str]:
    """The reasons why samples of `old` cannot be read as `new`."""
    yield from _field_conflicts(old.fields, new.fields, "field")
    yield from _field_conflicts(old.outcome, new.outcome, "outcome")
    known = {field.name for field in old.fields}
    for field in new.fields:
        if field.name not in known and field.default is None:
            yield f"the new field {field.name!r} needs a default, for the samples of older game builds"


def _changed_defaults(old: Stream, new: Stream) -> Iterator[str]:
    today = {field.name: field.default for field in new.fields}
    for field in old.fields:
        if field.default is not None and today.get(field.name, field.default) != field.default:
            yield f"the default of field {field.name!r} changed, which would change the stored samples that lack it"


def evolve(old: Schema | None, streams: Mapping[str, Stream]) -> Schema:
    """The schema that follows `old`, or `old` itself if nothing differs."""
    if old is None:
        return Schema(1, dict(streams))
    problems = []
    for name, before in old.streams.items():
        if name not in streams:
            problems.append(f"streams.{name}: the stream was removed or renamed, and older game builds still record it")
        else:
            reasons = [*conflicts(before, streams[name]), *_changed_defaults(before, streams[name])]
            problems += [f"streams.{name}: {reason}" for reason in reasons]
    if problems:
        raise UsageError("the schema cannot change this way:\n  " + "\n  ".join(problems))
    same = msgspec.msgpack.encode(dict(streams), order="sorted") == msgspec.msgpack.encode(old.streams, order="sorted")
    return old if same else Schema(old.version + 1, dict(streams))
