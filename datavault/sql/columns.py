"""The columns of a stream's two tables: one has a row for each sample, and the other for each episode.

Integers are 64 bits wide, so that arithmetic on a `uint8` field does not overflow. Arrays are lists, because DuckDB
sets aside room for 2,048 rows of a fixed-size array, which for frames is gigabytes.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.datasets import Catalog, EpisodeSummary
from peerloom.datavault.datasets.catalog import Version
from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.tables.arrow import arrow_column, packed_column, row_places
from peerloom.datavault.tables.outcomes import Outcomes

_PART_VALUES = 2**20  # In one record batch, unless a single row has more.
_BY_MODEL = pa.map_(pa.string(), pa.string())
_SCALARS = {"bool": pa.bool_(), "uint64": pa.uint64(), "float16": pa.float32(), "float32": pa.float32(),
            "float64": pa.float64(), "timestamp": pa.timestamp("s")}  # fmt: skip

CONTEXT: dict[str, tuple[Any, Callable[[Segment], object]]] = {
    "_build": (pa.string(), lambda segment: segment.context.build),
    "_bot": (pa.bool_(), lambda segment: segment.context.bot),
    "_versions": (_BY_MODEL, lambda segment: segment.context.versions),
    "_assigned": (_BY_MODEL, lambda segment: segment.context.assigned),
    "_fallback": (pa.list_(pa.string()), lambda segment: segment.context.fallback),
    "_units": (_BY_MODEL, lambda segment: {model: unit.hex() for model, unit in segment.context.units.items()}),
}
_OF_SEGMENT = {"_episode": (pa.string(), lambda segment: segment.episode.hex()), **CONTEXT}


def _sql_type(field: Field) -> Any:
    single = pa.string() if field.is_text else _SCALARS.get(field.dtype, pa.int64())
    return functools.reduce(lambda inner, _: pa.list_(inner), range(len(field.shape) + bool(field.max_items)), single)


class StreamColumns:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._outcomes = Outcomes(stream)
        self._fields = {field.name: field for field in stream.fields}
        self.of_ending = {*self._outcomes.columns, "_end"}  # Known only once the episode has ended.
        ending = {name: _sql_type(field) for name, field in self._outcomes.columns.items()} | {"_end": pa.string()}
        context = {name: type for name, (type, _) in CONTEXT.items()}
        self.episode_schema = pa.schema({"_episode": pa.string(), "_samples": pa.int64(), **ending, **context})
        # A dictionary holds a segment's value once, however many rows share it. To count rows DuckDB reads the first
        # column, so that one is cheap.
        self.sample_schema = pa.schema(
            {"_episode": pa.dictionary(pa.int32(), pa.string()), "_offset": pa.int64()}
            | {field.name: _sql_type(field) for field in stream.fields}
            | ending
            | {name: pa.dictionary(pa.int32(), type) for name, type in context.items()}
            | {"_schema": pa.int64()}
        )

    def samples(self, batch: Batch, names: Sequence[str], catalog: Catalog, version: Version) -> Iterator[Any]:
        """Record batches of these columns. The catalog gives the endings that are in other shards."""
        endings = {segment.episode: segment for segment in batch.segments if segment.end}
        if self.of_ending.intersection(names):
            elsewhere = {segment.episode for segment in batch.segments} - endings.keys()
            endings |= catalog.endings_of(self.stream.name, elsewhere, version)
        shared = self._by_segment(batch.segments, endings, names)
        owners, offsets = row_places(batch.segments) if shared or "_offset" in names else (np.empty(0), np.empty(0))

        def column(name: str, part: slice) -> Any:
            if name in self._fields:
                return arrow_column(self._fields[name], batch.columns[name][part]).cast(_sql_type(self._fields[name]))
            if name in self.of_ending:
                return shared[name].take(owners[part])
            if name in shared:
                return pa.DictionaryArray.from_arrays(owners[part], shared[name], safe=False)
            return offsets[part] if name == "_offset" else np.full(part.stop - part.start, batch.schema_version)

        for part in self._parts(batch.rows, names):
            yield pa.record_batch({name: column(name, part) for name in names})

    def episodes(self, summaries: Sequence[EpisodeSummary], names: Sequence[str]) -> Iterator[Any]:
        for part in self._parts(len(summaries), names):
            segments = [summary.last for summary in summaries[part]]
            columns = self._by_segment(segments, {segment.episode: segment for segment in segments}, names)
            columns["_samples"] = pa.array([summary.samples for summary in summaries[part]], pa.int64())
            yield pa.record_batch({name: columns[name] for name in names})

    def _parts(self, rows: int, names: Sequence[str]) -> list[slice]:
        declared = self._fields | self._outcomes.columns
        step = max(1, _PART_VALUES // sum(declared[name].size if name in declared else 4 for name in names))
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]

    def _by_segment(
        self, segments: Sequence[Segment], endings: Mapping[bytes, Segment], names: Collection[str]
    ) -> dict[str, Any]:
        """Those of the columns that have one value for each segment."""
        columns = {
            name: pa.array(list(map(read, segments)), type)
            for name, (type, read) in _OF_SEGMENT.items()
            if name in names
        }
        if self.of_ending.intersection(names):
            ended = [endings.get(segment.episode) for segment in segments]
            columns["_end"] = pa.array([ending and ending.end for ending in ended], pa.string())
            packed = list(map(self._outcomes.packed, ended))
            for name, field in self._outcomes.columns.items():
                if name in names:
                    values = packed_column(field, [each.get(field.name) for each in packed])
                    columns[name] = values.cast(_sql_type(field))
        return columns
