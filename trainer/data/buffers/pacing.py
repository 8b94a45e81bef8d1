"""When to wait for the buffers, and when to train.

Training starts when all are full, and goes on while all stay 90% full. If filling them would take too long at the
present rate, it starts anyway and drains them. It goes back to waiting once filling would take half as long as that.
"""

from collections import deque
from enum import StrEnum

import numpy as np

from peerloom.datavault.schema.values import Array

LOW_WATER = 0.9
TOP_UP = 0.95
RARE = 0.1  # A key with less than this part of an equal share is not worth thinning all the others for.
WINDOW_S = 10.0  # Rates are measured over this long,
WATCH_S = 2.0  # and believed after this long.


class Phase(StrEnum):
    FILLING = "filling"
    FULL = "full"
    SHORT = "short"


class Pace:
    def __init__(self, capacity: int, wait_s: float) -> None:
        self._capacity, self._wait_s = capacity, wait_s
        self.phase = Phase.FILLING
        self._arrivals: deque[tuple[float, Array]] = deque()
        self._watched_since: float | None = None
        self._waiting_since: float | None = None

    def note(self, counts: Array, now: float) -> None:
        """Samples have arrived, this many for each key."""
        if self._arrivals and now - self._arrivals[-1][0] < WINDOW_S / 10:
            self._arrivals[-1][1][:] += counts
        else:
            self._arrivals.append((now, counts.astype(np.float64)))
        self._forget_old_arrivals(now)

    def advance(self, levels: Array, now: float) -> Phase:
        lowest = levels.min()
        if self._watched_since is None and (self._arrivals or levels.any()):
            self._watched_since = now
        if lowest >= self._capacity * (LOW_WATER if self.phase is Phase.FULL else 1):
            self.phase, self._waiting_since = Phase.FULL, None
        elif self.phase is Phase.FULL:
            self.phase = Phase.FILLING
        elif self._watched_since is not None and now - self._watched_since >= min(WATCH_S, self._wait_s):
            self._judge_wait(self._time_to_fill_s(levels, now, now - self._watched_since), now)
        return self.phase

    def wants_more(self, levels: Array, arrived: Array) -> bool:
        """Whether to read on. What is left unread waits in the vault, where it is not thinned."""
        if self.phase is Phase.FILLING:
            return True
        worth_it = arrived >= RARE * arrived.mean() if self.phase is Phase.SHORT else slice(None)
        return bool(levels[worth_it].min() < TOP_UP * self._capacity)

    def _judge_wait(self, needed_s: float, now: float) -> None:
        if self._waiting_since is None:
            self._waiting_since = now
        waited_s = now - self._waiting_since
        if self.phase is Phase.FILLING and waited_s + needed_s > self._wait_s:
            self.phase, self._waiting_since = Phase.SHORT, now
        elif self.phase is Phase.SHORT and needed_s < self._wait_s / 2 and waited_s > WINDOW_S:
            self.phase, self._waiting_since = Phase.FILLING, now

    def _forget_old_arrivals(self, now: float) -> None:
        while self._arrivals and self._arrivals[0][0] < now - WINDOW_S:
            self._arrivals.popleft()

    def _time_to_fill_s(self, levels: Array, now: float, watched_s: float) -> float:
        self._forget_old_arrivals(now)
        arrived = sum((counts for _, counts in self._arrivals), np.full(len(levels), 1e-9))
        return float(((self._capacity - levels) / arrived).max() * np.clip(watched_s, 1e-3, WINDOW_S))
