"""Decides whether the newest versions of a policy have collapsed, from the returns that devices report.

The newest reports are compared with the best run of earlier ones. A collapse must be both certain and large. The test
uses ranks and trimmed means, so an absurd return counts no more than a merely bad one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOWS = (12, 32, 128)  # How many of the newest reports are tested. Few show a large drop, and many a smaller one.
RUN_REPORTS = 32  # The least in a run of earlier reports, unless there are fewer in all.
Z_MIN = 4.0  # High, since the test is made after every report, and against the luckiest run.
GAIN_LOST_MIN = 0.25  # Of what the best run has gained over the worst.
LEVEL_LOST_MIN = 0.1  # Of the best run's return. A policy that starts out good has gained nothing.
TRIMMED = 0.2  # At each end.


class ReturnReport(NamedTuple):
    """The mean return of one shard's episodes. Versions are numbered in the order of their release."""

    newest: int  # The newest version that ended one of them,
    oldest: int  # and the oldest.
    value: float


class Collapse(NamedTuple):
    before: float
    now: float
    last_good: int  # The version to go back to.


def find_collapse(reports: Sequence[ReturnReport]) -> Collapse | None:
    """`reports` are sorted by `newest`, and then by arrival."""
    values, versions = np.array([each.value for each in reports]), [each.newest for each in reports]
    for window in WINDOWS:
        if len(values) < window or not (earlier := versions.index(versions[-window])):
            break
        runs = np.array_split(np.arange(earlier), max(1, earlier // max(RUN_REPORTS, window)))
        levels = [_trimmed_mean(values[run]) for run in runs]
        best = max(range(len(runs)), key=lambda run: (levels[run], run))
        before, now = levels[best], _trimmed_mean(values[-window:])
        is_large = before - now > max(GAIN_LOST_MIN * (before - min(levels)), LEVEL_LOST_MIN * abs(before))
        if is_large and _rank_sum_z(values[runs[best]], values[-window:]) > Z_MIN:
            return Collapse(before, now, int(np.median([reports[index].oldest for index in runs[best]])))
    return None


def _trimmed_mean(values: NDArray[np.float64]) -> float:
    cut = int(TRIMMED * len(values))
    return float(np.sort(values)[cut : len(values) - cut].mean())


def _rank_sum_z(higher: NDArray[np.float64], lower: NDArray[np.float64]) -> float:
    """Wilcoxon's statistic in standard errors. Ties share their ranks."""
    pooled = np.sort(np.concatenate([higher, lower]))

    def ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return (pooled.searchsorted(values, "left") + pooled.searchsorted(values, "right")) / 2

    error = math.sqrt(ranks(pooled).var(ddof=1) * (1 / len(higher) + 1 / len(lower)))
    return float(ranks(higher).mean() - ranks(lower).mean()) / error if error else 0.0
