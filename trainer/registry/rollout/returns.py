"""Reads the returns of a model's episodes out of the studio's datasets as they arrive. This blocks.

A shard is one device's, so it makes one report however many episodes it has. An episode counts for the version that
ended it: by the one that began it, a new version's short episodes would all come before its long ones.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.registry.rollout.collapse import WINDOWS, ReturnReport

SHARDS_AT_ONCE = 1024  # Of a longer backlog, as at a start, only the newest are read.
OPEN_EPISODES_MAX = 2**16

Ended = tuple[int, str | None, float]  # The shard's seq, the version, and the return.


@dataclass
class _OpenEpisode:
    total: float = 0.0
    rows: int = 0
    length: int | None = None  # Known once its last segment has come.
    version: str | None = None


class ReturnReader:
    def __init__(self, model: str, spec: ModelSpec) -> None:
        self.spec, self._model = spec, model
        self._seq = 0
        self._open: dict[bytes, _OpenEpisode] = {}
        self._shards: list[tuple[set[str], float]] = []  # The versions and mean return of those not yet sorted in.
        self._by_version: dict[str, deque[tuple[set[str], float]]] = {}

    def read(self, catalog: Catalog) -> bool:
        """Take in what has arrived. Returns whether that has any return."""
        seqs = [seq for seq, _, _ in catalog.listing(self.spec.stream, self._seq)][-SHARDS_AT_ONCE:]
        if not seqs:
            return False
        is_outcome = any(field.name == self.spec.reward for field in catalog.stream(self.spec.stream).outcome)
        ended = (self._outcomes if is_outcome else self._sums)(catalog, seqs)
        played = ((seq, version, value) for seq, version, value in ended if version and abs(value) < 1e100)
        for _, group in itertools.groupby(played, lambda each: each[0]):
            _, versions, values = zip(*group, strict=True)
            self._shards.append((set(versions), float(np.mean(values))))
        self._seq = seqs[-1]
        return bool(self._shards)

    def reports(self, line: Sequence[str]) -> list[ReturnReport]:
        """Those of the versions in `line`, which is in the order of release. All others are dropped for good."""
        places = {version: place for place, version in enumerate(line)}
        self._by_version = {version: kept for version, kept in self._by_version.items() if version in places}
        for versions, value in self._shards:
            if versions <= places.keys():
                newest = max(versions, key=places.__getitem__)
                self._by_version.setdefault(newest, deque(maxlen=WINDOWS[-1])).append((versions, value))
        self._shards = []
        return [
            ReturnReport(place, min(places.get(each, 0) for each in versions), value)
            for version, place in sorted(places.items(), key=lambda item: item[1])
            for versions, value in self._by_version.get(version, ())
        ]

    def forget(self) -> None:
        self._by_version = {}

    def _outcomes(self, catalog: Catalog, seqs: list[int]) -> Iterator[Ended]:
        for seq, _, context, outcome in catalog.endings(self.spec.stream, after=seqs[0] - 1):
            if seq <= seqs[-1] and self.spec.reward in outcome:
                yield seq, context.versions.get(self._model), float(outcome[self.spec.reward])

    def _sums(self, catalog: Catalog, seqs: list[int]) -> Iterator[Ended]:
        """An episode's segments may come in any order. One that lacks a sample, or was abandoned, has no return."""
        for seq, _, batch in filter(None, map(catalog.entry, seqs)):
            for segment, span in batch.spans():
                episode = self._open.setdefault(segment.episode, _OpenEpisode())
                episode.total += float(batch.columns[self.spec.reward or ""][span].sum(dtype=np.float64))
                episode.rows += segment.rows
                if segment.end in ("terminated", "truncated"):
                    episode.length = segment.offset + segment.rows
                    episode.version = segment.context.versions.get(self._model)
                if episode.rows == episode.length:
                    yield seq, episode.version, self._open.pop(segment.episode).total
        for oldest in list(itertools.islice(self._open, max(0, len(self._open) - OPEN_EPISODES_MAX))):
            del self._open[oldest]
