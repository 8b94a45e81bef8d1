"""Samples in memory: columns of one stream, and the segments that say which episode each row belongs to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from peerloom.datavault.schema import Stream
from peerloom.netflow.base.wire import Bytes16, Label, Message

MODELS_MAX = 256
_MERGED_BYTES = 2**18
_MERGED_SEGMENTS = 1024

End = Literal["terminated", "truncated", "abandoned"]
Offset = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_ByModel = msgspec.Meta(max_length=MODELS_MAX)


class Context(Message, omit_defaults=True):
    """What was true of the game while some samples were recorded."""

    build: Label = ""
    bot: bool = False
    versions: Annotated[dict[Label, Label], _ByModel] = msgspec.field(default_factory=dict)  # Those in use.
    assigned: Annotated[dict[Label, Label], _ByModel] = msgspec.field(default_factory=dict)  # Those a release named.
    fallback: Annotated[tuple[Label, ...], _ByModel] = ()  # The models whose fallback answered.
    units: Annotated[dict[Label, Annotated[bytes, msgspec.Meta(max_length=64)]], _ByModel] = msgspec.field(
        default_factory=dict
    )  # The player's pseudonym in each model's experiment.


class Segment(Message, omit_defaults=True):
    """Consecutive rows of one episode, perhaps none. Only an episode's last segment has `end`, `final` or `outcome`."""

    episode: Bytes16
    offset: Offset  # The place of the first row in the episode.
    rows: Offset
    context: Context = Context()
    end: End | None = None
    final: dict[Label, bytes] = msgspec.field(default_factory=dict)  # From RowCodec(stream.fields).pack_some.
    outcome: dict[Label, bytes] = msgspec.field(default_factory=dict)  # From RowCodec(stream.outcome).pack_some.


class Cut(NamedTuple):
    """Rows `start` to `stop` of segment number `segment`, with or without its ending."""

    segment: int
    start: int
    stop: int
    ending: bool


@dataclass(frozen=True)
class Batch:
    """The rows of `segments`, one after another. Columns have their fields' storage dtypes, and may be read-only.

    A reader that asked for only some fields gets only their columns.
    """

    stream: Stream
    schema_version: int
    columns: dict[str, NDArray[Any]]
    segments: Sequence[Segment]

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values()))) if self.columns else sum(each.rows for each in self.segments)

    def spans(self) -> Iterator[tuple[Segment, slice]]:
        """Each segment, with the slice of the columns that holds its rows."""
        start = 0
        for segment in self.segments:
            yield segment, slice(start, start + segment.rows)
            start += segment.rows

    def each_segment(self) -> Iterator["Batch"]:
        for segment, span in self.spans():
            yield replace(self, columns={name: each[span] for name, each in self.columns.items()}, segments=[segment])

    def select(self, cuts: Iterable[Cut]) -> "Batch":
        """A batch with one segment for each cut."""
        starts = [span.start for _, span in self.spans()]
        segments: list[Segment] = []
        runs: list[slice] = []
        for number, start, stop, ending in cuts:
            whole = self.segments[number]
            part = msgspec.structs.replace(whole, offset=whole.offset + start, rows=stop - start)
            segments.append(part if ending else Segment(part.episode, part.offset, part.rows, part.context))
            first = starts[number] + start
            joined = runs.pop().start if runs and runs[-1].stop == first else first
            runs.append(slice(joined, starts[number] + stop))
        runs = runs or [slice(0, 0)]
        columns = {
            name: column[runs[0]] if len(runs) == 1 else np.concatenate([column[run] for run in runs])
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns, segments=segments)

    def split(self, rows_max: int) -> Iterator["Batch"]:
        """The same samples, in batches of at most `rows_max` rows."""
        if self.segments and self.rows <= rows_max:
            yield self
            return
        cuts: list[Cut] = []
        room = rows_max
        for number, segment in enumerate(self.segments):
            start = 0
            while segment.rows - start > room:
                yield self.select([*cuts, Cut(number, start, start + room, False)] if room else cuts)
                cuts, start, room = [], start + room, rows_max
            cuts.append(Cut(number, start, segment.rows, True))
            room -= segment.rows - start
        if cuts:
            yield self.select(cuts)


def concatenate(batches: Sequence[Batch]) -> Batch:
    """One batch from several of the same stream and schema version."""
    first = batches[0]
    if len(batches) == 1:
        return first
    columns = {name: np.concatenate([batch.columns[name] for batch in batches]) for name in first.columns}
    return replace(first, columns=columns, segments=[segment for batch in batches for segment in batch.segments])


def merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same samples, with consecutive small batches joined, for work that has a fixed cost for each batch."""
    held: list[Batch] = []
    size = segments = 0
    for batch in batches:
        more = sum(column.nbytes for column in batch.columns.values()) or batch.rows
        is_full = size + more > _MERGED_BYTES or segments > _MERGED_SEGMENTS
        if held and (is_full or batch.schema_version != held[0].schema_version):
            yield concatenate(held)
            held, size, segments = [], 0, 0
        held.append(batch)
        size += more
        segments += len(batch.segments)
    if held:
        yield concatenate(held)
