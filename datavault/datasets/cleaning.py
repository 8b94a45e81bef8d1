"""Rules for what is kept of an opened shard, and how it reads under today's schema.

A shard is judged once. The verdict goes into the dataset version that first names the shard, so a version holds
the same samples on every machine and after any change of ranges.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from peerloom.datavault.batch import Batch, Cut
from peerloom.datavault.schema import Field, Schema, Stream, default_of, unfit_rows
from peerloom.datavault.schema.declaration import conflicts
from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.wire import Message

WIDENED_BYTES_MAX = 2**30  # A shard may declare shorter text than the schema, and is padded when it is read.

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
    for fields, part in ((today.fields, "final"), (today.outcome, "outcome")):
        sizes = {field.name: field.size for field in fields}
        size += sum(sizes[name] for segment in batch.segments for name in getattr(segment, part))
    return f"with today's max_bytes, its text would take {size:,} bytes" if size > WIDENED_BYTES_MAX else None


def widened(fields: Sequence[Field], packed: Mapping[str, bytes]) -> dict[str, bytes]:
    """Values of an ending, with text padded to today's `max_bytes`."""
    values = {field.name: packed[field.name] for field in fields if field.name in packed}
    for field in fields:
        if field.name in values and len(data := values[field.name]) != field.size:
            width = len(data) // math.prod(field.shape)
            values[field.name] = np.frombuffer(data, f"S{width}").astype(field.storage).tobytes()
    return values


def upgraded(batch: Batch, stream: Stream) -> Batch:
    """The batch with the columns of `stream`. It keeps the schema version that it was recorded under."""
    if batch.stream == stream:
        return batch
    columns = {
        field.name: batch.columns[field.name].astype(field.storage, copy=False)
        if field.name in batch.columns
        else np.broadcast_to(default_of(field), (batch.rows, *field.shape))
        for field in stream.fields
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
            column = np.frombuffer(b"".join(packed.values()), field.storage).reshape(len(packed), *field.shape)
            if masks := list(unfit_rows(field, column).values()):
                unfit = np.any(masks, axis=0).tolist()
                yield from ((number, part, field.name) for number, bad in zip(packed, unfit, strict=True) if bad)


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
