"""Picks what to erase from the spool for a player who is to be forgotten.

An episode that is still being played keeps its beginning, which holds no sample, and goes on under a new id.
"""

import random
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from peerloom.node.sidecar.batch_builder import Changes
from peerloom.node.spool.outside import OpenEpisode, player_of
from peerloom.node.spool.privacy import ErasureRequest
from peerloom.node.spool.reader import DAMAGED, START, Span, SpoolReader, SpoolRecord
from peerloom.node.spool.records import (
    BEGIN,
    BLANK,
    CONTEXT,
    END,
    MAGIC,
    ROW_END,
    SESSION,
    Position,
    segment_names,
)

_SPAN_BYTES_MAX = 2**22  # A span becomes one record, which the reader must accept.


def start_of_run(spool: SpoolReader, folder: Path, recording: bool) -> Position:
    """The place in the spool after all play from earlier runs. A game that is `recording` has begun a session."""
    if not recording:
        return spool.newest(), 2**62
    for name in reversed(segment_names(folder)):
        record = next(spool.records((name, len(MAGIC))), None)
        if record is not None and record.kind == SESSION:
            return record.segment, 0
    return START


def plan_erasure(
    erasure: ErasureRequest, opened: Mapping[int, OpenEpisode], records: Iterable[SpoolRecord], rng: random.Random
) -> tuple[list[Span], Changes]:
    """The spans to blank, and the changes to the open episodes. Planning again after a crash gives the rest."""
    theirs = {slot for slot, episode in opened.items() if erasure.player in (None, episode.begin.player)}
    others = opened.keys() - theirs
    changes: Changes = {
        slot: OpenEpisode(replace(opened[slot].begin, episode=rng.randbytes(16))) for slot in sorted(theirs)
    }
    spans: list[Span] = []
    beginnings: dict[int, list[Span]] = {}  # Of the player's episodes that have not ended.
    for record in records:
        kind, slot, payload, segment, end = record
        if erasure.until is not None and (segment, end) > erasure.until:
            break
        if kind == BEGIN and erasure.player not in (None, player_of(record)):
            others.add(slot)
        if kind == SESSION or (slot in others and kind != DAMAGED):
            continue
        if kind in (BEGIN, CONTEXT):
            beginnings.setdefault(slot, []).append(record.span)
        elif kind == DAMAGED and erasure.player is not None:
            continue  # Blanked, it would hide a gap in another player's episode. It is never sent.
        elif kind != BLANK or payload.strip(b"\0"):
            _add(spans, record.span)
        if kind in (END, ROW_END):
            spans += beginnings.pop(slot, [])
            if slot in theirs:
                changes[slot] = None
    return spans, changes


def _add(spans: list[Span], span: Span) -> None:
    segment, start, end = span
    if spans and spans[-1][0] == segment and spans[-1][2] == start and end - spans[-1][1] <= _SPAN_BYTES_MAX:
        start = spans.pop()[1]
    spans.append((segment, start, end))
