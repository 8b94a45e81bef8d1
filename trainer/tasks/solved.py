"""The base of the tasks that solve for a whole model at once, from whole episodes, and solve again as data comes.

For the training loop, one solution is one step. The solver runs in the loader, a slice at a time, so that other models
get their turns and an erasure can stop it.
"""

import abc
import functools
import math
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import Stream
from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Session, Version
from peerloom.node.releases.model_spec import ModelSpec, TrainingSpec
from peerloom.trainer.candidate import Judge, Score
from peerloom.trainer.data.episodes import Episodes, EpisodeStore
from peerloom.trainer.data.examples import SOURCE, Array, Examples
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import Packed, SettingsChange, Task, TrainingContext, Weights
from peerloom.trainer.tasks.schedules import GROWTH_MIN, Progress, Schedule

if TYPE_CHECKING:
    from peerloom.trainer.tasks.objective import Solved

QUIET_S = 2.0  # Shards come in bursts, and a solution waits this long for the rest of one.
STALE_S = 3600.0  # After this long, any change of the data is worth a solution.
JUDGED_EPISODES_MAX = 1000
_SAVED = "solution."


class Solution(NamedTuple):
    arrays: dict[str, Array]  # They hold no samples.
    loss: float


Solver = Generator[None, None, Solution | None]  # It yields between slices of work. None is too little data.


class SolveOnce(Schedule):
    """Every solution is a candidate."""

    def __init__(self) -> None:
        self.progress = Progress()

    def may_repeat(self, steps: int) -> bool:
        return False

    def revise(self, steps: int) -> None:
        """Every start solves again."""

    def evaluation_is_due(self, steps: int) -> bool:
        return steps > self.progress.evaluated_at

    def release_is_due(self, steps: int, since_last_s: float) -> bool:
        return True


class SolvingLoader(Loader):
    """Its batch is the loss of a solution that has just been found."""

    def __init__(
        self, store: EpisodeStore, solve: Callable[[Episodes], Solver], spec: TrainingSpec, clock: Callable[[], float]
    ) -> None:
        self._store, self._solve, self._every_s, self._clock = store, solve, spec.release_every_s, clock
        self._solver: Solver | None = None
        self._solving = np.empty(0, np.int64)  # The sources of the solver's rows.
        self._changes = self._solved_size = 0  # Samples that came since the last solution began, and those it had.
        self._solved_at = self._read_at = self._wanted_at = -math.inf
        self.solution: Solution | None = None

    @property
    def held_out_samples(self) -> int:
        return self._store.held_out_samples

    @property
    def is_filling(self) -> bool:
        """A solution is wanted, and waits for its time."""
        is_stale = self._clock() - self._solved_at >= STALE_S
        return self._solver is None and self._changes > (0 if is_stale else (GROWTH_MIN - 1) * self._solved_size)

    def follow(self) -> bool:
        if erased := self._store.follow():
            self._stop()
            self._changes, self._solved_size, self.samples = 1, 0, self._store.samples
        return erased

    def next(self, *, may_repeat: bool) -> float | None:
        store, now = self._store, self._clock()
        self._wanted_at = self._wanted_at if self.is_filling else now
        quiet_at = min(self._read_at + QUIET_S, self._wanted_at + self._every_s)
        if self._solver is None and store.unread_shards:
            before = store.samples + store.held_out_samples
            store.read_on()
            self.samples, self._read_at = store.samples, now
            self._changes += store.samples + store.held_out_samples - before
        elif self.is_filling and now >= max(self._solved_at + self._every_s, quiet_at):
            episodes = store.training()
            self._solver, self._solving = self._solve(episodes), np.unique(episodes.rows[SOURCE])
            self._changes, self._solved_size = 0, store.samples + store.held_out_samples
        loss = self._work()
        self.busy = self._solver is not None or bool(store.unread_shards) or loss is not None
        return loss

    def holders(self) -> dict[str, Array]:
        return self._store.holders() | {"solver": self._solving}

    def status(self) -> dict[str, Any]:
        return {"held_out_samples": self.held_out_samples, "unread_shards": self._store.unread_shards}

    def close(self) -> None:
        self._stop()

    def _work(self) -> float | None:
        try:
            return next(self._solver) if self._solver else None
        except StopIteration as finished:
            self._stop()
            if finished.value is None:
                return None
            self.solution, self._solved_at = finished.value, self._clock()
            return float(finished.value.loss)

    def _stop(self) -> None:
        self._solver, self._solving = None, self._solving[:0]


