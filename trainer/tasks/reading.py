"""Turns shards into examples.

A window of history never crosses an episode's edge. At the start, the first step stands in for those before it,
and after a gap the rows whose history is unknown are left out. A task that needs an episode's ending gets all of
the episode's rows from the shard that brings the ending.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from peerloom.datavault.batch import Segment
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import RowCodec, default_of
from peerloom.trainer.tasks.examples import RETURN, Array, Examples, joined, source_of

CHUNK_BYTES = 16 * 2**20
SHARDS_OPEN_MAX = 4


class _Part(NamedTuple):
    """One segment, with the shard that holds it."""

    seq: int
    source: int
    segment: Segment
    columns: Mapping[str, Array]


class Reader:
    """Reads the examples of today's dataset, or of one version, a shard at a time."""

    def __init__(self, examples: Examples, catalog: Catalog, version: str | None = None) -> None:
        self._examples, self._catalog, self._version = examples, catalog, version
        spec, stream = examples.spec, examples.stream
        self._spec = spec
        wanted = spec.targets if spec.task == "prediction" else (spec.reward,)
        self._outcomes = [field for field in stream.outcome if field.name in wanted]
        self._codec = RowCodec(stream.outcome)
        self._needs_ending = spec.task in ("prediction", "reward")
        self._open: dict[int, dict[bytes, list[_Part]]] = {}

    def listing(self, after: int = 0) -> list[tuple[int, bytes]]:
        """Each shard's number and CID."""
        return [(seq, cid) for seq, cid, _ in self._catalog.listing(self._spec.stream, after, self._version)]

    def read(self, seq: int) -> Iterator[Array]:
        """The examples that this shard completes, in arrays of bounded size."""
        dtype = self._examples.dtype
        if self._needs_ending or self._spec.window > 1:
            try:
                episodes = self._parts(seq).values()
                yield from _chunks((rows for own in episodes for rows in self._episode(own)), dtype)
            finally:
                self._open.clear()
        elif entry := self._catalog.entry(seq, self._version):
            batch = entry.batch
            rows = self._examples.fill(np.empty(batch.rows, dtype), source_of(entry.cid), batch.segments, batch.columns)
            wanted = [self._wants(segment) for segment in batch.segments]
            yield rows if all(wanted) else rows.compress(np.repeat(wanted, [each.rows for each in batch.segments]))

    def read_training(self, seq: int) -> Iterator[Array]:
        """The same, less those that are held out."""
        return (rows.compress(~self._examples.is_held_out(rows)) for rows in self.read(seq))

    def pinned(self) -> set[bytes]:
        """The shards of the model's benchmark, which nothing trains on."""
        benchmark = self._spec.benchmark
        return {cid for _, cid, _ in self._catalog.listing(self._spec.stream, 0, benchmark)} if benchmark else set()

    def _wants(self, segment: Segment) -> bool:
        return self._spec.learns_from_bots or not segment.context.bot

    def _parts(self, seq: int) -> dict[bytes, list[_Part]]:
        if seq not in self._open:
            if len(self._open) >= SHARDS_OPEN_MAX:
                del self._open[next(iter(self._open))]
            self._open[seq] = defaultdict(list)
            if entry := self._catalog.entry(seq, self._version):
                source, whole = source_of(entry.cid), entry.batch.columns
                for segment, span in entry.batch.spans():
                    columns = {name: column[span] for name, column in whole.items()}
                    self._open[seq][segment.episode].append(_Part(seq, source, segment, columns))
        return self._open[seq]

    def _episode(self, own: list[_Part]) -> Iterator[Array]:
        """The examples that one shard's parts of an episode complete."""
        seq, episode, last = own[0].seq, own[0].segment.episode, own[-1].segment
        segments = [(seq, part.segment.offset, part.segment.rows, part.segment.end) for part in own]
        from_the_start = sum(part.segment.rows for part in own) == last.offset + last.rows
        if not from_the_start or (self._needs_ending and not last.end):
            known = self._catalog.segments(self._spec.stream, episode, self._version)
            segments = [segment for segment in known if segment[0] <= seq]
        ends_at = {offset + rows: (at, offset, rows) for at, offset, rows, _ in segments if rows}

        def find(at: int, offset: int, rows: int) -> _Part | None:
            parts = own if at == seq else self._parts(at).get(episode, ())
            return next((part for part in parts if (part.segment.offset, part.segment.rows) == (offset, rows)), None)

        ending, outcome = None, {}
        if self._needs_ending:
            ending = next((find(*segment[:3]) for segment in segments if segment[3]), None)
            outcome = self._outcome(ending.segment) if ending else {}
            if ending is None or len(outcome) < len(self._outcomes):
                return
        later_return, by_step = 0.0, self._spec.task == "reward" and not self._outcomes
        for _, (at, offset, rows) in sorted(ends_at.items(), reverse=True):
            is_new = at == seq or (ending is not None and ending.seq == seq)
            if not (is_new or by_step) or (part := find(at, offset, rows)) is None:
                continue
            values = dict(part.columns)
            for name, value in outcome.items():
                values[RETURN if name == self._spec.reward else name] = np.broadcast_to(value, (rows, *value.shape))
            if by_step:
                values[RETURN] = self._returns(part, later_return)
                later_return = float(values[RETURN][0])
            if is_new and self._wants(part.segment):
                before: list[_Part] = []
                while offset > max(0, part.segment.offset - self._spec.window + 1) and offset in ends_at:
                    if (earlier := find(*ends_at[offset])) is None:
                        break
                    before.insert(0, earlier)
                    offset = earlier.segment.offset
                yield from self._rows(part, values, before)

    def _outcome(self, ending: Segment) -> dict[str, Array]:
        given = self._codec.unpack_some(ending.outcome)
        defaults = [field for field in self._outcomes if field.default is not None and ending.end != "abandoned"]
        found = {field.name: default_of(field) for field in defaults} | given
        return {field.name: found[field.name] for field in self._outcomes if field.name in found}

    def _returns(self, part: _Part, later: float) -> Array:
        rewards, discount = part.columns[self._spec.reward or ""][::-1].tolist(), self._spec.discount
        sums = itertools.accumulate(rewards, lambda total, reward: reward + discount * total, initial=later)
        return np.array(list(sums)[:0:-1]).clip(-1e30, 1e30)

    def _rows(self, part: _Part, values: Mapping[str, Array], before: Sequence[_Part]) -> Iterator[Array]:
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
        for start in range(skipped, segment.rows, size):
            stop = min(start + size, segment.rows)
            rows = np.empty(stop - start, examples.dtype)
            steps = (np.arange(start, stop)[:, None] + np.arange(known - window + 1, known + 1)).clip(0)
            for name, column in run.items():
                rows[name] = column[steps]
            cut = {name: value[start:stop] for name, value in values.items()}
            yield examples.fill(rows, part.source, [Segment(segment.episode, segment.offset + start, len(rows))], cut)


def _chunks(parts: Iterable[Array], dtype: np.dtype[Any]) -> Iterator[Array]:
    held: list[Array] = []
    size = 0
    for part in parts:
        held.append(part)
        size += part.nbytes
        if size >= CHUNK_BYTES:
            yield joined(held, dtype)
            held, size = [], 0
    if held:
        yield joined(held, dtype)
