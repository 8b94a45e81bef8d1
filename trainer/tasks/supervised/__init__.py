"""The tasks that predict a recorded target: `imitation`, `prediction` and `reward`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.example_task import ExampleTask
from peerloom.trainer.tasks.measures import measure, weighted_by_return

if TYPE_CHECKING:
    from peerloom.trainer.tasks.example_objective import ExampleObjective


class Imitation(ExampleTask):
    """Behaviour cloning. A numeric target leans to the median, which false samples move less than the mean."""

    huber_delta = 1.0
    has_critic = False

    def build(self) -> "ExampleObjective":
        from peerloom.trainer.tasks.supervised.objective import Supervised

        return Supervised(self.examples, self.project_folder, huber_delta=self.huber_delta, critic=self.has_critic)

    def measure(self, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        return measure(self.examples, outputs, rows)


class Prediction(Imitation):
    """The target is the episode's outcome, and a number must be predicted by its mean."""

    huber_delta = 5.0


class RewardWeighted(Imitation):
    """Imitation that weighs each move by its advantage."""

    has_critic = True

    def reweigh(self, measures: dict[str, Array], rows: Array) -> dict[str, Array]:
        return weighted_by_return(self.spec, measures, rows) | measures
