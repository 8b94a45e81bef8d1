"""The `Task` interface: all that differs between one kind of model and another.

A task reads its data (`open`), builds its network and loss (`build`), scores (`evaluate`, `judge`) and packs (`pack`).
`training.learner.Learner` adds the rest: the optimizer's steps, the EMA, checkpoints, erasure, candidates and status.
A task that learns from a row for each sample starts from `ExampleTask`, which leaves two methods to write.
"""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import Stream
from peerloom.node.models import Version
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.candidate import Judge, Score
from peerloom.trainer.data.examples import Array
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.schedules import Progress, Schedule

if TYPE_CHECKING:
    from peerloom.trainer.tasks.objective import Objective

ObjectiveT = TypeVar("ObjectiveT", bound="Objective")
Packed = tuple[Version, dict[str, Array]]  # With samples of its inputs, on which a diff's fidelity is measured.


class Weights(Protocol[ObjectiveT]):
    """The three copies of a task's network. Training changes them in place."""

    live: ObjectiveT  # What the optimizer updates.
    average: ObjectiveT  # Its exponential moving average (EMA).
    best: ObjectiveT  # The average at the best evaluation, which is what is released.
    steps: int


class Released(Protocol):
    def __call__(self, model: str, version: str | None = None) -> Version | None:
        """Any model's version with this hash, or by default its stable one, if it has one."""


class TrainingContext(NamedTuple):
    catalog: Catalog
    rows_folder: Path  # For files that hold samples. It is emptied whenever they are read again.
    rank: int
    ranks: int
    seed: int
    clock: Callable[[], float]
    released: Released


class SettingsChange(NamedTuple):
    """What a change of the project file means for a model that has already trained."""

    description: str  # Empty if nothing has changed.
    needs_new_model: bool
    needs_new_samples: bool
    needs_new_optimizer: bool = False


class Task(abc.ABC, Generic[ObjectiveT]):
    """Making one reads no data. `evaluate`, `pack` and `status` may only be called after `open`."""

    is_distributed = True  # Under torchrun, whether every rank trains it, or only the main one.
    schedule: Schedule  # When to train, evaluate and release.

    def __init__(self, name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> None:
        self.name, self.spec, self.stream, self.project_folder = name, spec, stream, project_folder

    @abc.abstractmethod
    def build(self) -> ObjectiveT:
        """The network and its loss, with random weights."""

    @abc.abstractmethod
    def open(self, context: TrainingContext, weights: Weights[ObjectiveT]) -> Loader:
        """Begin to read. A task that also plays, to make data of its own, plays with `weights`."""

    def calibrate(self, objective: ObjectiveT) -> None:
        """Before an evaluation, fit whatever depends on finished weights."""

    def evaluate(self, objective: ObjectiveT) -> Score | None:
        """A quick score, by which the best weights are kept. With None, the newest are, and `judge` scores them."""
        return None

    def played_scores(self) -> dict[str, float]:
        """For a task that `evaluate` cannot score, how its latest play went. The model log keeps this."""
        return {}

    @abc.abstractmethod
    def pack(self, objective: ObjectiveT) -> Packed:
        """These weights as a version that a game can run. It is always given the same object."""

    @abc.abstractmethod
    def judge(self, catalog: Catalog) -> Judge:
        """What scores any version for the release gate. Before `open`, it reads the stream once for itself."""

    @abc.abstractmethod
    def settings(self, ranks: int) -> dict[str, str]:
        """All that training depends on. A checkpoint keeps it."""

    @abc.abstractmethod
    def change_between(self, old: Mapping[str, str], new: Mapping[str, str]) -> SettingsChange: ...

    @abc.abstractmethod
    def describe(self, settings: Mapping[str, str], steps: int) -> dict[str, Any]:
        """What the model log says of a candidate's training. It must have the key "task"."""

    def snapshot(self) -> dict[str, Array]:
        """The task's own state for a checkpoint, besides weights. It must hold no samples."""
        return {}

    def restore(self, saved: Mapping[str, Array], fresh: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
        """Take back the task's snapshot, and return the checkpoint's arrays.

        An earlier release's checkpoint is migrated here: its `progress`, and its arrays to the names in `fresh`.
        """
        return dict(saved)

    def status(self, objective: ObjectiveT) -> dict[str, Any]:
        return {}
