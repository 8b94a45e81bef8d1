"""The `reinforcement` task. No held-out data can score a policy, so the newest weights are always those offered."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema import Stream
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.candidate import Judge
from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.base import TrainingContext, Weights
from peerloom.trainer.tasks.example_task import ExampleTask
from peerloom.trainer.tasks.reinforcement.league import PastVersion
from peerloom.trainer.tasks.schedules import Progress, Schedule

if TYPE_CHECKING:
    from peerloom.trainer.tasks.reinforcement.loader import RoundLoader
    from peerloom.trainer.tasks.reinforcement.ppo import PPO


class RoundsState(msgspec.Struct):
    """The checkpoint's array "rounds". It holds no samples, so a restart loses only those of one round."""

    place: tuple[int, bytes] = (0, b"")
    samples: int = 0
    rounds: int = 0
    practised: int = 0
    reward_figures: list[list[float]] = []
    league: list[PastVersion] = []


class AfterEachRound(Schedule):
    """The first policy is offered at once, so that games have one to play. If they have one already, as when the model
    is trained afresh, nothing is offered until the play so far has been learned from."""

    def __init__(self, every_s: float) -> None:
        self.progress, self._every_s = Progress(), every_s
        self.loader: RoundLoader | None = None
        self.replaces_a_version = False

    def may_repeat(self, steps: int) -> bool:
        return False

    def revise(self, steps: int) -> None:
        pass

    def evaluation_is_due(self, steps: int) -> bool:
        assert self.loader is not None
        is_first = not (self.progress.candidates or self.progress.unoffered or self.replaces_a_version)
        return is_first or (steps > self.progress.evaluated_at and not self.loader.is_in_round)

    def offer_is_due(self, steps: int, since_last_s: float, *, has_samples: bool, is_finished: bool) -> bool:
        return self.release_is_due(steps, since_last_s)

    def release_is_due(self, steps: int, since_last_s: float) -> bool:
        assert self.loader is not None
        return since_last_s >= self._every_s and not (self.replaces_a_version and self.loader.arrivals.is_in_history)


class Reinforcement(ExampleTask):
    is_distributed = False

    def __init__(self, name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> None:
        super().__init__(name, spec, stream, project_folder)
        self.schedule = self._rounds_schedule = AfterEachRound(spec.training.release_every_s)
        self.saved = RoundsState()

    def build(self) -> "PPO":
        from peerloom.trainer.tasks.reinforcement.ppo import PPO

        return PPO(self.examples, self.project_folder)

    def open(self, context: TrainingContext, weights: Weights[Any]) -> "RoundLoader":  # type: ignore[override]
        from peerloom.trainer.tasks.reinforcement.loader import RoundLoader

        schedule = self._rounds_schedule
        if not weights.steps:  # The checkpoint may have been of another architecture.
            self.saved = RoundsState()
            schedule.replaces_a_version = context.released(self.name) is not None
        if schedule.loader:
            schedule.loader.close()
        schedule.loader = RoundLoader(self, context, weights, relearns=schedule.replaces_a_version)
        return schedule.loader

    def measure(self, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        return {}

    def calibrate(self, objective: Any) -> None:
        pass

    def evaluate(self, objective: Any, rows: Array | None = None) -> None:  # type: ignore[override]
        return None

    def judge(self, catalog: Catalog) -> Judge:
        return lambda version: None

    def played_scores(self) -> dict[str, float]:
        return self._rounds.scores()

    def status(self, objective: Any) -> dict[str, Any]:
        return {}

    def snapshot(self) -> dict[str, Array]:
        loader = self._rounds
        counts = loader.samples, loader.rounds, loader.practised
        state = RoundsState(loader.arrivals.place, *counts, [*loader.screen.shards], [*loader.league.members.values()])
        return {"rounds": np.frombuffer(encode(state), np.uint8)}

    def restore(self, saved: Mapping[str, Array], fresh: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
        self.saved = decode(saved["rounds"].tobytes(), RoundsState)
        return dict(saved)

    @property
    def _rounds(self) -> "RoundLoader":
        assert self._rounds_schedule.loader is not None, "the task has not been opened"
        return self._rounds_schedule.loader

    @property
    def _evaluation_rows(self) -> Array:
        return self._rounds.last_rows
