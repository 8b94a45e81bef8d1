"""Turns shards into examples, which are the same in whatever order the shards arrive.

An example may need more than its own sample: the steps before it for `history`, the episode's ending for an outcome,
and every later reward for a return. It comes from the shard that brings the last of these, and so exactly once.
At an episode's start, the first step stands in for those before it. A quarantined sample earns no reward.

A sample that `where` or `bots` does not pick gives no example, but still counts in the history and returns of others.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from peerloom.datavault.batch import Batch, End, Segment
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.schema import RowCodec, default_of
from peerloom.trainer.data.examples import RETURN, Array, Examples, joined, source_of

CHUNK_BYTES = 16 * 2**20
SHARDS_OPEN_MAX = 4
PICKED = "_picked"  # A column that says whether a sample gives an example.


class _Place(NamedTuple):
    """Where a segment lies in the catalog and in its episode."""

    seq: int
    offset: int
    rows: int
    end: End | None

    @property
    def stop(self) -> int:
        return self.offset + self.rows


class _Part(NamedTuple):
    """One segment's samples."""

    source: int
    segment: Segment
    columns: Mapping[str, Array]


class ExampleReader:
    """Reads the examples of today's dataset, or of one version, a shard at a time."""

    def __init__(self, examples: Examples, catalog: Catalog, version: str | None = None) -> None:
        self._examples, self._catalog, self._version = examples, catalog, version
        spec, stream = examples.spec, examples.stream
        self._spec = spec
        wanted = spec.targets if spec.task_entry.target == "outcome" else (spec.reward,)
        self._outcomes = [field for field in stream.outcome if field.name in (*wanted, spec.split_by)]
        self._codec = RowCodec(stream.outcome)
        self._where = None
        if spec.where is not None:
            from peerloom.datavault.sql import SampleFilter  # DuckDB is slow to load.

            self._where = SampleFilter(stream, spec.where, for_training=True)
        self._needs_ending = bool(spec.reward or self._outcomes or (self._where and self._where.needs_ending))
        self._sums_rewards = bool(spec.reward) and all(field.name != spec.reward for field in self._outcomes)
        self._open: dict[int, dict[bytes, dict[_Place, _Part]]] = {}
        self._recorded: dict[int, dict[bytes, list[Segment]]] = {}

    def listing(self, after: int = 0) -> list[tuple[int, bytes]]:
        """Each shard's number and CID."""
        return [(seq, cid) for seq, cid, _ in self._catalog.listing(self._spec.stream, after, self._version)]

    def read(self, seq: int) -> Iterator[Array]:
        """The examples that this shard completes, in arrays of bounded size."""
        dtype = self._examples.dtype
        if self._needs_ending or self._spec.window > 1:
            try:
                arrays = (rows for id, own in self._parts(seq).items() for rows in self._episode(seq, id, own))
                for run in batches(arrays, lambda rows: rows.nbytes, count=None, size=CHUNK_BYTES):
                    yield joined(run, dtype)
            finally:
                self._open.clear()
                self._recorded.clear()
        elif entry := self._catalog.entry(seq, self._version):
            batch = entry.batch
            rows = self._examples.fill(np.empty(batch.rows, dtype), source_of(entry.cid), batch.segments, batch.columns)
            yield rows if (picked := self._picked(batch)).all() else rows.compress(picked)

    def read_training(self, seq: int) -> Iterator[Array]:
        """As `read`, without the examples that are held out."""
        return (rows.compress(~self._examples.is_held_out(rows)) for rows in self.read(seq))

    def pinned(self) -> set[bytes]:
        """The shards of the model's benchmark, which nothing trains on."""
        benchmark = self._spec.benchmark
        return {cid for _, cid, _ in self._catalog.listing(self._spec.stream, 0, benchmark)} if benchmark else set()

    def _picked(self, batch: Batch) -> Array:
        wanted = [self._spec.learns_from_bots or not segment.context.bot for segment in batch.segments]
        picked = np.array(wanted, bool).repeat([segment.rows for segment in batch.segments])
        return picked & self._where.mask(batch, self._catalog, self._version) if self._where else picked

    def _parts(self, seq: int) -> dict[bytes, dict[_Place, _Part]]:
        if seq not in self._open:
            if len(self._open) >= SHARDS_OPEN_MAX:
                del self._open[next(iter(self._open))]
            parts: dict[bytes, dict[_Place, _Part]] = defaultdict(dict)
            if entry := self._catalog.entry(seq, self._version):
                source, whole = source_of(entry.cid), entry.batch.columns | {PICKED: self._picked(entry.batch)}
                for segment, span in entry.batch.spans():
                    columns = {name: column[span] for name, column in whole.items()}
                    place = _Place(seq, segment.offset, segment.rows, segment.end)
                    parts[segment.episode][place] = _Part(source, segment, columns)
            self._open[seq] = parts
        return self._open[seq]

    def _episode(self, seq: int, episode: bytes, own: Mapping[_Place, _Part]) -> Iterator[Array]:
        """The examples that one shard's parts of an episode complete."""

        def find(place: _Place) -> _Part | None:
            """None if the shard has just been removed."""
            return (own if place.seq == seq else self._parts(place.seq).get(episode, {})).get(place)

        places = list(own)
        if not places[-1].end or sum(place.rows for place in places) != places[-1].stop:
            known = self._catalog.segments(self._spec.stream, episode, self._version)
            places = [_Place(*segment) for segment in known if segment[0] <= seq]
        now = self._complete_from(episode, places)
        earlier = self._complete_from(episode, [place for place in places if place.seq < seq])
        new = {place: range(first, earlier.get(place, place.stop)) for place, first in now.items()}
        if not (new := {place: offsets for place, offsets in new.items() if offsets}):
            return
        outcome: dict[str, Array] = {}
        if self._outcomes:
            ending = find(next(place for place in places if place.end))
            if ending is None or len(outcome := self._outcome(ending.segment)) < len(self._outcomes):
                return
        ends_at = {place.stop: place for place in places if place.rows}
        later_return, later_offset, first = 0.0, 0, min(place.offset for place in new)
        for place in reversed(ends_at.values()):
            if not (place in new or (self._sums_rewards and place.offset >= first)):
                continue
            if (part := find(place)) is None:
                return
            values = dict(part.columns)
            values |= {name: np.broadcast_to(value, (place.rows, *value.shape)) for name, value in outcome.items()}
            if self._sums_rewards:
                later_return *= self._spec.discount ** max(0, later_offset - place.stop)
                values[RETURN] = self._returns(part, later_return)
                later_return, later_offset = float(values[RETURN][0]), place.offset
            elif self._spec.reward:
                values[RETURN] = values[self._spec.reward]
            if place in new and values[PICKED].any():
                before, offset = list[_Part](), place.offset
                while offset > place.offset - self._spec.window + 1 and offset in ends_at:
                    if (previous := find(ends_at[offset])) is None:
                        break
                    before.insert(0, previous)
                    offset = previous.segment.offset
                yield from self._rows(part, values, before, new[place])

    def _complete_from(self, episode: bytes, places: Sequence[_Place]) -> dict[_Place, int]:
        """For each segment, the offset from which its examples need nothing beyond `places`, which are in order."""
        if self._needs_ending and not any(place.end for place in places):
            return {}
        returns_from = self._returns_from(episode, places) if self._sums_rewards else 0
        complete, history_from, stop = {}, 0, 0
        for place in places:
            if place.offset > stop:
                history_from = place.offset + self._spec.window - 1
            stop = place.stop
            complete[place] = min(max(place.offset, history_from, returns_from), stop)
        return complete

    def _returns_from(self, episode: bytes, places: Sequence[_Place]) -> int:
        """The offset after which no reward is still to come."""
        for later, earlier in itertools.pairwise(reversed(places)):
            if earlier.stop < later.offset and not self._was_quarantined(episode, earlier, later):
                return later.offset
        return 0

    def _was_quarantined(self, episode: bytes, earlier: _Place, later: _Place) -> bool:
        """Whether the samples between two segments arrived in their shards, so that no other shard will bring them."""
        covered = earlier.stop
        for seq in (earlier.seq, later.seq):
            if seq not in self._recorded:
                self._recorded[seq] = defaultdict(list)
                for segment in self._catalog.recorded(seq, self._version):
                    self._recorded[seq][segment.episode].append(segment)
            for segment in self._recorded[seq][episode]:
                if segment.offset <= covered:
                    covered = max(covered, segment.offset + segment.rows)
        return covered >= later.offset

    def _outcome(self, ending: Segment) -> dict[str, Array]:
        given = self._codec.unpack_some(ending.outcome)
        defaults = [field for field in self._outcomes if field.default is not None and ending.end != "abandoned"]
        found = {field.name: default_of(field) for field in defaults} | given
        return {field.name: found[field.name] for field in self._outcomes if field.name in found}

    def _returns(self, part: _Part, later: float) -> Array:
        rewards, discount = part.columns[self._spec.reward or ""][::-1].tolist(), self._spec.discount
        sums = itertools.accumulate(rewards, lambda total, reward: reward + discount * total, initial=later)
        return np.array(list(sums)[:0:-1]).clip(-1e30, 1e30)

    def _rows(
        self, part: _Part, values: Mapping[str, Array], before: Sequence[_Part], offsets: range
    ) -> Iterator[Array]:
        examples, window, segment = self._examples, self._spec.window, part.segment
        known = min(window - 1, sum(each.segment.rows for each in before))
        skipped = 0 if known == segment.offset else window - 1 - known
        run = {
            field.name: np.concatenate(
                [*(each.columns[field.name][-known:] for each in before), part.columns[field.name]]
            )[-(known + segment.rows) :]
            for field in (examples.inputs if window > 1 else ())
        }
        size = max(1, CHUNK_BYTES // examples.dtype.itemsize)
        last = offsets.stop - segment.offset
        for start in range(max(skipped, offsets.start - segment.offset), last, size):
            stop = min(start + size, last)
            rows = np.empty(stop - start, examples.dtype)
            steps = (np.arange(start, stop)[:, None] + np.arange(known - window + 1, known + 1)).clip(0)
            for name, column in run.items():
                rows[name] = column[steps]
            cut = {name: value[start:stop] for name, value in values.items()}
            examples.fill(rows, part.source, [Segment(segment.episode, segment.offset + start, len(rows))], cut)
            yield rows if cut[PICKED].all() else rows.compress(cut[PICKED])
