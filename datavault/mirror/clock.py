"""The clock by which shards age. Deletion is final, so it does not trust the machine's clock.

Time counts as it passes while the trainer runs, on the monotonic clock. Whatever else the wall clock claims is a gap:
the trainer was stopped, or the clock is wrong. A gap counts once the clock has held to it for `CONFIRM_S` of running,
and then for at most `GAP_MAX_S`. So a clock that is wrong for less than the first costs nothing, and one that stays
wrong ages shards by no more than the second. All calls block.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from peerloom.datavault.mirror.listing import ShardListing
from peerloom.datavault.store.index import StoreIndex
from peerloom.netflow.base.wire import decode, encode

DAY_S = 86400.0
CONFIRM_S = 6 * 3600.0  # Time for a clock to be set, by NTP or by hand. A guess.
GAP_MAX_S = 7 * DAY_S  # Covers a trainer that is off at night, at weekends or for a week's repair.
_TOLERANCE_S = 60.0

logger = logging.getLogger(__name__)


class ClockState(msgspec.Struct):
    counted: float  # The time that is certain. It starts from the wall clock, and never goes back.
    latest_stamp: float
    offset_s: float = 0.0  # How much of the wall clock's reading has been set aside for good.
    gap_s: float = 0.0  # The gap that waits to be confirmed.
    held_s: float = 0.0  # How long the wall clock has held to it.
    was_behind: bool = False  # Then the next gap may be only the clock being set right.

    def read(self, wall: float) -> float:
        """The time if the wall clock is right, and never less than is certain."""
        self.was_behind |= wall - self.offset_s < self.counted - _TOLERANCE_S
        return max(self.counted, wall - self.offset_s)

    def advance(self, ran_s: float, wall: float) -> None:
        self.counted += ran_s
        gap_s = wall - self.offset_s - self.counted
        if abs(gap_s) <= _TOLERANCE_S:
            self.gap_s = self.held_s = 0.0
        elif gap_s * self.gap_s <= 0 or abs(gap_s) < abs(self.gap_s) - _TOLERANCE_S:
            self.gap_s, self.held_s = gap_s, 0.0
        else:
            self.held_s += ran_s
        if self.held_s >= CONFIRM_S:
            passed_s = 0.0 if self.was_behind else min(max(self.gap_s, 0.0), GAP_MAX_S)
            if passed_s < self.gap_s:
                logger.warning("the clock skipped %.1f days; shards age by %.1f", self.gap_s / DAY_S, passed_s / DAY_S)
            self.counted += passed_s
            self.offset_s += self.gap_s - passed_s
            self.was_behind = self.gap_s < 0
            self.gap_s = self.held_s = 0.0


class RetentionClock:
    """Keeps a ClockState in the mirror's index, and the times in the listing in step with it."""

    def __init__(self, index: StoreIndex, listing: ShardListing, wall: Callable[[], float]) -> None:
        self._index = index
        self._listing = listing
        self._wall = wall

    def counted(self) -> float:
        return self._load().counted

    def claimed(self) -> float:
        """The time if this machine's clock is right."""
        return self._load().read(self._wall())

    def stamp(self) -> float:
        """The time to note for a shard that arrives now. If the clock is ahead, the shard only seems younger."""
        with self._changing() as state:
            now = state.read(self._wall())
            state.latest_stamp = max(state.latest_stamp, now)
        return now

    def advance(self, ran_s: float) -> None:
        """Count `ran_s` seconds in which the trainer ran."""
        with self._changing() as state:
            wall = self._wall()
            state.advance(ran_s, wall)
            now = state.read(wall)
            if state.latest_stamp > now + _TOLERANCE_S:  # The clock was ahead, and those shards would never age.
                self._listing.cap_since(now)
                state.latest_stamp = now

    def _load(self) -> ClockState:
        if stored := self._index.setting("clock"):
            return decode(stored, ClockState)
        wall = self._wall()
        latest = self._listing.latest_since() or wall
        return ClockState(min(wall, latest), latest)

    @contextmanager
    def _changing(self) -> Iterator[ClockState]:
        with self._index.writing():
            state = self._load()
            yield state
            self._index.set_setting("clock", encode(state))
