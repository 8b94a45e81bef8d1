"""When a generator trains. New data adds steps to a budget, and training stops when they are spent."""

from typing import Any

from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.schedules import Progress, Schedule

REVISION_SHARE = 0.1  # Of `steps`: what a change of settings adds, and the most that feedback adds at once.
STEPS_PER_FEEDBACK = 10


class StepBudget(Schedule):
    def __init__(self, settings: GeneratorSpec) -> None:
        self._settings, self.progress = settings, Progress()
        self.due = 0  # The step at which to stop.
        self.examples = self.played = 0  # How many of each have added steps.
        self._counted: int | None = None  # The seq of the last shard that did.

    def earn(self, dataset: LevelDataset, steps: int) -> bool:
        """Add steps for the levels that have come since the last call. Returns whether any shard has."""
        if dataset.read == self._counted or not len(dataset.examples):
            return False
        if self._counted is None:  # Seqs do not outlast a restart, since a rebuilt catalog numbers shards anew.
            examples, played = max(len(dataset.examples) - self.examples, 0), max(len(dataset.played) - self.played, 0)
        else:
            examples, played = dataset.newer_than(self._counted)
        whole = self._settings.steps
        left = self.due - steps + whole * examples / len(dataset.examples)
        left = max(left, min(left + STEPS_PER_FEEDBACK * played, REVISION_SHARE * whole))
        self.due, self._counted = steps + round(min(left, whole)), dataset.read
        self.examples, self.played = len(dataset.examples), len(dataset.played)
        return True

    def may_repeat(self, steps: int) -> bool:
        return steps < self.due

    def revise(self, steps: int) -> None:
        self.due = max(self._settings.steps, steps + round(REVISION_SHARE * self._settings.steps))

    def evaluation_is_due(self, steps: int) -> bool:
        last = self.progress.evaluated_at
        return steps > last and steps >= min(self.due, last + self._settings.release_every_steps)

    def release_is_due(self, steps: int, since_last_s: float) -> bool:
        return steps == self.progress.evaluated_at

    def status(self) -> dict[str, Any]:
        return {"steps_due": self.due, **super().status()}
