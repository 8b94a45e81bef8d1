"""Turns spool records into batches.

It starts from the episodes that were open at the cursor, and leaves that table alone: it reports the changes,
which take effect when the caller commits them.
"""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import cast, get_args

from msgspec.structs import replace

from peerloom.datavault import batch
from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import RowCodec, Stream
from peerloom.datavault.schema.lists import trimmed
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import decode
from peerloom.node.spool.outside import OpenEpisode
from peerloom.node.spool.reader import DAMAGED, SpoolRecord
from peerloom.node.spool.records import (
    BEGIN,
    BLANK,
    CONTEXT,
    END,
    HEAD,
    ROW_END,
    ROWS,
    SESSION,
    Begin,
    End,
    Position,
)
from peerloom.node.spool.trimming import RowTrimmer

Changes = dict[int, OpenEpisode | None]  # By slot. None has ended.


@dataclass(slots=True)
class _Piece:
    start: OpenEpisode
    row_bytes: int
    trimmer: RowTrimmer
    rows: bytearray = field(default_factory=bytearray)
    end: End | None = None

    @property
    def count(self) -> int:
        return len(self.rows) // self.row_bytes


class BatchBuilder:
    """Collects spool records by stream and player. Each episode's rows come together, however they were interleaved."""

    def __init__(self, opened: Mapping[int, OpenEpisode], cursor: Position, rng: random.Random) -> None:
        self.cursor = cursor
        self.changes: Changes = {}
        self.faults: Counter[str] = Counter()
        self.exhausted = False
        self._opened, self._rng = opened, rng
        self._growing: dict[int, _Piece] = {}
        self._pieces: list[_Piece] = []
        self._streams: dict[bytes, tuple[Stream, RowCodec, RowTrimmer]] = {}

    @property
    def empty(self) -> bool:
        return not self._pieces

    @property
    def players(self) -> list[bytes]:
        return sorted({piece.start.begin.player for piece in self._pieces})

    def take(self, records: Iterable[SpoolRecord], bytes_max: int) -> None:
        """Consume records until about `bytes_max` of them hold something to send."""
        growing, record = self._growing, None
        for record in records:
            kind, slot, payload, _, _ = record
            try:
                if kind == ROWS and (piece := growing.get(slot)) is not None:
                    payload = piece.trimmer.pad(payload)
                    piece.rows += payload
                elif kind == ROWS and (episode := self._episode(slot)) is not None:
                    payload = self._layout(episode.begin.stream)[2].pad(payload)
                    self._piece(slot, episode).rows += payload
                else:
                    self._apply(kind, slot, payload)
            except MalformedError:
                self._apply(DAMAGED, slot, b"")
            if kind != BLANK and self._pieces:
                bytes_max -= HEAD.size + len(payload)
                if bytes_max <= 0:
                    break
        else:
            self.exhausted = True
        if record is not None:
            self.cursor = record.segment, record.end
        for slot in list(growing):
            self._pause(slot)

    def batches(self) -> Iterator[tuple[bytes, Batch]]:
        """Each batch, with its player's id."""
        groups: dict[tuple[bytes, int, bytes], list[_Piece]] = {}
        for piece in self._pieces:
            begin = piece.start.begin
            groups.setdefault((begin.player, begin.schema_version, begin.stream), []).append(piece)
        contexts = {piece.start.begin.context for piece in self._pieces}
        decoded = {context: decode(context, Context) for context in contexts}
        for (player, schema_version, encoded), pieces in groups.items():
            stream, codec, _ = self._streams[encoded]
            segments = [_segment(piece, decoded[piece.start.begin.context]) for piece in pieces]
            yield player, Batch(stream, schema_version, codec.unpack(b"".join(p.rows for p in pieces)), segments)

    def _apply(self, kind: int, slot: int, payload: bytes) -> None:
        if kind == BEGIN:
            begin = decode(payload, Begin)
            decode(begin.context, Context)
            self._layout(begin.stream)
            self._pause(slot)
            self.changes[slot] = OpenEpisode(begin)
        elif kind == SESSION:
            for slot in self._open_slots():
                self._end(slot, End("abandoned", {}, {}))
        elif kind == DAMAGED:
            self.faults["spool_damaged"] += 1
            for slot in self._open_slots():  # Any of them may have lost rows.
                begin = cast(OpenEpisode, self._pause(slot)).begin
                self._end(slot, End("truncated", {}, {}))
                self.changes[slot] = OpenEpisode(replace(begin, episode=self._rng.randbytes(16)))
        elif kind != BLANK:
            self._continue(kind, slot, payload)

    def _continue(self, kind: int, slot: int, payload: bytes) -> None:
        episode = self._pause(slot) if kind == CONTEXT else self._episode(slot)
        if episode is None:
            self.faults["spool_orphaned"] += 1
        elif kind == CONTEXT:
            decode(payload, Context)
            self.changes[slot] = OpenEpisode(replace(episode.begin, context=payload), episode.offset)
        elif kind == END and (end := decode(payload, End)).end in get_args(batch.End):
            self._end(slot, end, if_any_rows=end.end == "abandoned" and not end.outcome)
        elif kind == ROW_END:
            self._end(slot, _row_end(self._layout(episode.begin.stream)[0], payload))
        else:
            raise MalformedError("the record fits no episode")

    def _end(self, slot: int, end: End, if_any_rows: bool = True) -> None:
        episode = cast(OpenEpisode, self._episode(slot))
        if not if_any_rows or episode.offset or slot in self._growing:
            self._piece(slot, episode).end = end
        self._growing.pop(slot, None)
        if slot in self._opened:
            self.changes[slot] = None
        else:
            del self.changes[slot]

    def _episode(self, slot: int) -> OpenEpisode | None:
        return self.changes.get(slot, self._opened.get(slot))

    def _open_slots(self) -> list[int]:
        return [slot for slot in {**self._opened, **self.changes} if self._episode(slot)]

    def _piece(self, slot: int, episode: OpenEpisode) -> _Piece:
        if slot not in self._growing:
            _, codec, trimmer = self._layout(episode.begin.stream)
            self._growing[slot] = _Piece(episode, codec.size, trimmer)
            self._pieces.append(self._growing[slot])
        return self._growing[slot]

    def _pause(self, slot: int) -> OpenEpisode | None:
        """Close the episode's piece, so that its next rows start another."""
        if (piece := self._growing.pop(slot, None)) is not None:
            self.changes[slot] = OpenEpisode(piece.start.begin, piece.start.offset + piece.count)
        return self._episode(slot)

    def _layout(self, encoded: bytes) -> tuple[Stream, RowCodec, RowTrimmer]:
        if encoded not in self._streams:
            stream = decode(encoded, Stream)
            self._streams[encoded] = stream, RowCodec(stream.fields), RowTrimmer(stream.fields)
        return self._streams[encoded]


def _row_end(stream: Stream, payload: bytes) -> End:
    fields = (*stream.fields, *stream.outcome)
    stops = list(accumulate(each.size for each in fields))
    if len(payload) != stops[-1] + len(fields) + 1:
        raise MalformedError("the ending does not fit its stream")
    end = End("terminated" if payload[-1] else "truncated", {}, {})
    for place, (each, stop, counts) in enumerate(zip(fields, stops, payload[stops[-1] : -1], strict=True)):
        if counts:
            values = end.final if place < len(stream.fields) else end.outcome
            values[each.name] = trimmed(each, payload[stop - each.size : stop])
    return end


def _segment(piece: _Piece, context: Context) -> Segment:
    start, end = piece.start, piece.end
    if end is None:
        return Segment(start.begin.episode, start.offset, piece.count, context)
    ending = cast(batch.End, end.end)
    return Segment(start.begin.episode, start.offset, piece.count, context, ending, end.final, end.outcome)
