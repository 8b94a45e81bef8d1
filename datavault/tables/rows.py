"""What the formats share: a sample as one row, with a key for each field and some keys about its episode.

The latter start with "_", as no field does. An episode's ending goes on its last row, so an episode with no
samples has no place in a file.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from peerloom.datavault.batch import Batch, Segment, merged
from peerloom.datavault.datasets.episodes import readable_values
from peerloom.datavault.schema import RowCodec, Stream
from peerloom.datavault.schema.values import Array
from peerloom.netflow.errors import UsageError

Row = tuple[int, dict[str, Any]]  # Its line or row number, from 1, and its values by column.
Progress = Callable[[float], None]  # Told what share of a file has been read.

CONTEXT_KEYS = ("_schema", "_build", "_bot", "_versions", "_assigned", "_fallback", "_units")
ENDING_KEYS = ("_end", "_outcome", "_final")
JSON_KEYS = ("_versions", "_assigned", "_fallback", "_units", "_outcome", "_final")  # JSON text in CSV and Parquet.

BLOCK_ROWS_MAX = 4096
_PART_BYTES = 2**20  # As Python's objects and then as text, a part takes some tens of times this.


class Block(NamedTuple):
    """Consecutive rows that have the same keys. A column is a list or an array."""

    numbers: Sequence[int]
    columns: dict[str, Any]

    def rows(self) -> Iterator[Row]:
        columns = [as_list(column) if getattr(column, "ndim", 1) == 1 else column for column in self.columns.values()]
        for number, *values in zip(self.numbers, *columns, strict=True):
            yield number, dict(zip(self.columns, values, strict=True))


def as_list(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column.tolist()


def each_row(parts: Iterable[Row | Block]) -> Iterator[Row]:
    for part in parts:
        yield from part.rows() if isinstance(part, Block) else [part]


@dataclass(frozen=True)
class Dialect:
    """What a text file cannot say about itself."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None  # "." or ",". None reads whichever the file shows beyond doubt.


class RowError(UsageError):
    """A file is wrong at the line or row with this number."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


def plain_name(name: str) -> str:
    """A column's name, without the differences that people do not mean: case, spaces and punctuation."""
    return re.sub(r"[\s._-]+", "_", name.strip().casefold())


def json_bytes(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_text(value: object) -> str:
    return json_bytes(value).decode()


def json_values(column: Array) -> list[Any]:
    """A readable column's rows. orjson writes an array twenty times faster than the lists that it would become."""
    if column.ndim == 1 or column.dtype == object:
        return list(column.tolist())
    # As doubles, floats are written with their exact values.
    return list(np.ascontiguousarray(column, np.float64 if column.dtype.kind == "f" else None))


class EpisodeKeys:
    """Spells out a segment for a file."""

    def __init__(self, stream: Stream) -> None:
        self._codecs = {"_outcome": RowCodec(stream.outcome), "_final": RowCodec(stream.fields)}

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
                keys[key] = {
                    name: json_values(each[None])[0]
                    for name, each in readable_values(self._codecs[key], packed).items()
                }
        return keys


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
