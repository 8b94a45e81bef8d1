"""Reads a stage's outcomes out of the studio's datasets as they arrive. This blocks."""

from peerloom.datavault.datasets import Catalog
from peerloom.node.releases.format import ReleasePlan
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.node.sidecar.releases.cohorts import unit_prefix
from peerloom.trainer.registry.rollout.comparison import Goal, Tally
from peerloom.trainer.registry.rollout.intervals import UNBOUNDED, MetricRange


class Watch:
    """Tallies one model's episodes. Each counts for its assigned version, even where that version fell back."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._watching: tuple[bytes, ModelSpec, Goal] | None = None
        self._tally: Tally | None = None
        self._seq = 0

    def tally(self, catalog: Catalog, spec: ModelSpec, plan: ReleasePlan, goal: Goal) -> Tally:
        trial, metric = plan.trial, spec.rollout.metric
        assert trial is not None
        if self._tally is None or self._watching != (trial.stage_id, spec, goal):
            if self._watching is None or self._watching[1:] != (spec, goal):
                self._seq = 0  # Otherwise a new stage's episodes all lie ahead, and the past need not be read again.
            limits = MetricRange.of(catalog.stream(spec.stream), metric) if metric else UNBOUNDED
            self._watching, self._tally = (trial.stage_id, spec, goal), Tally(spec.rollout, goal, limits)
        prefix = unit_prefix(trial)
        for seq, _, context, outcome in catalog.endings(spec.stream, after=self._seq) if metric else ():
            self._seq = seq
            unit, assigned = context.units.get(self._model, b""), context.assigned.get(self._model)
            if unit.startswith(prefix) and assigned in (plan.stable, trial.version) and metric in outcome:
                self._tally.add(unit, assigned == trial.version, float(outcome[metric]))
        return self._tally
