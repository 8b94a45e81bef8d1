"""Which of an episode's examples a shard completes: those that are whole with it, and were not whole before it.

An example may need more than its own sample: the steps before it for `history`, the episode's ending for an outcome,
every later reward for a return, and the rest of its sequence for `memory`. A quarantined sample is not waited for.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from peerloom.datavault.batch import End, Segment
from peerloom.datavault.datasets import Catalog
from peerloom.trainer.data.examples import Examples


class Place(NamedTuple):
    """Where a segment lies in the catalog and in its episode."""

    seq: int
    offset: int
    rows: int
    end: End | None

    @property
    def stop(self) -> int:
        return self.offset + self.rows


class Completeness:
    def __init__(
        self, examples: Examples, catalog: Catalog, version: str | None, *, needs_ending: bool, sums_rewards: bool
    ) -> None:
        self._catalog, self._version = catalog, version
        self._lookback, self._length = examples.lookback, examples.sequence_length
        self._needs_ending, self._sums_rewards = needs_ending, sums_rewards
        self._recorded: dict[int, dict[bytes, list[Segment]]] = {}

    def forget(self) -> None:
        """Drop what has been cached of shards."""
        self._recorded.clear()

    def new_offsets(self, episode: bytes, places: Sequence[Place], seq: int) -> dict[Place, list[range]]:
        """The examples that the shard `seq` completes. `places` are in order, and no range spans two sequences."""
        before = [place for place in places if place.seq < seq]
        now = self._complete_from(episode, places)
        if length := self._length:
            numbers = self._touched(places, seq)
            numbers = self._whole(episode, places, numbers)
            numbers -= self._whole(episode, before, numbers)
            new = {
                place: [
                    range(max(first, number * length), min(place.stop, (number + 1) * length))
                    for number in self._numbers(place)
                    if number in numbers
                ]
                for place, first in now.items()
            }
        else:
            earlier = self._complete_from(episode, before)
            new = {place: [range(first, earlier.get(place, place.stop))] for place, first in now.items()}
        return {place: kept for place, ranges in new.items() if (kept := [each for each in ranges if each])}

    def _complete_from(self, episode: bytes, places: Sequence[Place]) -> dict[Place, int]:
        """For each segment, the offset from which its examples need nothing beyond `places`, sequences aside."""
        if self._needs_ending and not any(place.end for place in places):
            return {}
        returns_from = self._returns_from(episode, places)
        complete, history_from, stop = {}, 0, 0
        for place in places:
            if place.offset > stop:
                history_from = place.offset + self._lookback
            stop = place.stop
            complete[place] = min(max(place.offset, history_from, returns_from), stop)
        return complete

    def _numbers(self, place: Place) -> range:
        """The sequences of which a segment has rows."""
        return range(place.offset // self._length, -(-place.stop // self._length)) if place.rows else range(0)

    def _touched(self, places: Sequence[Place], seq: int) -> set[int]:
        """The sequences that the shard may have changed: all, or those as far as its segments' neighbours."""
        own = [index for index, place in enumerate(places) if place.seq == seq]
        numbers = {number for place in places for number in self._numbers(place)}
        if self._needs_ending or not own:
            return numbers
        low = places[own[0] - 1].stop if own[0] else 0
        high = places[own[-1] + 1].offset + self._lookback if own[-1] + 1 < len(places) else places[-1].stop
        return {number for number in numbers if low // self._length <= number <= high // self._length}

    def _whole(self, episode: bytes, places: Sequence[Place], numbers: set[int]) -> set[int]:
        """Those of these sequences for which nothing is still to come."""
        has_ended, length = any(place.end for place in places), self._length
        if not places or not numbers or (self._needs_ending and not has_ended):
            return set()
        returns_from = self._returns_from(episode, places)
        whole = {
            n for n in numbers if returns_from <= n * length and (has_ended or (n + 1) * length <= places[-1].stop)
        }
        for earlier, later in itertools.pairwise([Place(places[0].seq, 0, 0, None), *places]):
            if earlier.stop < later.offset:
                waiting = {
                    n for n in whole if earlier.stop // length <= n and n * length < later.offset + self._lookback
                }
                if waiting and not self._was_quarantined(episode, earlier, later):
                    whole -= waiting
        return whole

    def _returns_from(self, episode: bytes, places: Sequence[Place]) -> int:
        """The offset after which no reward is still to come."""
        for later, earlier in itertools.pairwise(reversed(places)) if self._sums_rewards else ():
            if earlier.stop < later.offset and not self._was_quarantined(episode, earlier, later):
                return later.offset
        return 0

    def _was_quarantined(self, episode: bytes, earlier: Place, later: Place) -> bool:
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
