"""Reads an experiment's outcomes out of the studio's datasets as they arrive. This blocks."""

import math

from peerloom.datavault.datasets import Catalog
from peerloom.node.sidecar.releases.cohorts import arm_in_unit
from peerloom.trainer.registry.experiments.records import ExperimentRecord
from peerloom.trainer.registry.experiments.results import Results
from peerloom.trainer.registry.rollout.intervals import MetricRange, Moments


class ExperimentWatch:
    """An episode counts for the arm that its device was in when it ended. Erased episodes stop counting."""

    def __init__(self, record: ExperimentRecord) -> None:
        self._record = record
        self._results: Results | None = None
        self._counted: set[int] = set()  # The seqs of the shards that the results have episodes of.
        self._seq = self._removals_seq = 0
        self._others = Moments()  # Of the deciding metric, outside the experiment.

    @property
    def deviation(self) -> float:
        """The deciding metric's standard deviation in all other play, or 0 if that is unknown."""
        return math.sqrt(self._others.variance)

    def results(self, catalog: Catalog) -> Results:
        experiment = self._record.experiment
        if removed := catalog.removed(self._removals_seq):
            self._removals_seq = removed[-1][0]
            if self._counted.difference(seq for seq, _, _ in catalog.listing(experiment.stream)):
                self._results, self._seq, self._counted = None, min(self._counted) - 1, set()
        if self._results is None:
            stream, metrics = catalog.stream(experiment.stream), (experiment.metric, *experiment.guardrails)
            self._results = Results(experiment, {each.name: MetricRange.of(stream, each.name) for each in metrics})
        for ending in catalog.endings(experiment.stream, after=self._seq):
            self._seq, unit = ending.seq, ending.context.units.get(self._record.unit_key, b"")
            if (arm := arm_in_unit(experiment, unit)) is not None:
                self._results.add(unit, arm, ending.outcome)
                self._counted.add(ending.seq)
            elif abs(value := float(ending.outcome.get(experiment.metric.name, math.nan))) < 1e100:
                self._others.add(value)
        return self._results
