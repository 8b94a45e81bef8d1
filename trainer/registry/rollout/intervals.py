"""Confidence intervals for the difference between two groups of players. Rollouts and experiments share them.

The unit is the player: one player's episodes are alike, so they are averaged into one number. The intervals form a
confidence sequence: all of them hold together with a chance of 1 - alpha, however often they are computed and whenever
the test stops. The boundary is Robbins' normal mixture (1970). It is exact only for normal means of known variance, so
small groups get a t correction and a floor on their variance. No mean is taken to lie outside the metric's range.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

from peerloom.datavault.schema import Stream
from peerloom.datavault.schema.values import integer_range

PLAYERS_MIN = 3  # In each group.
EPISODES_PER_PLAYER_MAX = 100  # Later episodes say little more about a player.
NOTABLE_DEVIATIONS = 0.1  # The default for a difference that matters, in standard deviations: 5 points in an even game.
# The sizes of difference at which the boundary is tightest, in standard deviations of an episode, with their weights.
_MIXTURE = ((0.025, 0.05), (NOTABLE_DEVIATIONS, 0.7), (0.4, 0.15), (1.6, 0.1))
_VALUE_MAX = 1e100  # Squares must stay finite.


class MetricRange(NamedTuple):
    least: float = -math.inf
    greatest: float = math.inf

    @classmethod
    def of(cls, stream: Stream, metric: str) -> "MetricRange":
        """What the dtype, `classes`, `min` and `max` of an outcome field allow."""
        field = next(field for field in stream.outcome if field.name == metric)  # A schema never loses one.
        least, greatest = integer_range(field) if field.storage.kind in "biu" else cls()
        return cls(
            float(least if field.min is None else max(least, field.min)),
            float(greatest if field.max is None else min(greatest, field.max)),
        )


UNBOUNDED = MetricRange()


class Moments:
    """The mean and variance of numbers that come and go, in constant time."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = self._sum = self._squares = 0.0  # Sums are taken from the first number, to keep their precision.

    def add(self, value: float, times: int = 1) -> None:
        if not self.count:
            self._origin, self._sum, self._squares = value, 0.0, 0.0
        offset = value - self._origin
        self.count += times
        self._sum += times * offset
        self._squares += times * offset * offset

    @property
    def mean(self) -> float:
        return self._origin + self._sum / self.count

    @property
    def variance(self) -> float:
        return max(0.0, self._squares - self._sum**2 / self.count) / (self.count - 1) if self.count > 1 else 0.0

    def variance_with(self, other: "Moments") -> float:
        """That of both sets of numbers as one."""
        count = self.count + other.count
        between = self.count * other.count / count * (self.mean - other.mean) ** 2
        return ((self.count - 1) * self.variance + (other.count - 1) * other.variance + between) / (count - 1)


class GroupOutcomes:
    """One group's values of one metric."""

    def __init__(self, limits: MetricRange = UNBOUNDED) -> None:
        self.limits = limits
        self.players, self.episodes = Moments(), Moments()  # Of each player's mean, and of single episodes.
        self._by_player: dict[bytes, tuple[int, float]] = {}  # Count and mean.

    def add(self, unit: bytes, value: float) -> bool:
        """Returns whether the episode counts."""
        count, before = self._by_player.get(unit, (0, 0.0))
        is_possible = self.limits.least <= value <= self.limits.greatest and abs(value) < _VALUE_MAX
        if not is_possible or count >= EPISODES_PER_PLAYER_MAX:
            return False
        mean = before + (value - before) / (count + 1)
        self._by_player[unit] = count + 1, mean
        if count:
            self.players.add(before, -1)
        self.players.add(mean)
        self.episodes.add(value)
        return True


class Difference(NamedTuple):
    """The interval of the candidate's mean less the control's."""

    low: float
    high: float
    standard_error: float
    information: float  # An episode's variance over the squared error. It grows with the data, and has no unit.


