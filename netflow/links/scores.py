"""Other peers' outages and faults, for ranking and banning them. The time is an argument."""

from dataclasses import dataclass

FAULTS_MAX = 10.0  # At this many, a peer is disconnected and banned.
BAN_S = 60.0
_HALF_LIFE_S = 300.0
_SUSPECT = 0.5  # From this score, an edge is ranked last. One fault keeps it there for one half-life.
_FORGET_FAILURE_S = 60.0  # Longer than any pause between redials, so it lapses only if nobody is dialling.
_RECORDS_MAX = 8192


@dataclass(slots=True)
class _Score:
    faults: float
    at: float
    banned_until: float = 0.0


class PeerScores:
    def __init__(self) -> None:
        self._scores: dict[bytes, _Score] = {}  # The latest offender is last.
        self._outages: dict[bytes, tuple[float, float]] = {}  # First and latest failure.

    def faults(self, key: bytes, now: float) -> float:
        score = self._scores.get(key)
        return 0.0 if score is None else float(score.faults * 0.5 ** ((now - score.at) / _HALF_LIFE_S))

    def add_fault(self, key: bytes, now: float) -> bool:
        """True if the peer is now banned. After a ban, a few more faults bring the next."""
        score = _Score(min(self.faults(key, now) + 1, FAULTS_MAX), now)
        before = self._scores.pop(key, score)
        score.banned_until = now + BAN_S if score.faults > FAULTS_MAX - 0.5 else before.banned_until
        self._scores[key] = score
        if len(self._scores) > _RECORDS_MAX:
            del self._scores[next(iter(self._scores))]
        return self.is_banned(key, now)

    def is_banned(self, key: bytes, now: float) -> bool:
        return key in self._scores and now < self._scores[key].banned_until

    def note_failure(self, key: bytes, now: float) -> None:
        self._outages[key] = (self._outages[key][0] if self.is_down(key, now) else now, now)

    def note_alive(self, key: bytes) -> None:
        self._outages.pop(key, None)

    def is_down(self, key: bytes, now: float) -> bool:
        return key in self._outages and now - self._outages[key][1] < _FORGET_FAILURE_S

    def down_for_s(self, key: bytes, now: float) -> float:
        return max(now - self._outages[key][0], 1e-6) if self.is_down(key, now) else 0.0

    def rank(self, key: bytes, now: float) -> tuple[bool, bool, float, bool]:
        """Sorts the best first. Among those that are down, the one tried longest ago comes first."""
        is_down = self.is_down(key, now)
        tried_at = self._outages[key][1] if is_down else 0.0
        return self.is_banned(key, now), is_down, tried_at, self.faults(key, now) >= _SUSPECT
