"""What an experiment's outcomes show. Every conclusion stays valid however often it is asked for.

Each arm is compared with the control, and the comparisons share alpha equally. The guardrails share another alpha.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from peerloom.node.releases.experiment import Experiment, OutcomeMetric
from peerloom.trainer.registry.rollout.intervals import (
    NOTABLE_DEVIATIONS,
    Difference,
    GroupOutcomes,
    MetricRange,
    boundary,
    difference,
)

RATIO_ALPHA = 0.001  # The chance of ever doubting groups that are as planned.
POWER = 0.8
_POWER_Z = 0.8416  # A normal stays below it with that chance.
_RATIO_PRIOR_PLAYERS = (
    20  # The Dirichlet prior's weight. With less it finds gross faults sooner, and slight ones later.
)

Conclusion = Literal["undecided", "winner", "no_gain", "guardrail", "sample_ratio"]


class Breach(NamedTuple):
    arm: int
    guardrail: OutcomeMetric


def players_factor(gain_errors: float, information: float, alpha: float) -> float:
    """How many times today's players find a gain of `gain_errors` of today's standard errors, with chance `POWER`.

    It counts only a look at the end, so an experiment that is watched usually needs fewer.
    """
    factor = 1.0
    for _ in range(8):  # The boundary hardly moves with the information, so this settles at once.
        factor = ((boundary(max(1.0, information * factor), alpha) + _POWER_Z) / gain_errors) ** 2
    return factor


class Results:
    def __init__(self, experiment: Experiment, limits: Mapping[str, MetricRange]) -> None:
        """`limits` has the range of the deciding metric and of each guardrail."""
        self.experiment = experiment
        self.groups = {name: [GroupOutcomes(each) for _ in experiment.arms] for name, each in limits.items()}
        self.deciding = self.groups[experiment.metric.name]
        self._challengers = range(1, len(experiment.arms))
        self._alpha = experiment.alpha / len(self._challengers)

    def add(self, unit: bytes, arm: int, outcome: Mapping[str, Any]) -> None:
        for name, groups in self.groups.items():
            if name in outcome:
                groups[arm].add(unit, float(outcome[name]))

    def compared(self, metric: OutcomeMetric, arm: int) -> Difference | None:
        """The arm's mean less the control's."""
        groups, sharing = self.groups[metric.name], len(self.experiment.guardrails)
        return difference(groups[0], groups[arm], self._alpha / (1 if metric == self.experiment.metric else sharing))

    def breaches(self) -> list[Breach]:
        """The arms that are shown to lose more on a guardrail than it tolerates."""
        pairs = (Breach(arm, guardrail) for guardrail in self.experiment.guardrails for arm in self._challengers)
        return [pair for pair in pairs if self._gains(pair.guardrail, pair.arm)[1] < -pair.guardrail.tolerance]

    def ratio_p_value(self) -> float:
        """Lindon and Malek's sequential test (2022) that players are divided among the arms as planned."""
        whole = sum(arm.percent for arm in self.experiment.arms)
        counts = [group.players.count for group in self.deciding]
        evidence = math.lgamma(_RATIO_PRIOR_PLAYERS) - math.lgamma(_RATIO_PRIOR_PLAYERS + sum(counts))
        for arm, count in zip(self.experiment.arms, counts, strict=True):
            prior = _RATIO_PRIOR_PLAYERS * arm.percent / whole
            evidence += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(arm.percent / whole)
        return math.exp(-max(0.0, evidence))

    def effect(self) -> float:
        """The smallest gain that matters. It is 0 while that depends on a standard deviation which is unknown."""
        return self.experiment.effect or NOTABLE_DEVIATIONS * math.sqrt(self.deciding[0].episodes.variance)

    def conclusion(self) -> tuple[Conclusion, int | None]:
        """With it comes the winning arm, which is the control if every other arm is worse."""
        if self.breaches():
            return "guardrail", None
        if self.ratio_p_value() < RATIO_ALPHA:
            return "sample_ratio", None
        metric = self.experiment.metric
        gains = {arm: self._gains(metric, arm) for arm in self._challengers}
        if better := [arm for arm, (low, _) in gains.items() if low > 0]:
            best = max if metric.direction == "higher" else min
            return "winner", best(better, key=lambda arm: self.deciding[arm].players.mean)
        highest = max(high for _, high in gains.values())
        if highest < 0:
            return "winner", 0
        return "no_gain" if highest < self.effect() else "undecided", None

    def players_needed(self, deviation: float = 0.0) -> int | None:
        """How many players, in all arms, find a gain of `effect` with chance `POWER`.

        Until the arms have shown how players vary, each is taken to play one episode, with this standard deviation.
        """
        arms, effect = self.experiment.arms, self.effect()
        found = [self.compared(self.experiment.metric, arm) for arm in self._challengers]
        if effect and all(each and each.standard_error for each in found):
            widest = max(filter(None, found), key=lambda each: each.standard_error)
            factor = players_factor(effect / widest.standard_error, widest.information, self._alpha)
            return math.ceil(factor * sum(group.players.count for group in self.deciding))
        if self.experiment.effect and not deviation:
            return None
        deviations = self.experiment.effect / deviation if self.experiment.effect else NOTABLE_DEVIATIONS
        smallest, whole = min(arm.percent for arm in arms[1:]), sum(arm.percent for arm in arms)
        information = 1 / (whole / arms[0].percent + whole / smallest)  # Of one player.
        return math.ceil(players_factor(deviations * math.sqrt(information), information, self._alpha))

    def _gains(self, metric: OutcomeMetric, arm: int) -> tuple[float, float]:
        """The interval, turned so that higher is better."""
        if (found := self.compared(metric, arm)) is None:
            return -math.inf, math.inf
        return (found.low, found.high) if metric.direction == "higher" else (-found.high, -found.low)
