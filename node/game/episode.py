"""One run of play. Each call checks all its values before it writes any, so an error leaves the episode intact."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import encode
from peerloom.node.game.episode_writer import EpisodeState, EpisodeWriter
from peerloom.node.spool.records import ROW_END, End

_CHUNK_BYTES = 2**15  # Of a batch, in one record. It fits the smallest segment, and bounds what damage can take.


class Episode:
    """Leaving its `with` block ends it: as terminated, or as abandoned if an exception is on its way out."""

    def __init__(self, writer: EpisodeWriter, state: EpisodeState) -> None:
        self._writer = writer
        self._state = state
        self.layout = state.layout

    @property
    def ended(self) -> bool:
        return self._state.ended

    @property
    def bot(self) -> bool:
        """Whether a bot plays. Setting it marks the samples recorded from then on."""
        return self._state.bot

    @bot.setter
    def bot(self, bot: bool) -> None:
        self._writer.set_bot(self._state, bool(bot))

    def record(self, /, **values: Any) -> bool:
        """Copy one sample. False if it was dropped, because there is no consent or no room."""
        layout = self.layout
        row = layout.codec.pack(values)
        if len(values) != layout.exact_count:
            layout.warn_undeclared(values, layout.codec)
        return self._writer.write(self._state, row, 1)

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
            kept &= self._writer.write(self._state, chunk, len(chunk) // size)
        return kept

    def record_row(self, row: Any) -> bool:
        """Copy one packed sample out of any buffer."""
        return self._writer.write(self._state, row, 1)

    def outcome(self, /, **values: Any) -> None:
        """Set episode-level fields, which are stored when the episode ends. A later call overrides an earlier one."""
        if self._state.ended:
            raise UsageError("the episode has ended; set its outcome before that")
        packed = self.layout.outcome_codec.pack_some(values)
        if len(packed) != len(values):
            self.layout.warn_undeclared(values, self.layout.outcome_codec)
        self._state.outcome.update(packed)

    def end(self, *, truncated: bool = False, final: Mapping[str, Any] | None = None) -> None:
        """`truncated`: play was stopped, as by a time limit. `final`: what was seen after the last sample."""
        packed = self.layout.codec.pack_some(final) if final else {}
        if final and len(packed) != len(final):
            self.layout.warn_undeclared(final, self.layout.codec)
        self._writer.finish(
            self._state, encode(End("truncated" if truncated else "terminated", packed, self._state.outcome))
        )

    def end_row(self, ending: Any) -> None:
        """End the episode with a ROW_END record's payload, from any buffer. The Gymnasium wrapper uses it."""
        self._writer.finish(self._state, ending, ROW_END)

    def abandon(self) -> None:
        """End an episode that the player walked away from."""
        self._writer.finish(self._state, encode(End("abandoned", {}, self._state.outcome)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        if kind is None:
            self.end()
        else:
            self.abandon()
