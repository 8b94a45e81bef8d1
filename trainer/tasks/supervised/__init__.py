"""The tasks that predict a recorded target: `imitation`, `prediction` and `reward`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.example_task import ExampleTask
from peerloom.trainer.tasks.measures import measure, weighted_by_return
from peerloom.trainer.tasks.schedules import Progress
from peerloom.trainer.tasks.supervised.migration import with_heads

if TYPE_CHECKING:
    from peerloom.trainer.tasks.example_objective import ExampleObjective


class Imitation(ExampleTask):
    """Behaviour cloning."""

    has_critic = False

    def build(self) -> "ExampleObjective":
        from peerloom.trainer.tasks.supervised.objective import Supervised

        return Supervised(self.examples, self.project_folder, critic=self.has_critic)

    def measure(self, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        return measure(self.examples, outputs, rows)

    def restore(self, saved: Mapping[str, Array], fresh: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
        return with_heads(saved, fresh, progress)


class Prediction(Imitation):
    """The target is the episode's outcome, and a number must be predicted by its mean."""


class RewardWeighted(Imitation):
    """Imitation that weighs each move by its advantage."""

    has_critic = True

    def reweigh(self, measures: dict[str, Array], rows: Array) -> dict[str, Array]:
        return weighted_by_return(self.spec, measures, rows) | measures
