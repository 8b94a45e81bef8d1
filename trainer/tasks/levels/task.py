"""The `levels` and `characters` tasks. Only a packed generator can be scored, so the newest average is offered."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import Stream
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer import user_code
from peerloom.trainer.candidate import Judge
from peerloom.trainer.data.examples import Array
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import Packed, SettingsChange, Task, TrainingContext, Weights
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.levels.evaluator import LevelEvaluator
from peerloom.trainer.tasks.levels.glossary import Glossary
from peerloom.trainer.tasks.levels.judging import referee_for, settings_of
from peerloom.trainer.tasks.levels.parts import sprite_sheet
from peerloom.trainer.tasks.levels.schedule import StepBudget
from peerloom.trainer.tasks.schedules import Progress

if TYPE_CHECKING:
    from peerloom.trainer.tasks.levels.objective import LevelObjective
    from peerloom.trainer.tasks.levels.packaging import LevelPackager


class _Saved(msgspec.Struct):
    """The checkpoint's array "plan": the `StepBudget`, and the legend's phrases."""

    due: int
    examples: int
    played: int
    phrases: tuple[str, ...]
    measures: tuple[str, ...] = ()
    steps: int = 0  # Only in version 0.2.0's checkpoints.


class LevelGeneration(Task["LevelObjective"]):
    is_distributed = False
    schedule: StepBudget

    def __init__(self, name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> None:
        super().__init__(name, spec, stream, project_folder)
        self._settings, self._referee = settings_of(spec), referee_for(spec, stream, project_folder)
        self._glossary = Glossary(self._settings.encoder, project_folder)
        self._sprites = sprite_sheet(self._referee.legend.slots, self._settings, project_folder)
        self.schedule = StepBudget(self._settings)
        self._dataset: LevelDataset | None = None
        self._packager: LevelPackager | None = None

    def build(self) -> "LevelObjective":
        from peerloom.trainer.tasks.levels.objective import LevelObjective

        return LevelObjective(self._referee.legend, self._settings.width)

    def open(self, context: TrainingContext, weights: Weights["LevelObjective"]) -> Loader:
        from peerloom.trainer.tasks.levels.loader import LevelLoader

        self._dataset = LevelDataset(self.name, self.spec, context.catalog, self._referee, self._glossary)
        return LevelLoader(self._settings, self._referee, self._dataset, self.schedule, context, weights)

    def pack(self, objective: "LevelObjective") -> Packed:
        from peerloom.trainer.tasks.levels.packaging import LevelPackager

        assert self._dataset is not None, "the task has not been opened"
        self._packager = self._packager or LevelPackager(objective.network, self._glossary, self._sprites)
        return self._packager.pack(self._referee.legend, self._dataset.examples)

    def judge(self, catalog: Catalog) -> Judge:
        if (dataset := self._dataset) is None:
            dataset = LevelDataset(self.name, self.spec, catalog, self._referee, self._glossary)
            dataset.follow()
            while dataset.work():
                pass
        return LevelEvaluator(dataset, self._referee).judge

    def settings(self, ranks: int) -> dict[str, str]:
        legend, code = self._referee.legend, user_code.source(self._settings.judge, self.project_folder)[1]
        return {
            "network": repr(
                (legend.shape, legend.slots or legend.tiles, legend.pieces, legend.traits, self._settings.width)
            ),
            "settings": hashlib.sha256(encode((self._settings, self._sprites)) + code).hexdigest(),
        }

    def change_between(self, old: Mapping[str, str], new: Mapping[str, str]) -> SettingsChange:
        if old.get("network") != new["network"]:
            return SettingsChange(
                "the grid, tiles, parts, inputs or width", needs_new_model=True, needs_new_samples=True
            )
        return SettingsChange("the settings or the judge" * (old != new), needs_new_model=False, needs_new_samples=True)

    def describe(self, settings: Mapping[str, str], steps: int) -> dict[str, Any]:
        return {"task": self.spec.task, "steps": steps, "width": self._settings.width}

    def snapshot(self) -> dict[str, Array]:
        budget, legend = self.schedule, self._referee.legend
        plan = _Saved(budget.due, budget.examples, budget.played, legend.phrases, legend.measures)
        return {"plan": np.frombuffer(encode(plan), np.uint8)}

    def restore(self, saved: Mapping[str, Array], fresh: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
        plan, budget = decode(saved["plan"].tobytes(), _Saved), self.schedule
        budget.due, budget.examples, budget.played = plan.due, plan.examples, plan.played
        self._referee.legend = msgspec.structs.replace(
            self._referee.legend, phrases=plan.phrases, measures=plan.measures
        )
        if "steps" in saved:
            return dict(saved)
        # Version 0.2.0 kept only the live and averaged parameters, under the network's own names. Its network had no
        # critic, so the layers that still fit are a start, and the whole budget of steps is due again.
        progress.evaluated_at = progress.improved_at = plan.steps
        budget.due, arrays = plan.steps + self._settings.steps, dict(fresh)
        for name, array in fresh.items():
            old = saved.get(name.replace("best.", "average.", 1).replace(".network.", ".", 1), array)
            arrays[name] = old if old.shape == array.shape else array
        return arrays | {"steps": np.array(plan.steps)}
