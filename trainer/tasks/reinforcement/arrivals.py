"""Reads the players' shards once, in order, a slice at a time.

When they come faster than the learner trains, it skips to the newest. A model that is trained afresh, as after an
erasure, first reads all that the dataset holds, so that it learns again from the play that is left.
"""

import logging
from collections import deque
from collections.abc import Iterator

import numpy as np

from peerloom.datavault.batch import Batch
from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.examples import Array, source_of

log = logging.getLogger(__name__)

BACKLOG_SAMPLES_MAX = 2**18  # About a minute of training.


class Arrivals:
    def __init__(self, spec: ModelSpec, catalog: Catalog, place: tuple[int, bytes], *, relearns: bool) -> None:
        """`place` is where an earlier run stopped: the seq and CID of the last shard that it began."""
        self._stream, self._catalog, self._where = spec.stream, catalog, None
        if spec.where:
            from peerloom.datavault.sql import SampleFilter  # Loads DuckDB.

            self._where = SampleFilter(catalog.stream(spec.stream), spec.where, for_training=True)
            if self._where.needs_ending:
                raise UsageError("reinforcement learns before an episode ends, so `where` cannot ask how it ended")
        self._removed_seq = max((seq for seq, _ in catalog.removed()), default=0)
        listing, self.place = catalog.listing(spec.stream), place
        self._listed = listing[-1][0] if listing else 0
        self._history_ends = self._listed if relearns else 0
        start = next((seq for seq, cid, _ in listing if cid == self.place[1]), self.place[0])  # Seqs can be rebuilt.
        self._queue = deque(shard for shard in listing if shard[0] > start)
        self._backlog = sum(samples for seq, _, samples in self._queue if seq > self._history_ends)
        self._slices: deque[Batch] = deque()  # What is left of the shard at `place`.
        self.skipped_samples = 0

    def __len__(self) -> int:
        """How many shards wait, or are unfinished."""
        return len(self._queue) + bool(self._slices)

    @property
    def is_in_history(self) -> bool:
        return bool(self._queue) and self._queue[0][0] <= self._history_ends

    def follow(self) -> Array:
        """Look for new shards. Returns the sources of those that have been removed."""
        if new := self._catalog.listing(self._stream, self._listed):
            self._queue.extend(new)
            self._listed, self._backlog = new[-1][0], self._backlog + sum(samples for _, _, samples in new)
        while not self.is_in_history and len(self._queue) > 1 and self._backlog > BACKLOG_SAMPLES_MAX:
            self.skipped_samples += self._pop()[2]
        if removed := self._catalog.removed(self._removed_seq):
            self._removed_seq = removed[-1][0]
        if any(cid == self.place[1] for _, cid in removed):
            self._slices.clear()
        return np.array([source_of(cid) for _, cid in removed], np.int64)

    def sources(self) -> Array:
        return np.array([source_of(self.place[1])] * bool(self._slices), np.int64)

    def take(self, rows_max: int) -> Iterator[tuple[Batch, int, Array | bool, bool]]:
        """The next slice if there is one, with its source, what `where` picks, and whether it begins its shard."""
        if is_first := bool(self._queue and not self._slices):
            seq, cid, _ = self._pop()
            self.place = seq, cid
            try:
                entry = self._catalog.entry(seq)
                self._slices.extend(entry.batch.split(rows_max) if entry else ())
            except UnreachableError as error:
                log.warning("a shard cannot be read now, and is left out: %s", error)
        if self._slices:
            batch = self._slices.popleft()
            picked = self._where.mask(batch, self._catalog) if self._where else True
            yield batch, source_of(self.place[1]), picked, is_first

    def _pop(self) -> tuple[int, bytes, int]:
        seq, cid, samples = self._queue.popleft()
        self._backlog -= samples * (seq > self._history_ends)
        return seq, cid, samples
