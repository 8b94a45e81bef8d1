"""One run of play. Each call checks all its values before it writes any, so an error leaves the episode intact."""

import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from peerloom.datavault.schema import RowCodec, Stream
from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import encode
from peerloom.node.game.episode_writer import EpisodeState, EpisodeWriter
from peerloom.node.spool.records import ROW_END, End

_CHUNK_BYTES = 2**15  # Of a batch, in one record. It fits the smallest segment, and bounds what damage can take.
_WARNINGS_MAX = 100


class StreamLayout:
    """What all episodes of one stream share."""

    def __init__(self, stream: Stream, schema_version: int) -> None:
        self.stream = stream
        self.schema_version = schema_version
        self.encoded = encode(stream)
        self.codec = RowCodec(stream.fields)
        self.outcome_codec = RowCodec(stream.outcome)
        # Where no field has a default, a sample that packs and has this many values has no undeclared one.
        self.exact_count = len(stream.fields) if all(field.default is None for field in stream.fields) else -1
        self._warned: set[tuple[str, str]] = set()

    def warn_undeclared(self, values: Mapping[str, Any], codec: RowCodec) -> None:
        kind = "field" if codec is self.codec else "outcome"
        for name in values.keys() - codec.fields.keys():
            if (kind, name) not in self._warned and len(self._warned) < _WARNINGS_MAX:
                self._warned.add((kind, name))
                hint = suggest(name, codec.fields)
                warnings.warn(
                    f"stream {self.stream.name!r} declares no {kind} {name[:80]!r}, so it is dropped"
                    + f"; {hint}" * hint.startswith("did you mean"),
                    stacklevel=3,
                )


class Episode:
    """Leaving its `with` block ends it: as terminated, or as abandoned if an exception is on its way out."""

    def __init__(self, journal: EpisodeWriter, track: EpisodeState) -> None:
        self._journal = journal
        self._track = track
        self.layout = track.layout

    @property
    def ended(self) -> bool:
        return self._track.ended

    @property
    def bot(self) -> bool:
        """Whether a bot plays. Setting it marks the samples recorded from then on."""
        return self._track.bot

    @bot.setter
    def bot(self, bot: bool) -> None:
        self._journal.set_bot(self._track, bool(bot))

    def record(self, /, **values: Any) -> bool:
        """Copy one sample. False if it was dropped, for want of consent or room."""
        layout = self.layout
        row = layout.codec.pack(values)
        if len(values) != layout.exact_count:
            layout.warn_undeclared(values, layout.codec)
        return self._journal.write(self._track, row, 1)

    def record_batch(self, /, **columns: Any) -> bool:
        """Copy consecutive samples, from values that have a batch axis in front. False if any was dropped."""
        layout = self.layout
        rows = layout.codec.pack_many(columns)
        layout.warn_undeclared(columns, layout.codec)
        return self.record_packed(rows)

    def record_packed(self, rows: bytes) -> bool:
        """Copy consecutive samples that the stream's RowCodec has packed."""
        size = self.layout.codec.size
        step = max(1, _CHUNK_BYTES // size) * size
        kept = True
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            kept &= self._journal.write(self._track, chunk, len(chunk) // size)
        return kept

    def record_row(self, row: Any) -> bool:
        """Copy one packed sample out of any buffer."""
        return self._journal.write(self._track, row, 1)

    def outcome(self, /, **values: Any) -> None:
        """Set episode-level fields, which are stored when the episode ends. A later call overrides an earlier one."""
        if self._track.ended:
            raise UsageError("the episode has ended; set its outcome before that")
        packed = self.layout.outcome_codec.pack_some(values)
        if len(packed) != len(values):
            self.layout.warn_undeclared(values, self.layout.outcome_codec)
        self._track.outcome.update(packed)

    def end(self, *, truncated: bool = False, final: Mapping[str, Any] | None = None) -> None:
        """`truncated`: play was stopped, as by a time limit. `final`: what was seen after the last sample."""
        packed = self.layout.codec.pack_some(final) if final else {}
        if final and len(packed) != len(final):
            self.layout.warn_undeclared(final, self.layout.codec)
        self._journal.finish(
            self._track, encode(End("truncated" if truncated else "terminated", packed, self._track.outcome))
        )

    def end_row(self, ending: Any) -> None:
        """End it with the payload of a ROW_END, out of any buffer."""
        self._journal.finish(self._track, ending, ROW_END)

    def abandon(self) -> None:
        """End an episode that the player walked away from."""
        self._journal.finish(self._track, encode(End("abandoned", {}, self._track.outcome)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        if kind is None:
            self.end()
        else:
            self.abandon()