def t_quantile(z: float, freedom: float) -> float:
    """The value that Student's t exceeds as seldom as a normal exceeds `z`, by Wallace's approximation (1959)."""
    return math.sqrt(freedom * math.expm1(min(400.0, (z * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom)))


def boundary(information: float, alpha: float) -> float:
    """How many standard errors an interval must reach to either side, with this much information.

    That is where the mixture's likelihood ratio, a sum of exp(slope * z**2 / 2 + offset), comes to 1 / alpha.
    """
    terms = []
    for deviations, weight in _MIXTURE:
        ratio = deviations**2 * information
        terms.append((ratio / (1 + ratio), math.log(weight * alpha) - math.log1p(ratio) / 2))
    half_square = min(-offset / slope for slope, offset in terms)
    for _ in range(2):  # Newton's method. The function is convex, so each step errs on the wide side.
        total = derivative = 0.0
        for slope, offset in terms:
            total += (part := math.exp(slope * half_square + offset))
            derivative += slope * part
        half_square -= math.log(total) * total / derivative
    return math.sqrt(2 * half_square)


def difference(
    control: GroupOutcomes, candidate: GroupOutcomes, alpha: float, *, once: bool = False
) -> Difference | None:
    """None while a group has too few players. With `once`, it is the narrower interval that allows a single look."""
    groups, (least, greatest) = (control.players, candidate.players), control.limits
    if min(groups[0].count, groups[1].count) < PLAYERS_MIN:
        return None
    count, means = groups[0].count + groups[1].count, (groups[0].mean, groups[1].mean)
    # A few players who happen to agree must not pass for certainty, so no group's variance is below everyone's.
    # If all agree, the next player of each group may yet lie at the far end of the range.
    floor, farthest = groups[0].variance_with(groups[1]), max(means[0] - least, greatest - means[0])
    if not floor and farthest < _VALUE_MAX:
        floor = 2 * farthest**2 / count
    variances = [max(group.variance, floor) / group.count for group in groups]
    rounding = 1e-9 * abs(means[0])
    if not (total := sum(variances)):
        return Difference(-rounding, rounding, 0.0, 0.0)
    # Satterthwaite's degrees of freedom. Everyone measures the floor, and a group alone what it has above that.
    excess = [max(0.0, group.variance - floor) / group.count / total for group in groups]
    doubt = sum(part**2 / (group.count - 1) for part, group in zip(excess, groups, strict=True))
    freedom = 1 / (doubt + (1 - sum(excess)) ** 2 / (count - 1))
    information = max(1.0, control.episodes.variance_with(candidate.episodes) / total)
    z = -NormalDist().inv_cdf(alpha / 2) if once else boundary(information, alpha)
    t, mean = t_quantile(z, freedom), (groups[0].count * means[0] + groups[1].count * means[1]) / count
    # The variance is zero at an end of the range, and rises at about this slope as the mean moves away from there.
    width, within = greatest - least, max(groups[0].variance, groups[1].variance) or floor
    from_least, from_greatest = (within / room if room > 0 else width for room in (mean - least, greatest - mean))
    slope = min(from_least, width) - min(from_greatest, width)

    def reach(index: int, sign: int) -> float:
        """How far above (+1) or below (-1) its estimate one group's true mean may lie."""
        players = groups[index].count
        shift = t * t * max(0.0, sign * slope) / players / 2  # As in Wilson's interval. Rare events need it.
        estimated = shift + math.hypot(shift, t * math.sqrt(variances[index]))
        # No standard deviation exceeds half of the range, and that bound needs no t correction (Hoeffding).
        room = greatest - means[index] if sign > 0 else means[index] - least
        return max(0.0, min(estimated, z * width / 2 / math.sqrt(players), room))

    # The groups' own intervals are joined as Newcombe does (1998).
    down, up = (math.hypot(reach(1, sign), reach(0, -sign)) + rounding for sign in (-1, 1))
    return Difference(means[1] - means[0] - down, means[1] - means[0] + up, math.sqrt(total), information)
