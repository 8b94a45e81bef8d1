"""Compares a stage's cohort with its control group, and decides what follows.

The unit is the player: one player's episodes are alike, so they are averaged into one number. Intervals are worked
out only at fixed looks, each when the count of episodes has grown by 40%, and every look of every stage gets an
equal share of alpha. By the union bound all of them hold together, however often anyone asks and whenever the
stage stops. Each is a t interval, so it is exact only for normal means; the variance floor guards small cohorts.
"""

import enum
import math
from statistics import NormalDist

import numpy as np

from peerloom.netflow.wire import Message
from peerloom.node.releases.spec import RolloutSpec

LOOKS = tuple(round(20 * 1.4**look) for look in range(40))  # From 20 episodes to 10 million.
PLAYERS_MIN = 3  # In each group.
EPISODES_PER_PLAYER_MAX = 100  # One busy or hostile player cannot use up the looks.
SATURATED_EPISODES = 8  # From here, differences in skill outweigh luck, and only more players narrow the interval.
TOLERANCE_SPREADS = 0.2


class Verdict(enum.Enum):
    """Each value is the reason that the log gives."""

    WORSE = "it does worse than the stable version"
    NOT_WORSE = "a loss beyond the tolerance is ruled out"
    NEEDS_PLAYERS = "the cohort is too small to decide"
    TIME_UP = "the stage's time ran out with no sign of harm"


class Comparison(Message):
    """The metric's mean in each group, and the interval of the candidate's less the control's."""

    metric: str
    candidate: float
    control: float
    low: float
    high: float
    tolerance: float
    candidate_players: int
    control_players: int
    episodes: int


def t_quantile(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with probability `tail`, by Wallace's approximation (1959)."""
    z = -NormalDist().inv_cdf(tail) * (8 * freedom + 3) / (8 * freedom + 1)
    return math.sqrt(freedom * math.expm1(z * z / freedom))


class Tally:
    """One stage's outcomes. The same episodes in the same order give the same looks, so a restart changes nothing."""

    def __init__(self, spec: RolloutSpec) -> None:
        self.spec = spec
        self.episodes = 0
        self.comparison: Comparison | None = None  # At the latest look, or at the first that showed harm.
        self._groups: tuple[dict[bytes, list[float]], ...] = ({}, {})  # Control, cohort: count, sum, sum of squares.

    @property
    def players(self) -> int:
        return sum(map(len, self._groups))

    def add(self, unit: bytes, in_cohort: bool, value: float) -> None:
        if not abs(value) < 1e100:  # Also NaN. Squares must stay finite.
            return
        sums = self._groups[in_cohort].setdefault(unit, [0, 0.0, 0.0])
        if sums[0] >= EPISODES_PER_PLAYER_MAX:
            return
        sums[:] = sums[0] + 1, sums[1] + value, sums[2] + value * value
        self.episodes += 1
        if self.episodes in LOOKS and not self._harmful(self.comparison):
            self.comparison = self._compare(self.spec.alpha / 2 / len(LOOKS) / max(1, len(self.spec.stages) - 1))

    def verdict(self, percent: float, *, time_up: bool, online: int) -> tuple[Verdict | None, Comparison | None]:
        """None means wait. `online` is how many devices the edges count."""
        seen = self.comparison
        last = not any(percent < stage < 100 for stage in self.spec.stages)
        if self._harmful(seen):
            return Verdict.WORSE, seen
        if seen is not None and self._gains(seen)[0] > -seen.tolerance:
            return Verdict.NOT_WORSE, seen
        if time_up and last:
            # One more test, made once, spends the half of alpha that the looks keep for errors in the other direction.
            final = self._compare(self.spec.alpha / 2)
            return (Verdict.WORSE, final) if self._harmful(final) else (Verdict.TIME_UP, seen)
        if time_up:
            return Verdict.TIME_UP, seen
        heard_from_most = self.players >= max(1, online / 2)
        if not last and heard_from_most and self.episodes >= SATURATED_EPISODES * self.players:
            return Verdict.NEEDS_PLAYERS, seen
        return None, seen

    def _gains(self, seen: Comparison) -> tuple[float, float]:
        return (seen.low, seen.high) if self.spec.direction == "higher" else (-seen.high, -seen.low)

    def _harmful(self, seen: Comparison | None) -> bool:
        return seen is not None and self._gains(seen)[1] < 0

    def _compare(self, tail: float) -> Comparison | None:
        fewest = min(map(len, self._groups))
        if fewest < PLAYERS_MIN:
            return None
        tables = [np.array(list(group.values())) for group in self._groups]
        control, cohort = (table[:, 1] / table[:, 0] for table in tables)
        # A few players who happen to agree must not pass for certainty, so no group's variance is below everyone's.
        floor = np.concatenate([control, cohort]).var(ddof=1)
        error = math.sqrt(sum(max(means.var(ddof=1), floor) / len(means) for means in (control, cohort)))
        rounding = 1e-9 * abs(control.mean())
        difference, half = cohort.mean() - control.mean(), error * t_quantile(tail, fewest - 1) + rounding
        tolerance = self.spec.tolerance
        if tolerance is None:
            count, total, squares = tables[0].sum(axis=0)
            tolerance = TOLERANCE_SPREADS * math.sqrt(max(0.0, squares / count - (total / count) ** 2))
        means = float(cohort.mean()), float(control.mean())
        bounds = float(difference - half), float(difference + half)
        return Comparison(self.spec.metric or "", *means, *bounds, tolerance, len(cohort), len(control), self.episodes)