class SolvedTask(Task["Solved"]):
    """A subclass supplies `solve`, `version_of` and `measure`."""

    is_distributed = False

    def __init__(self, name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> None:
        super().__init__(name, spec, stream, project_folder)
        self.examples, self.schedule = Examples(msgspec.structs.replace(spec, inputs=self.reads), stream), SolveOnce()
        self._store: EpisodeStore | None = None
        self._loader: SolvingLoader | None = None
        self._restored: dict[str, Array] = {}

    @property
    def reads(self) -> tuple[str, ...]:
        """The fields that it learns from, besides the target."""
        return self.spec.inputs

    @property
    def solution(self) -> dict[str, Array]:
        """The arrays of the last solution, which a restart keeps. Empty before the first."""
        return self._loader.solution.arrays if self._loader and self._loader.solution else self._restored

    @abc.abstractmethod
    def solve(self, episodes: Episodes) -> Solver: ...

    @abc.abstractmethod
    def version_of(self, solution: Mapping[str, Array]) -> Version: ...

    @abc.abstractmethod
    def measure(self, version: Version, session: Session, episodes: Episodes) -> dict[str, Array]:
        """Each episode's value in each measure, or NaN where it has none. Higher is better, and the first decides."""

    def build(self) -> "Solved":
        from peerloom.trainer.tasks.objective import Solved

        return Solved()

    def open(self, context: TrainingContext, weights: Weights["Solved"]) -> Loader:
        context.rows_folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Checkpoints are written beside it.
        self._store = EpisodeStore(self.examples, context.catalog)
        self._loader = SolvingLoader(self._store, self.solve, self.spec.training, context.clock)
        return self._loader

    def pack(self, objective: "Solved") -> Packed:
        """With no samples, so diffs are lossless: most of these weights are ids and tables of whole numbers."""
        return self.version_of(self.solution), {}

    def judge(self, catalog: Catalog) -> Judge:
        return functools.partial(self._score, self._store or EpisodeStore(self.examples, catalog).read_all())

    def settings(self, ranks: int) -> dict[str, str]:
        settings = {key: getattr(self.spec, key) for key in ("task", "stream", *(self.spec.task_entry.takes or ()))}
        fields = (*self.examples.inputs, *self.examples.targets)
        settings["fields"] = [(each.name, each.dtype, each.shape, each.classes) for each in fields]
        return {key: msgspec.json.encode(value).decode() for key, value in settings.items()}

    def change_between(self, old: Mapping[str, str], new: Mapping[str, str]) -> SettingsChange:
        keys = [key for key in new if old.get(key) != new[key]]
        return SettingsChange(", ".join(keys), needs_new_model=bool(keys), needs_new_samples=True)

    def describe(self, settings: Mapping[str, str], steps: int) -> dict[str, Any]:
        return {key: msgspec.json.decode(value) for key, value in settings.items() if key != "fields"}

    def snapshot(self) -> dict[str, Array]:
        return {_SAVED + name: array for name, array in self.solution.items()}

    def restore(self, saved: Mapping[str, Array], fresh: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
        self._restored = {name.removeprefix(_SAVED): saved[name] for name in saved if name.startswith(_SAVED)}
        return dict(saved)

    def _score(self, store: EpisodeStore, version: Version) -> Score | None:
        """None if nothing held out can be measured, or the version reads or answers other things than this model."""
        episodes = store.held_out().first(JUDGED_EPISODES_MAX)
        try:
            measures = self.measure(version, Session(version), episodes) if len(episodes) else {}
        except (PeerloomError, KeyError):
            return None
        if not measures or not (measured := ~np.isnan(next(iter(measures.values())))).any():
            return None
        groups, index = np.unique(self.examples.groups(episodes.rows)[episodes.starts][measured], return_inverse=True)
        totals = {name: np.bincount(index, values[measured]).astype(np.float64) for name, values in measures.items()}
        return Score(groups, np.bincount(index).astype(np.float64), totals)
