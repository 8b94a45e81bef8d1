"""What training offers for release, and how two versions' scores are compared. Nothing here needs torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from peerloom.node.models.version import Version

Z_95 = 1.96
MATCH_TOLERANCE = 0.002  # In nats, accuracy or share of variance. A score this much lower is still a match.


@dataclass(frozen=True)
class Candidate:
    version: "Version"
    samples: dict[str, NDArray[Any]] | None = None  # Held-out inputs, batched, for measuring a diff's fidelity.
    scores: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    dataset_version: str = ""
    is_final: bool = True  # False while the trainer may still do better on the data that it has.
    rollbacks: int | None = None  # How many of the model's rollbacks its training has followed, if it follows them.


@dataclass(frozen=True)
class Interval:
    """A mean with its 95% interval, which is unbounded when there is one episode."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """A version's results on held-out episodes. Higher is better in every measure, and the first one decides.

    Samples of one episode are alike, so intervals treat the episode as the unit.
    """

    episodes: NDArray[np.uint64]  # Sorted.
    weights: NDArray[np.float64]  # Each episode's number of samples, or their total weight.
    totals: dict[str, NDArray[np.float64]]  # Each measure's weighted sum over each episode.
    suspect: NDArray[np.bool_] | None = None  # The episodes that look false to this version.
    is_sampled: bool = False  # It is of random draws, so two equally good versions differ by chance.

    @property
    def value(self) -> float:
        return next(iter(self.means().values()))

    def means(self) -> dict[str, float]:
        return {name: float(total.sum() / self.weights.sum()) for name, total in self.totals.items()}

    def interval(self, measure: str) -> Interval:
        return _interval(self.totals[measure], self.weights)

    def gain_over(self, other: "Score", measure: str | None = None) -> Interval | None:
        """This score less `other`, paired by episode, in the first measure that both have. None if they share none.

        Episodes that look false to both versions are left out, so that learning from them earns nothing.
        """
        measure = measure or next((name for name in self.totals if name in other.totals), None)
        _, ours, theirs = np.intersect1d(self.episodes, other.episodes, assume_unique=True, return_indices=True)
        if self.suspect is not None and other.suspect is not None:
            believed = ~(self.suspect[ours] & other.suspect[theirs])
            ours, theirs = ours[believed], theirs[believed]
        if measure is None or not len(ours):
            return None
        weights = self.weights[ours]
        matched = other.totals[measure][theirs] * weights / other.weights[theirs]
        return _interval(self.totals[measure][ours] - matched, weights)

    def at_least(self, other: "Score") -> bool:
        """Whether this matches or beats `other`. Scores that cannot be compared do not stand in each other's way.

        A sampled score matches unless it is significantly lower. Otherwise a lucky version would stay for good.
        """
        gain = self.gain_over(other)
        return gain is None or (gain.high if self.is_sampled else gain.mean) >= -MATCH_TOLERANCE


Judge = Callable[["Version"], Score | None]  # It gives None for a version that it cannot score.


def t_95(count: int) -> float:
    """Student's two-sided 95% quantile for a mean of `count` values, to within 1%."""
    freedom = count - 1
    return {1: 12.71, 2: 4.30}.get(freedom) or Z_95 + 2.372 / freedom + 2.822 / freedom**2 + 3.1 / freedom**3


def _interval(totals: NDArray[np.float64], weights: NDArray[np.float64]) -> Interval:
    """The usual interval of a ratio of two sums over independent clusters."""
    count, mean = len(totals), float(totals.sum() / weights.sum())
    if count < 2:
        return Interval(mean, -math.inf, math.inf)
    error = math.sqrt(np.square(totals - mean * weights).sum() * count / (count - 1)) / float(weights.sum())
    half = error * t_95(count)
    return Interval(mean, mean - half, mean + half)
