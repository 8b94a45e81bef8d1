"""Judges a shard that has just been opened, and enters its segments in the index.

A sample is a duplicate when the current dataset already has its episode and offset. Equal content alone proves
nothing, since honest players make the same moves; a stream can ask for that test with `drop_replays`.
"""

import bisect
from collections import Counter
from collections.abc import Collection

import numpy as np
import xxhash

from peerloom.datavault.batch import Batch, Context, Cut, Segment
from peerloom.datavault.datasets.cleaning import Cleaning, cleaned, cuts_of, fit_rows, unfit_values, upgraded
from peerloom.datavault.datasets.index import CatalogIndex
from peerloom.datavault.schema import Stream
from peerloom.netflow.base.wire import Message, decode, encode

GAPS_MAX = 50_000  # Of unfit samples in one shard. Each gap costs a row of the index and some bytes of a version.

_CURRENT = "FROM pieces JOIN shards ON shards.id = shard WHERE episode = {} AND +stream = ? AND working"


class FragmentedError(Exception):
    """So many scattered samples are unfit that the shard is quarantined whole."""


class StoredEnding(Message, array_like=True):
    context: Context
    outcome: dict[str, bytes]


class _Known:
    """The offsets of one episode that the dataset has, as sorted ranges that do not overlap."""

    def __init__(self, pieces: list[tuple[int, int, str | None]]) -> None:
        self.ended = any(end for _, _, end in pieces)
        self._ranges = [(start, stop) for start, stop, _ in pieces if stop > start]

    def claim(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Add a range, and return those parts of it that were known."""
        if stop == start:
            return []
        first = bisect.bisect_right(self._ranges, start, key=lambda known: known[1])
        last = bisect.bisect_left(self._ranges, stop, key=lambda known: known[0])
        touched = self._ranges[first:last]
        self._ranges[first:last] = [
            (min(start, touched[0][0]), max(stop, touched[-1][1])) if touched else (start, stop)
        ]
        return [(max(low, start), min(high, stop)) for low, high in touched]


def take_in(index: CatalogIndex, shard: int, opened: Batch, stream: Stream) -> None:
    """Index a shard that reads as `stream`. It joins the current dataset, unless a version has left it out."""
    batch = upgraded(opened, stream)
    named, verdict = index.rows("SELECT named, cleaning FROM shards WHERE id = ?", shard)[0]
    if named:
        cleaning = decode(verdict, Cleaning)
        _replays(index, batch)
        kept = cleaned(opened, cleaning)
    else:
        current = _current(index, stream, {segment.episode for segment in batch.segments})
        cleaning = _judge(index, batch, [field.name for field in opened.stream.fields], current)
        kept = cleaned(opened, cleaning)
        new = len({segment.episode for segment in kept.segments} - current)
        index.execute(
            "UPDATE shards SET stream = ?, samples = ?, episodes = ?, cleaning = ? WHERE id = ?",
            (stream.name, kept.rows, new, encode(cleaning), shard),
        )
    index.connection.executemany(
        "INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?)",
        [(shard, number, *_piece(segment)) for number, segment in enumerate(kept.segments)],
    )
    index.connection.executemany(
        "INSERT INTO drops VALUES (?, ?, ?)", [(shard, *drop) for drop in cleaning.dropped.items()]
    )
    index.execute("UPDATE shards SET state = 'indexed', seq = ? WHERE id = ?", (index.next_seq(), shard))
    index.enter(shard)


def _current(index: CatalogIndex, stream: Stream, episodes: Collection[bytes]) -> set[bytes]:
    """Those of the episodes that the current dataset has a part of."""
    listed = "(VALUES (NULL)" + ", (?)" * len(episodes) + ")"
    query = f"SELECT column1 FROM {listed} WHERE EXISTS (SELECT 1 {_CURRENT.format('column1')})"
    return {episode for (episode,) in index.rows(query, *episodes, stream.name)}


def _piece(segment: Segment) -> tuple[object, ...]:
    ending = segment.end and encode(StoredEnding(segment.context, segment.outcome))
    return segment.episode, segment.offset, segment.offset + segment.rows, segment.end, ending


def _judge(index: CatalogIndex, batch: Batch, recorded: list[str], current: set[bytes]) -> Cleaning:
    dropped: Counter[str] = Counter()
    fit = fit_rows(batch, recorded, dropped)
    if np.count_nonzero(fit[:-1] & ~fit[1:]) > GAPS_MAX:
        raise FragmentedError(f"its unfit samples lie in more than {GAPS_MAX:,} places")
    replays = _replays(index, batch)
    struck = tuple(unfit_values(batch))
    dropped["unfit_ending"] = len({number for number, _, _ in struck})
    whole = [Cut(number, 0, segment.rows, segment.end is not None) for number, segment in enumerate(batch.segments)]
    counts = Counter(segment.episode for segment in batch.segments)
    # An episode's only segment, all fit and new, can overlap nothing. Most are like that.
    plain = {each.episode for each in batch.segments if each.rows and counts[each.episode] == 1} if fit.all() else set()
    plain -= current | replays
    if len(plain) == len(batch.segments):
        return Cleaning(None, struck, dict(+dropped))
    cuts: list[Cut] = []
    firsts: dict[bytes, int] = {}
    for segment in batch.segments:
        firsts[segment.episode] = min(segment.offset, firsts.get(segment.episode, segment.offset))
    query = f"SELECT start, stop, end {_CURRENT.format('?')} AND stop >= ? ORDER BY stop"
    known = {
        id: _Known(index.rows(query, id, batch.stream.name, first) if id in current else [])
        for id, first in firsts.items()
        if id not in plain
    }
    for number, (segment, span) in enumerate(batch.spans()):
        if segment.episode in plain:
            cuts.append(whole[number])
            continue
        keep, episode = fit[span], known[segment.episode]
        if segment.episode in replays:
            dropped["replayed"] += int(keep.sum())
            continue
        for start, stop in episode.claim(segment.offset, segment.offset + segment.rows):
            overlap = keep[start - segment.offset : stop - segment.offset]
            dropped["duplicate"] += int(overlap.sum())
            overlap[:] = False
        cuts += cuts_of(number, keep, segment.end is not None and not episode.ended)
        episode.ended |= segment.end is not None
    return Cleaning(None if cuts == whole else tuple(cuts), struck, dict(+dropped))


def _replays(index: CatalogIndex, batch: Batch) -> set[bytes]:
    """The episodes whose first `drop_replays` samples equal those of another in the current dataset.

    An opening's digest is a sum over its samples, so it does not matter how shards cut it or in what order they come.
    """
    length = batch.stream.drop_replays
    if length is None:
        return set()
    fields = [field for field in batch.stream.fields if field.dtype not in ("timestamp", "identifier")]
    here = {segment.episode for segment in batch.segments}
    replays = set()
    for segment, span in batch.spans():
        stored = index.rows("SELECT samples, digest, replay FROM openings WHERE episode = ?", segment.episode)
        samples, digest, replay = stored[0] if stored else (0, 0, False)
        offsets = range(segment.offset, min(segment.offset + segment.rows, length))
        if samples < length and offsets:
            for row, offset in enumerate(offsets, start=span.start):
                values = b"".join(batch.columns[field.name][row : row + 1].tobytes() for field in fields)
                digest = (digest + xxhash.xxh3_64_intdigest(batch.stream.name.encode() + values, offset)) % 2**63
            samples += len(offsets)
            if samples == length:
                twins = index.rows("SELECT episode FROM openings WHERE digest = ? AND replay = 0", digest)
                replay = any(twin in here or _current(index, batch.stream, [twin]) for (twin,) in twins)
            index.execute("REPLACE INTO openings VALUES (?, ?, ?, ?)", (segment.episode, samples, digest, replay))
        if replay:
            replays.add(segment.episode)
    return replays
