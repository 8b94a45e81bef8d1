"""What the writers share. An episode's ending goes on its last row, so one with no samples has no place in a file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import orjson

from peerloom.datavault.batch import Batch, Segment, merged
from peerloom.datavault.datasets.episodes import readable_values
from peerloom.datavault.schema import RowCodec, Stream
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables.outcomes import Outcomes

_PART_BYTES = 2**20  # As Python's objects and then as text, a part takes some tens of times this.


def json_bytes(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_text(value: object) -> str:
    return json_bytes(value).decode()


def json_values(column: Array) -> list[Any]:
    """A readable column's rows. orjson writes an array twenty times faster than the lists that it would become."""
    if column.dtype == object and column.size and isinstance(first := column.flat[0], np.ndarray):  # Lists.
        return [each.tolist() if first.dtype == object else _json_array(each) for each in column]
    if column.ndim == 1 or column.dtype == object:
        return list(column.tolist())
    return list(_json_array(column))


def _json_array(array: Array) -> Array:
    """As doubles, floats are written with their exact values."""
    return np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else None)


class EpisodeKeys:
    """Makes the `_` keys of an export's rows from a segment's context and ending."""

    def __init__(self, stream: Stream) -> None:
        self._codecs = {"_outcome": RowCodec(stream.outcome), "_final": RowCodec(stream.fields)}
        self.outcomes = Outcomes(stream)

    def context(self, segment: Segment, schema_version: int) -> dict[str, Any]:
        """The keys that every row of the segment has."""
        context = segment.context
        units = {model: unit.hex() for model, unit in context.units.items()}
        rare = {"_assigned": context.assigned, "_fallback": context.fallback, "_units": units}
        usual = {"_schema": schema_version, "_build": context.build, "_bot": context.bot, "_versions": context.versions}
        return usual | {key: value for key, value in rare.items() if value}

    def ending(self, segment: Segment) -> dict[str, Any]:
        """The keys that its last row has too."""
        keys: dict[str, Any] = {"_end": segment.end} if segment.end else {}
        for key, packed in (("_outcome", segment.outcome), ("_final", segment.final)):
            if packed:
                keys[key] = self._spelled(key, packed)
        return keys

    def last_row(self, segment: Segment) -> dict[str, Any]:
        """The ending, and each outcome again in a column of its own."""
        values = self._spelled("_outcome", packed) if (packed := self.outcomes.packed(segment)) else {}
        own = {name: values[field.name] for name, field in self.outcomes.columns.items() if field.name in values}
        return self.ending(segment) | own

    def _spelled(self, key: str, packed: dict[str, bytes]) -> dict[str, Any]:
        return {name: json_values(each[None])[0] for name, each in readable_values(self._codecs[key], packed).items()}


def with_endings_on_rows(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Batches in episode order, with each ending that has no rows moved onto the segment before it."""
    held: Batch | None = None
    earlier: list[Segment] = []
    for batch in batches:
        segments: list[Segment] = []
        for segment in batch.segments:
            if segment.rows:
                segments.append(segment)
            elif segment.end and (last := segments or earlier) and last[-1].episode == segment.episode:
                last[-1] = msgspec.structs.replace(
                    last[-1], end=segment.end, final=segment.final, outcome=segment.outcome
                )
        if segments:
            if held:
                yield held
            held, earlier = replace(batch, segments=segments), segments
    if held:
        yield held


def small_parts(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in with_endings_on_rows(merged(batches)):
        yield from batch.split(max(1, _PART_BYTES // max(batch.stream.row_bytes, 64)))
