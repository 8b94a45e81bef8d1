"""What we think of other peers: whether they answer, and whether they behave. The time is an argument."""

from dataclasses import dataclass

FAULTS_MAX = 10.0  # At this many, a peer is dropped and shut out.
BAN_S = 60.0
_HALF_LIFE_S = 300.0
_SUSPECT = 0.5  # So one fault puts an edge last for one half-life.
_FORGET_FAILURE_S = 60.0  # Longer than any pause between redials, so it lapses only if nobody is dialling.
_RECORDS_MAX = 8192


@dataclass(slots=True)
class _Conduct:
    faults: float
    at: float
    banned_until: float = 0.0


class PeerScores:
    def __init__(self) -> None:
        self._conduct: dict[bytes, _Conduct] = {}  # The latest offender is last.
        self._outages: dict[bytes, tuple[float, float]] = {}  # First and latest failure.

    def faults(self, key: bytes, now: float) -> float:
        conduct = self._conduct.get(key)
        return 0.0 if conduct is None else float(conduct.faults * 0.5 ** ((now - conduct.at) / _HALF_LIFE_S))

    def add_fault(self, key: bytes, now: float) -> bool:
        """True if the peer is now shut out. After a ban, a few more faults bring the next."""
        conduct = _Conduct(min(self.faults(key, now) + 1, FAULTS_MAX), now)
        before = self._conduct.pop(key, conduct)
        conduct.banned_until = now + BAN_S if conduct.faults > FAULTS_MAX - 0.5 else before.banned_until
        self._conduct[key] = conduct
        if len(self._conduct) > _RECORDS_MAX:
            del self._conduct[next(iter(self._conduct))]
        return self.is_banned(key, now)

    def is_banned(self, key: bytes, now: float) -> bool:
        return key in self._conduct and now < self._conduct[key].banned_until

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
