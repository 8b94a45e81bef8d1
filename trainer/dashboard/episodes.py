"""One episode for the dashboard's viewer: plots of all of it, and its samples a window at a time."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.datasets.distributions import evenly_spaced
from peerloom.datavault.datasets.episodes import readable_values
from peerloom.datavault.schema import Field, RowCodec, Stream, readable
from peerloom.datavault.schema.fields import COUNT
from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.dashboard.frames import frames_of, is_frame

_PLOTS_MAX = 24
_LINES_MAX = 8  # In one plot. A longer vector shows its first values.
_PLOT_POINTS = 600
_PLOT_SHARDS_MAX = 128
_WINDOW_ROWS_MAX, _WINDOW_BYTES = 64, 2**20
_VALUES_SHOWN = 64
_TEXT_LENGTH_MAX = 2000


def value_text(field: Field, value: Any) -> str:
    """`value` is readable. As text, it keeps the digits that JavaScript's numbers would lose."""
    array = np.asarray(value)
    if field.dtype == "timestamp":
        array = array.astype("datetime64[s]")
    if not array.ndim:
        return str(array[()])[:_TEXT_LENGTH_MAX]
    formats: Any = {"float_kind": "{:.4g}".format, "int_kind": str}
    return np.array2string(array, 10**6, separator=", ", threshold=_VALUES_SHOWN, formatter=formats)[:_TEXT_LENGTH_MAX]


def _ending(stream: Stream, last: Segment | None) -> dict[str, Any]:
    codec = RowCodec(stream.outcome)
    outcome = readable_values(codec, last.outcome) if last else {}
    texts = {name: value_text(codec.fields[name], value) for name, value in outcome.items()}
    return {"end": last and last.end, "outcome": texts}


def newest_episodes(
    catalog: Catalog, stream: str, version: str | None, skipped: int, count: int
) -> list[dict[str, Any]]:
    declared, ids = catalog.stream(stream), catalog.newest_episodes(stream, version, skipped, count)
    endings = catalog.endings_of(stream, ids, version)
    return [
        {"id": id.hex(), "samples": sum(rows for _, _, rows, _ in catalog.segments(stream, id, version))}
        | _ending(declared, endings.get(id))
        for id in ids
    ]


def _lines(field: Field, column: Array) -> Array:
    """A column for each line of the field's plot. A list's plot is of its length."""
    values = column[COUNT] if field.max_items else column
    return np.asarray(values.reshape(len(values), -1)[:, :_LINES_MAX], np.float64)


class EpisodeView:
    """Samples are numbered from 0 with no gaps, unlike their offsets, of which a quarantined sample leaves one out."""

    def __init__(self, catalog: Catalog, episode: bytes, version: str | None) -> None:
        self._catalog, self._episode, self._version = catalog, episode, version
        for self._stream in catalog.streams():
            if pieces := catalog.segments(self._stream.name, episode, version):
                break
        else:
            raise UsageError("this dataset has no such episode; it may have been erased or retired")
        *starts, self._samples = itertools.accumulate((rows for _, _, rows, _ in pieces), initial=0)
        self._pieces = [
            (seq, offset, range(start, start + rows))
            for (seq, offset, rows, _), start in zip(pieces, starts, strict=True)
            if rows
        ]

    def summary(self) -> dict[str, Any]:
        stream = self._stream
        numbers = [each for each in stream.fields if not (each.is_text or is_frame(each) or each.dtype == "timestamp")]
        plotted = numbers[:_PLOTS_MAX]
        pieces = evenly_spaced(self._pieces, _PLOT_SHARDS_MAX)
        wanted = np.array(evenly_spaced(range(sum(len(span) for _, _, span in pieces)), _PLOT_POINTS), np.int64)
        places: list[int] = []
        parts: dict[str, list[Array]] = defaultdict(list)
        passed = 0
        for span, part in self._read(pieces, [each.name for each in plotted]):
            rows = wanted[(wanted >= passed) & (wanted < passed + len(span))] - passed
            passed += len(span)
            places += (span.start + rows).tolist()
            for field in plotted if len(rows) else ():
                parts[field.name].append(_lines(field, part.columns[field.name][rows]))
        last = self._catalog.endings_of(stream.name, [self._episode], self._version).get(self._episode)
        return {
            "stream": stream.name,
            "samples": self._samples,
            **_ending(stream, last),
            "places": places,
            "plots": [
                {"name": each.name, "type": each.describe(), "is_list": bool(each.max_items)}
                | {"lines": np.concatenate(parts[each.name]).T.tolist()}
                for each in plotted
                if parts[each.name]
            ],
            "unplotted": len(numbers) - len(plotted),
            "window": self._window_rows,
        }

    def window(self, start: int) -> list[dict[str, Any]]:
        """The samples from number `start` on, as many as `summary` gives for a window."""
        stop, fields = start + self._window_rows, self._stream.fields
        pieces = [piece for piece in self._pieces if piece[2].start < stop and start < piece[2].stop]
        samples: list[dict[str, Any]] = []
        for span, part in self._read(pieces, None):
            rows = range(max(start - span.start, 0), min(stop - span.start, len(span)))
            columns = {each.name: readable(each, part.columns[each.name][rows.start : rows.stop]) for each in fields}
            frames = {each.name: frames_of(each, columns[each.name]) for each in fields if is_frame(each)}
            samples += [self._sample(part.segments[0], row, at, columns, frames) for at, row in enumerate(rows)]
        return samples

    @property
    def _window_rows(self) -> int:
        return max(1, min(_WINDOW_ROWS_MAX, _WINDOW_BYTES // sum(field.size for field in self._stream.fields)))

    def _sample(
        self, segment: Segment, row: int, at: int, columns: Mapping[str, Array], frames: Mapping[str, list[str]]
    ) -> dict[str, Any]:
        written = [each for each in self._stream.fields if each.name not in frames or each.size <= _VALUES_SHOWN]
        return {
            "offset": segment.offset + row,
            "values": {each.name: value_text(each, columns[each.name][at]) for each in written},
            "frames": {name: pictures[at] for name, pictures in frames.items()},
            "build": segment.context.build,
            "bot": segment.context.bot,
            "versions": segment.context.versions,
        }

    def _read(
        self, pieces: Sequence[tuple[int, int, range]], fields: Collection[str] | None
    ) -> Iterator[tuple[range, Batch]]:
        """Each piece's samples, opening a shard once for all of its pieces in a row."""
        for seq, group in itertools.groupby(pieces, lambda piece: piece[0]):
            if (entry := self._catalog.entry(seq, self._version, fields)) is None:
                raise UsageError("the episode has just been erased or retired")
            parts = {
                part.segments[0].offset: part
                for part in entry.batch.each_segment()
                if part.segments[0].episode == self._episode and part.segments[0].rows
            }
            yield from ((span, parts[offset]) for _, offset, span in group)
