"""The `difficulty` task. An episode is one player's run of rounds, and a sample is a round's setting and result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from peerloom.node.models import Session, Version
from peerloom.node.releases.live_ops_spec import DifficultySpec
from peerloom.trainer.data.episodes import Episodes
from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.difficulty.graph import choice_version, rules_of
from peerloom.trainer.tasks.solved import SolvedTask, Solver

RUN_ROUNDS_MAX = 64  # The first rounds of a run are used.
RUNS_MIN = 10
FITTED_ROUNDS_MAX = 2**14  # Plenty for a few dozen parameters, and it bounds the time of a fit.


class Difficulty(SolvedTask):
    @property
    def reads(self) -> tuple[str, ...]:
        return self._spec.result, self._spec.propensity, *self.spec.inputs

    def solve(self, episodes: Episodes) -> Solver:
        from peerloom.trainer.tasks.difficulty.fitting import fit

        rounds, places = self._runs(episodes.first(FITTED_ROUNDS_MAX))
        lengths = (places >= 0).sum(1)
        if len(runs := np.flatnonzero(lengths > 1)) < RUNS_MIN:  # One round tells nothing of who played it.
            return None
        length = int(np.quantile(lengths[runs], 0.9))
        runs = runs[: FITTED_ROUNDS_MAX // length]
        rounds, places = rounds[runs, :length], places[runs, :length]
        inputs = np.zeros((*places.shape, len(self.spec.inputs)))
        for column, name in enumerate(self.spec.inputs):
            inputs[..., column] = np.nan_to_num(rounds[name]).clip(-1e15, 1e15)
        won, propensities = rounds[self._spec.result] > 0.5, rounds[self._spec.propensity]
        return (yield from fit(places, won, inputs, propensities, len(self._rules["settings"])))

    def version_of(self, solution: Mapping[str, Array]) -> Version:
        return choice_version(self._spec, self.examples.targets[0], self.spec.inputs, solution)

    def measure(self, version: Version, session: Session, episodes: Episodes) -> dict[str, Array]:
        """How well each round's result is predicted. A version with other rules must give way, and is not compared."""
        if not all(np.array_equal(version.tensors[f"/{name}"], rule) for name, rule in self._rules.items()):
            return {}
        rounds, places = self._runs(episodes)
        totals, names = np.zeros(len(places)), [*self.spec.targets, self._spec.result, *self.spec.inputs]
        for step in range(places.shape[1]):
            if len(runs := np.flatnonzero(places[:, step] >= 0)):
                chances = session.run_batch({name: rounds[name][runs, :step] for name in names})["win_chances"]
                chance = chances[np.arange(len(runs)), places[runs, step]]
                totals[runs] += np.log(np.where(rounds[self._spec.result][runs, step] > 0.5, chance, 1 - chance))
        counts = (places >= 0).sum(1)
        return {"log_likelihood": totals / np.where(counts, counts, np.nan)}

    def status(self, objective: object) -> dict[str, Any]:
        hardness = zip(self._rules["settings"].tolist(), self.solution.get("hardness", ()), strict=False)
        return {"hardness": {str(setting): round(float(value), 2) for setting, value in hardness}}

    @property
    def _spec(self) -> DifficultySpec:
        return self.spec.difficulty or DifficultySpec()

    @property
    def _rules(self) -> dict[str, Array]:
        return rules_of(self._spec, self.examples.targets[0])

    def _runs(self, episodes: Episodes) -> tuple[Array, Array]:
        """Each episode's first rounds at a declared setting, and those settings' places, padded with -1."""
        (target,) = self.examples.targets
        settings = self._rules["settings"].astype(target.storage)
        order = np.argsort(settings)
        found = order[np.searchsorted(settings, episodes.rows[target.name], sorter=order).clip(max=len(order) - 1)]
        declared = settings[found] == episodes.rows[target.name]
        runs = episodes.numbers[declared]
        steps = np.arange(len(runs)) - np.searchsorted(runs, runs)
        early, shape = steps < RUN_ROUNDS_MAX, (len(episodes), RUN_ROUNDS_MAX)
        rounds, places = np.zeros(shape, episodes.rows.dtype), np.full(shape, -1)
        rounds[runs[early], steps[early]] = episodes.rows[declared][early]
        places[runs[early], steps[early]] = found[declared][early]
        return rounds, places
