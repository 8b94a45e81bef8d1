"""Rules for what is kept of an opened shard, and how it reads under today's schema.

A shard is judged once. The verdict goes into the dataset version that first names the shard, so a version holds
the same samples on every machine and after any change of ranges.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from peerloom.datavault.batch import Batch, Cut
from peerloom.datavault.schema import Field, Schema, Stream, default_of, unfit_rows
from peerloom.datavault.schema.declaration import conflicts
from peerloom.datavault.schema.fields import COUNT, COUNT_BYTES
from peerloom.datavault.schema.lists import items_of, list_column, pack_items, unpack_items
from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.wire import Message

WIDENED_BYTES_MAX = 2**30  # A shard may declare shorter text or lists than the schema, and is padded when it is read.

Part = Literal["final", "outcome"]


class Cleaning(Message, omit_defaults=True):
    """The verdict on one shard. The default keeps everything."""

    cuts: tuple[Cut, ...] | None = None  # What is kept.
    struck: tuple[tuple[int, Part, str], ...] = ()  # Unfit values of endings, by segment and field.
    dropped: dict[str, int] = msgspec.field(default_factory=dict)  # Counts by reason.


def schema_breach(batch: Batch, schema: Schema) -> str | None:
    """Why the shard cannot be read under `schema`, if it cannot."""
    if batch.schema_version > schema.version:
        return f"it has schema version {batch.schema_version}, and the newest known here is {schema.version}"
    if batch.stream.name not in schema.streams:
        return f"there is no stream {batch.stream.name!r}"
    today = schema.streams[batch.stream.name]
    if conflict := next(conflicts(batch.stream, today), None):
        return conflict
    recorded = {field.name for field in batch.stream.fields}
    size = batch.rows * sum(field.size for field in today.fields if field.name in recorded)
    for old, new, part in (
        (batch.stream.fields, today.fields, "final"),
        (batch.stream.outcome, today.outcome, "outcome"),
    ):
        widths = {field.name: field.storage.itemsize for field in new}
        growth = {field.name: widths[field.name] / field.storage.itemsize for field in old}
        values = (item for segment in batch.segments for item in getattr(segment, part).items())
        size += round(sum(len(data) * growth[name] for name, data in values))
    return f"with today's max_bytes and max_items, it takes {size:,} bytes" if size > WIDENED_BYTES_MAX else None


def widened(fields: Sequence[Field], packed: Mapping[str, bytes]) -> dict[str, bytes]:
    """Values of an ending, with text padded to today's `max_bytes`."""
    values = {field.name: packed[field.name] for field in fields if field.name in packed}
    for field in fields:
        if field.dtype == "text" and field.name in values:
            data = values[field.name]
            if not field.max_items:
                values[field.name] = _widened_text(field, data, 1).tobytes()
            elif count := int.from_bytes(data[:COUNT_BYTES], "little"):
                values[field.name] = pack_items(_widened_text(field, data[COUNT_BYTES:], count))
    return values


def _widened_text(field: Field, data: bytes, count: int) -> Array:
    width = len(data) // (count * math.prod(field.shape))
    return np.frombuffer(data, f"S{width}").astype(field.storage).reshape(count, -1)


def _widened_column(field: Field, column: Array) -> Array:
    if field.max_items and column.dtype != field.value_dtype:
        return list_column(field, column[COUNT], items_of(column))
    return column.astype(field.value_dtype.base, copy=False)


def upgraded(batch: Batch, stream: Stream, fields: Collection[str] | None = None) -> Batch:
    """The batch with the columns of `stream`, or only `fields`. It keeps its own schema version."""
    if batch.stream == stream:
        return batch
    columns = {
        field.name: _widened_column(field, batch.columns[field.name])
        if field.name in batch.columns
        else np.broadcast_to(default_of(field), (batch.rows, *field.value_dtype.shape))
        for field in stream.fields
        if fields is None or field.name in fields
    }
    segments = [
        msgspec.structs.replace(
            segment, final=widened(stream.fields, segment.final), outcome=widened(stream.outcome, segment.outcome)
        )
        for segment in batch.segments
    ]
    return Batch(stream, batch.schema_version, columns, segments)


def fit_rows(batch: Batch, recorded: Iterable[str], dropped: Counter[str]) -> Array:
    """A mask of the samples whose `recorded` fields are fit. Each of the others is counted under one reason."""
    fit = np.ones(batch.rows, bool)
    names = set(recorded)
    for field in batch.stream.fields:
        for reason, unfit in unfit_rows(field, batch.columns[field.name]).items() if field.name in names else ():
            dropped[reason] += int((fit & unfit).sum())
            fit &= ~unfit
    return fit


def unfit_values(batch: Batch) -> Iterator[tuple[int, Part, str]]:
    """The final observations and outcomes that are unfit."""
    parts: dict[Part, Sequence[Field]] = {"final": batch.stream.fields, "outcome": batch.stream.outcome}
    for part, fields in parts.items():
        given = [(number, values) for number, each in enumerate(batch.segments) if (values := getattr(each, part))]
        for field in fields if given else ():
            packed = {number: values[field.name] for number, values in given if field.name in values}
            items, counts = ending_items(field, packed.values())
            if masks := list(unfit_rows(field.item, items).values()):
                unfit = np.unique(np.repeat(list(packed), counts)[np.any(masks, axis=0)])
                yield from ((number, part, field.name) for number in unfit.tolist())


def ending_items(field: Field, packed: Iterable[bytes]) -> tuple[Array, list[int]]:
    """Some endings' values of a field as one column of `field.item`, and how many rows each of them gave."""
    parts = [unpack_items(field, data).tobytes() if field.max_items else data for data in packed]
    return np.frombuffer(b"".join(parts), field.item.value_dtype), [len(part) // field.item.size for part in parts]


def cuts_of(number: int, keep: Array, ending: bool) -> list[Cut]:
    """The runs of a segment's rows that `keep` marks. If the last row is not kept, the ending stands by itself."""
    rows = len(keep)
    if keep.all():
        return [Cut(number, 0, rows, ending)] if rows or ending else []
    edges = np.flatnonzero(np.diff(keep, prepend=False, append=False)).reshape(-1, 2).tolist()
    cuts = [Cut(number, start, stop, ending and stop == rows) for start, stop in edges]
    return [*cuts, Cut(number, rows, rows, True)] if ending and not keep[-1] else cuts


def cleaned(batch: Batch, cleaning: Cleaning) -> Batch:
    if cleaning.struck:
        segments = list(batch.segments)
        for number, part, name in cleaning.struck:
            values = {key: value for key, value in getattr(segments[number], part).items() if key != name}
            segments[number] = msgspec.structs.replace(segments[number], **{part: values})
        batch = Batch(batch.stream, batch.schema_version, batch.columns, segments)
    return batch if cleaning.cuts is None else batch.select(cleaning.cuts)
