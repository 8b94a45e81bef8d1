"""Rate limits and backoff. They take the time as an argument, in seconds on any steady clock."""

import random


class TokenBucket:
    """Allows `rate` units a second, and saves up at most `burst`. It starts full."""

    __slots__ = ("_level", "_time", "burst", "rate")

    def __init__(self, rate: float, burst: float, now: float = 0.0) -> None:
        if rate <= 0 or burst <= 0:
            raise ValueError("a token bucket needs a positive rate and burst")
        self.rate = rate
        self.burst = burst
        self._level = float(burst)
        self._time = now

    def level(self, now: float) -> float:
        """What is saved up. It is negative while a debt from `borrow` is repaid."""
        if now > self._time:
            self._level = min(self.burst, self._level + (now - self._time) * self.rate)
            self._time = now
        return self._level

    def is_full(self, now: float) -> bool:
        """A full bucket equals a new one, so a table of buckets can forget it."""
        return self.level(now) >= self.burst

    def wait_s(self, amount: float, now: float) -> float:
        """How long until `take` succeeds. An amount above the burst needs a full bucket."""
        return max(0.0, (min(amount, self.burst) - self.level(now)) / self.rate)

    def take(self, amount: float, now: float) -> bool:
        """Spend `amount` if it is there."""
        if self.wait_s(amount, now) > 1e-9:  # Rounding must not fail a caller who waited for wait_s.
            return False
        self._level -= amount
        return True

    def borrow(self, amount: float, now: float) -> float:
        """Spend `amount` regardless, and return the seconds to wait before using it. Borrowers queue in order."""
        self._level = self.level(now) - amount
        return max(0.0, -self._level / self.rate)


class Backoff:
    """Delays that double from `first_s` to `longest_s`. Each is cut by up to half, as jitter."""

    __slots__ = ("_next_s", "failures", "first_s", "longest_s")

    def __init__(self, first_s: float = 0.5, longest_s: float = 30.0) -> None:
        if not 0 < first_s <= longest_s:
            raise ValueError("a backoff needs 0 < first_s <= longest_s")
        self.first_s = first_s
        self.longest_s = longest_s
        self._next_s = first_s
        self.failures = 0

    def delay_s(self, rng: random.Random) -> float:
        """Count a failure, and return the wait before the next try."""
        delay_s = self._next_s * rng.uniform(0.5, 1.0)
        self._next_s = min(self.longest_s, self._next_s * 2)
        self.failures += 1
        return delay_s

    def reset(self) -> None:
        self._next_s = self.first_s
        self.failures = 0
