"""Turns shards into examples, which are the same in whatever order the shards arrive.

An example comes from the shard that brings the last of what it needs (`completeness.py`), and so exactly once.
At an episode's start, the first step stands in for those before it. A quarantined sample earns no reward.

A sample that `where` or `bots` does not pick gives no example, but still counts in the history and returns of others.
With `memory` it stays in its sequence, marked as not picked.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.schema import RowCodec, default_of
from peerloom.trainer.data.completeness import Completeness, Place
from peerloom.trainer.data.examples import OFFSET, PICKED, RETURN, Array, Examples, joined, source_of
from peerloom.trainer.data.list_fields import padded_columns
from peerloom.trainer.data.sequences import sequence_edges

CHUNK_BYTES = 16 * 2**20
SHARDS_OPEN_MAX = 4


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
        self._open: dict[int, dict[bytes, dict[Place, _Part]]] = {}
        self._completeness = Completeness(
            examples, catalog, version, needs_ending=self._needs_ending, sums_rewards=self._sums_rewards
        )

    def listing(self, after: int = 0) -> list[tuple[int, bytes]]:
        """Each shard's number and CID."""
        return [(seq, cid) for seq, cid, _ in self._catalog.listing(self._spec.stream, after, self._version)]

    def read(self, seq: int) -> Iterator[Array]:
        """The examples that this shard completes, in arrays of bounded size that split no sequence."""
        examples, dtype = self._examples, self._examples.dtype
        if self._needs_ending or examples.lookback or examples.sequence_length:
            try:
                episodes = (self._episode(seq, id, own) for id, own in self._parts(seq).items())
                arrays = (rows for pieces in episodes for rows in self._picked_rows(pieces))
                for run in batches(arrays, lambda rows: rows.nbytes, count=None, size=CHUNK_BYTES):
                    yield joined(run, dtype)
            finally:
                self._open.clear()
                self._completeness.forget()
        elif entry := self._catalog.entry(seq, self._version):
            batch = entry.batch
            rows = self._examples.fill(np.empty(batch.rows, dtype), source_of(entry.cid), batch.segments, batch.columns)
            yield rows if (picked := self._picked(batch)).all() else rows.compress(picked)

    def read_training(self, seq: int) -> Iterator[Array]:
        """As `read`, without the examples that are held out."""
        return (rows.compress(~self._examples.is_held_out(rows)) for rows in self.read(seq))

    def cut_after(self, rows: Array, count: int) -> int:
        """Where rows that `read` gave may be cut: after `count` of them, or at the next end of a sequence."""
        length = self._examples.sequence_length
        if not length or count >= len(rows):
            return count
        return count - 1 + int(sequence_edges(rows[count - 1 : count + length], length)[1])

    def pinned(self) -> set[bytes]:
        """The shards of the model's benchmark, which nothing trains on."""
        benchmark = self._spec.benchmark
        return {cid for _, cid, _ in self._catalog.listing(self._spec.stream, 0, benchmark)} if benchmark else set()

    def _picked(self, batch: Batch) -> Array:
        takes_bots = self._spec.learns_from_bots
        wanted = [takes_bots or not segment.context.bot for segment in batch.segments]
        picked = np.array(wanted, bool).repeat([segment.rows for segment in batch.segments])
        return picked & self._where.mask(batch, self._catalog, self._version) if self._where else picked

    def _picked_rows(self, pieces: Iterator[tuple[Array, Array]]) -> Iterator[Array]:
        """Of an episode's examples, those that are picked, or with `memory` each sequence that has any."""
        length = self._examples.sequence_length
        if not length:
            yield from (rows if picked.all() else rows.compress(picked) for rows, picked in pieces)
            return
        for _, same in itertools.groupby((rows for rows, _ in pieces), lambda rows: rows[OFFSET][0] // length):
            sequence = joined(sorted(same, key=lambda rows: rows[OFFSET][0]), self._examples.dtype)
            if sequence[PICKED].any():
                yield sequence

    def _parts(self, seq: int) -> dict[bytes, dict[Place, _Part]]:
        if seq not in self._open:
            if len(self._open) >= SHARDS_OPEN_MAX:
                del self._open[next(iter(self._open))]
            parts: dict[bytes, dict[Place, _Part]] = defaultdict(dict)
            if entry := self._catalog.entry(seq, self._version):
                source = source_of(entry.cid)
                whole = padded_columns(entry.batch.columns) | {PICKED: self._picked(entry.batch)}
                for segment, span in entry.batch.spans():
                    columns = {name: column[span] for name, column in whole.items()}
                    place = Place(seq, segment.offset, segment.rows, segment.end)
                    parts[segment.episode][place] = _Part(source, segment, columns)
            self._open[seq] = parts
        return self._open[seq]

    def _episode(self, seq: int, episode: bytes, own: Mapping[Place, _Part]) -> Iterator[tuple[Array, Array]]:
        """The examples that one shard's parts of an episode complete, from its end back, and which are picked."""

        def find(place: Place) -> _Part | None:
            """None if the shard has just been removed."""
            return (own if place.seq == seq else self._parts(place.seq).get(episode, {})).get(place)

        places = list(own)
        if not places[-1].end or sum(place.rows for place in places) != places[-1].stop:
            known = self._catalog.segments(self._spec.stream, episode, self._version)
            places = [Place(*segment) for segment in known if segment[0] <= seq]
        if not (new := self._completeness.new_offsets(episode, places, seq)):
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
            if place in new and (self._examples.sequence_length or values[PICKED].any()):
                before, offset = list[_Part](), place.offset
                while offset > place.offset - self._examples.lookback and offset in ends_at:
                    if (previous := find(ends_at[offset])) is None:
                        break
                    before.insert(0, previous)
                    offset = previous.segment.offset
                for offsets in reversed(new[place]):
                    yield from self._rows(part, values, before, offsets)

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
    ) -> Iterator[tuple[Array, Array]]:
        examples, window, segment = self._examples, self._spec.window, part.segment
        known = min(examples.lookback, sum(each.segment.rows for each in before))
        skipped = 0 if known == segment.offset else examples.lookback - known

        def column(name: str, steps: Array) -> Array:
            """A field at these steps from the segment's start. The earliest known step stands in for those before."""
            own = part.columns[name]
            if steps.min() >= 0:
                return own[steps]
            earlier = [each.columns[name][-known:] for each in before]
            whole = np.concatenate([*earlier, own[: max(steps.max(), 0) + 1]])
            return whole.take((steps + sum(map(len, earlier))).clip(0), axis=0)

        size = max(1, CHUNK_BYTES // examples.dtype.itemsize)
        last = offsets.stop - segment.offset
        for start in range(max(skipped, offsets.start - segment.offset), last, size):
            stop = min(start + size, last)
            rows, steps = np.empty(stop - start, examples.dtype), np.arange(start, stop)
            steps = steps[:, None] + np.arange(1 - window, 1) if window > 1 else steps
            cut = {name: value[start:stop] for name, value in values.items()}
            for field in examples.inputs:
                if target := examples.fed_back.get(field.name):
                    rows[field.name] = column(target, steps - 1)
                    rows[field.name][steps + segment.offset <= 0] = 0
                    cut[field.name] = rows[field.name]
                elif window > 1:
                    rows[field.name] = column(field.name, steps)
            examples.fill(rows, part.source, [Segment(segment.episode, segment.offset + start, len(rows))], cut)
            yield rows, cut[PICKED]
