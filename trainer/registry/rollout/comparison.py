"""Compares a stage's cohort with its control group, and decides what follows.

The intervals are those of `intervals.py`, and each stage gets an equal share of alpha. They are worked out each time
that the count of episodes has grown by 40%, so that a verdict does not depend on when the trainer happened to ask.

Large groups may also end a stage by Wald's sequential test of "as good" against "worse by the tolerance", which needs
about half the episodes. A model that is worse by the tolerance ever passes it with a chance of 1 / `odds` at most.
"""

import enum
import math

from peerloom.netflow.base.wire import Message
from peerloom.node.releases.spec import RolloutSpec
from peerloom.trainer.registry.rollout.intervals import (
    EPISODES_PER_PLAYER_MAX,
    NOTABLE_DEVIATIONS,
    UNBOUNDED,
    GroupOutcomes,
    MetricRange,
    difference,
)

LOOKS = frozenset(round(20 * 1.4**look) for look in range(40))  # From 20 episodes to 10 million.
SEQUENTIAL_PLAYERS_MIN = 30  # In each group. From here their variance is known well enough for Wald's test.
SATURATED_EPISODES = 4  # A player. From here, a wider stage narrows the interval sooner than more episodes would.
RETRAINED_TOLERANCES = 2  # How much worse a model may be that was trained afresh after an erasure.
# The last stage may outlast its time limit while the tolerance is less than `DECISIVE_ERRORS` standard errors.
DECISIVE_ERRORS = 5
EXTENSION_PLAYERS_MIN = 300  # With fewer, even many episodes seldom make up for differences in skill. A guess.
EXTENSION_MAX = 8  # Times the limit.


class Goal(enum.Enum):
    """What a candidate must do to replace the stable version."""

    MATCH = enum.auto()
    BEAT = enum.auto()  # A person released the stable version.
    COME_NEAR = enum.auto()  # The stable version has learned from erased samples.


class StageVerdict(enum.Enum):
    """Each value is the reason that the log gives."""

    WORSE = "it does worse than the stable version"
    NOT_WORSE = "a loss beyond the tolerance is ruled out"
    BETTER = "it beats the version that was released by hand"
    NOT_BETTER = "it has not beaten the version that was released by hand"
    NEEDS_PLAYERS = "the cohort is too small to decide"
    TIME_UP = "the stage's time ran out with no sign of harm"

    @property
    def withdraws(self) -> bool:
        return self in (StageVerdict.WORSE, StageVerdict.NOT_BETTER)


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
    standard_error: float = 0.0  # Of the difference.


class Tally:
    """One stage's outcomes. The same episodes in the same order give the same looks, so a restart changes nothing."""

    def __init__(self, spec: RolloutSpec, goal: Goal = Goal.MATCH, limits: MetricRange = UNBOUNDED) -> None:
        self.spec, self.goal = spec, goal
        self.episodes = 0
        self.comparison: Comparison | None = None  # At the latest look, or at the first that showed harm.
        self._control, self._cohort = GroupOutcomes(limits), GroupOutcomes(limits)

    @property
    def players(self) -> int:
        return self._control.players.count + self._cohort.players.count

    def add(self, unit: bytes, in_cohort: bool, value: float) -> None:
        if (self._cohort if in_cohort else self._control).add(unit, value):
            self.episodes += 1
            if self.episodes in LOOKS and not self._harmful(self.comparison):
                self.comparison = self._compare(self.spec.alpha / max(1, len(self.spec.stages) - 1))

    def time_limit_s(self, percent: float) -> float:
        """The stage before everyone goes on for longer where more episodes may still settle it."""
        seen = self.comparison
        can_grow = self.players >= EXTENSION_PLAYERS_MIN and self.episodes < EPISODES_PER_PLAYER_MAX / 2 * self.players
        is_vague = seen is not None and 0 < seen.tolerance < DECISIVE_ERRORS * seen.standard_error
        return self.spec.stage_seconds * (EXTENSION_MAX if self._is_last(percent) and can_grow and is_vague else 1)

    def verdict(self, percent: float, *, time_up: bool, online: int) -> tuple[StageVerdict | None, Comparison | None]:
        """None means wait. `online` is how many devices the edges count."""
        seen, last = self.comparison, self._is_last(percent)
        if self._harmful(seen):
            return StageVerdict.WORSE, seen
        if last and self.goal is Goal.BEAT:
            if seen is not None and self._gains(seen)[0] > 0:
                return StageVerdict.BETTER, seen
            return StageVerdict.NOT_BETTER if time_up else None, seen
        if seen is not None and self._rules_out_loss(seen):
            return StageVerdict.NOT_WORSE, seen
        if time_up and last:
            # One more test, made once, spends the half of alpha that the looks keep for errors in the other direction.
            # A loss that is nearer to none than to the tolerance does not count.
            final = self._compare(self.spec.alpha, once=True)
            if final is not None and self._harmful(final) and sum(self._gains(final)) < -final.tolerance:
                return StageVerdict.WORSE, final
        if time_up:
            return StageVerdict.TIME_UP, seen
        heard_from_most = self.players >= max(1, online / 2)
        if not last and heard_from_most and self.episodes >= SATURATED_EPISODES * self.players:
            return StageVerdict.NEEDS_PLAYERS, seen
        return None, seen

    def _is_last(self, percent: float) -> bool:
        return not any(percent < stage < 100 for stage in self.spec.stages)

    def _gains(self, seen: Comparison) -> tuple[float, float]:
        """The interval, turned so that higher is better, and raised by the loss that the goal allows."""
        low, high = (seen.low, seen.high) if self.spec.direction == "higher" else (-seen.high, -seen.low)
        allowed = RETRAINED_TOLERANCES * seen.tolerance if self.goal is Goal.COME_NEAR else 0
        return low + allowed, high + allowed

    def _harmful(self, seen: Comparison | None) -> bool:
        return seen is not None and self._gains(seen)[1] < 0

    def _rules_out_loss(self, seen: Comparison) -> bool:
        low, high = self._gains(seen)
        if low > -seen.tolerance:
            return True
        if min(seen.candidate_players, seen.control_players) < SEQUENTIAL_PLAYERS_MIN:
            return False
        odds = 4 / self.spec.alpha  # The test when time is up needs the rest of alpha.
        return seen.tolerance * ((low + high) / 2 + seen.tolerance / 2) > math.log(odds) * seen.standard_error**2

    def _compare(self, alpha: float, *, once: bool = False) -> Comparison | None:
        if (found := difference(self._control, self._cohort, alpha, once=once)) is None:
            return None
        control, cohort, tolerance = self._control.players, self._cohort.players, self.spec.tolerance
        if tolerance is None:
            tolerance = NOTABLE_DEVIATIONS * math.sqrt(self._control.episodes.variance)
        figures = cohort.mean, control.mean, found.low, found.high, tolerance
        counts = cohort.count, control.count, self.episodes
        return Comparison(self.spec.metric or "", *figures, *counts, found.standard_error)
