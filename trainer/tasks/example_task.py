"""The base of the tasks that learn from examples, a row for each sample, and are scored on held-out episodes."""

import abc
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import Stream
from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.node.models import Session, Version
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.candidate import Judge, Score
from peerloom.trainer.data.batch_loader import BatchLoader
from peerloom.trainer.data.examples import Array, Examples
from peerloom.trainer.data.held_out import HeldOut, held_out_of
from peerloom.trainer.tasks import load_task
from peerloom.trainer.tasks.answers import answers_of
from peerloom.trainer.tasks.base import Packed, SettingsChange, Task, TrainingContext, Weights
from peerloom.trainer.tasks.measures import JOINT, guess_score
from peerloom.trainer.tasks.schedules import EarlyStopping
from peerloom.trainer.tasks.suspicion import suspect_episodes
from peerloom.trainer.user_code import code_digest

if TYPE_CHECKING:
    from peerloom.trainer.tasks.deployed import Packager
    from peerloom.trainer.tasks.example_objective import ExampleObjective

# The held-out share is among these because a model must not be judged on episodes that it has trained on.
_NEW_MODEL = {"task", "stream", "inputs", "target", "history", "differences", "features", "network", "fields"}
_NEW_MODEL |= {
    "benchmark",
    "training.held_out",
    "split_by",
    "where",
    "start_from",
    "images",
    "points_at",
    "memory",
    "previous_action",
}
_NEW_SAMPLES = {"reward", "discount", "bots", "buffers.by", "buffers.bins", "buffers.capacity", "buffers.memory_mb"}
_NEW_SAMPLES |= {"mask", "training.sequence_steps", "buffer keys", "ranks", "examples", *_NEW_MODEL}


def _by_key(spec: ModelSpec) -> dict[str, Any]:
    """The settings that training depends on, by the project file's key."""
    settings: dict[str, Any] = msgspec.to_builtins(spec)
    for table in ("buffers", "training", "reinforcement"):
        settings |= {f"{table}.{key}": value for key, value in settings.pop(table).items()}
    del settings["rollout"], settings["diffs"], settings["evaluate"], settings["playtest"]
    return settings | {"training.weight_decay": spec.training.decay}


class ExampleTask(Task["ExampleObjective"]):
    """A subclass supplies `build` and `measure`."""

    def __init__(self, name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> None:
        super().__init__(name, spec, stream, project_folder)
        self.examples, self.schedule = Examples(spec, stream), EarlyStopping(spec.training, self._batch_samples)
        self._loader: BatchLoader | None = None
        self._packager: Packager | None = None

    @abc.abstractmethod
    def measure(self, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        """Each row's value in each measure that the outputs allow. Higher is better, and the first one decides."""

    def reweigh(self, measures: dict[str, Array], rows: Array) -> dict[str, Array]:
        """For a task in which some rows matter more. Episodes that look false have been found before this."""
        return measures

    def open(self, context: TrainingContext, weights: Weights["ExampleObjective"]) -> BatchLoader:
        self._loader = BatchLoader(
            self.examples,
            context.catalog,
            context.rows_folder,
            context.rank,
            context.ranks,
            context.seed,
            context.clock,
        )
        return self._loader

    def calibrate(self, objective: "ExampleObjective") -> None:
        objective.calibrate(self._evaluation_rows)

    def evaluate(self, objective: "ExampleObjective", rows: Array | None = None) -> Score:
        rows = self._evaluation_rows if rows is None else rows
        score = self.score(objective.answer_rows(rows), rows)
        assert score is not None, "a task measures its own network's outputs"
        return score

    def score(self, outputs: Mapping[str, Array], rows: Array) -> Score | None:
        """Totals by episode or, with `split_by`, by group, since those are what is independent."""
        if (counted := self.examples.counted(rows)) is not None and counted.any():
            outputs, rows = {name: values[counted] for name, values in outputs.items()}, rows.compress(counted)
        if not (measures := self.measure(outputs, rows)):
            return None
        spec, first, suspect = self.spec, next(name for name in measures if name != JOINT), None
        groups, index = np.unique(self.examples.groups(rows), return_inverse=True)
        if spec.distrusts and not spec.benchmark and first in ("log_likelihood", "clipped_explained", "combined"):
            suspect = suspect_episodes(measures[first] - guess_score(self.examples, rows), index)
        measures = self.reweigh(measures, rows)
        totals = {name: np.bincount(index, values).astype(np.float64) for name, values in measures.items()}
        return Score(groups, np.bincount(index).astype(np.float64), totals, suspect)

    def judge(self, catalog: Catalog) -> Judge:
        held_out = self._loader.held_out if self._loader else held_out_of(self.examples, catalog)
        return functools.partial(self.score_version, held_out)

    def score_version(self, held_out: HeldOut, version: Version) -> Score | None:
        """None if nothing is held out, or the version reads or answers other fields than this model."""
        rows = held_out.rows
        if not len(rows) or not {p.name for p in version.signature.required} <= set(
            self.examples.model_inputs(rows[:1])
        ):
            return None
        session = Session(version)
        try:
            outputs = answers_of(version, session, self.examples, rows)
        except PeerloomError:
            return None
        return self.score(outputs, rows)

    def pack(self, objective: "ExampleObjective") -> Packed:
        from peerloom.trainer.tasks.deployed import Packager

        self._packager = self._packager or Packager(objective, self.examples)
        return self._packager.pack(self._evaluation_rows)

    def settings(self, ranks: int) -> dict[str, str]:
        """By the project file's key, as JSON."""
        examples, settings = self.examples, _by_key(self.spec)
        settings["fields"] = [
            (each.name, each.dtype, each.shape, each.classes) for each in (*examples.inputs, *examples.targets)
        ]
        settings |= {"buffer keys": examples.key_shape, "ranks": ranks}
        settings |= {"code": code_digest(self.spec, self.project_folder), "examples": examples.revision}
        return {key: msgspec.json.encode(value).decode() for key, value in settings.items()}

    def change_between(self, old: Mapping[str, str], new: Mapping[str, str]) -> SettingsChange:
        """A key that is newer than the checkpoint had its default."""
        defaults = _by_key(ModelSpec())
        keys = [key for key in new if old.get(key, msgspec.json.encode(defaults.get(key)).decode()) != new[key]]
        needs = (not each.isdisjoint(keys) for each in (_NEW_MODEL, _NEW_SAMPLES, {"training.optimizer"}))
        return SettingsChange(", ".join(keys), *needs)

    def describe(self, settings: Mapping[str, str], steps: int) -> dict[str, Any]:
        return {key: msgspec.json.decode(value) for key, value in settings.items() if key != "fields"}

    def status(self, objective: "ExampleObjective") -> dict[str, Any]:
        return {"suspect_share": round(objective.suspicion.share, 3)}

    def _batch_samples(self) -> int:
        return self._loader.batch_samples if self._loader else self.spec.training.batch_size

    @property
    def _evaluation_rows(self) -> Array:
        assert self._loader is not None, "the task has not been opened"
        return self._loader.evaluation_rows


def load_example_task(name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> ExampleTask:
    """For the commands that work on rows of examples: comparing dataset versions, and refinement."""
    task = load_task(name, spec, stream, project_folder)
    if not isinstance(task, ExampleTask) or spec.task_entry.learns_by_playing:
        raise UsageError(f"this command cannot train a model of the {spec.task} task")
    return task
