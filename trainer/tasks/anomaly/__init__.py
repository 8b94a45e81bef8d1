"""The `anomaly` task: an autoencoder of people's input, whose error says how unlike theirs a sample is."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.example_task import ExampleTask

if TYPE_CHECKING:
    from peerloom.trainer.tasks.example_objective import ExampleObjective

ERROR_MAX = 25.0  # Of one sample's reconstruction, in variances.


class Anomaly(ExampleTask):
    def build(self) -> "ExampleObjective":
        from peerloom.trainer.tasks.anomaly.objective import Autoencoder

        return Autoencoder(self.examples, self.project_folder)

    def measure(self, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        error = outputs.get("error")
        if error is None or error.size != len(rows):
            return {}
        return {"reconstruction": -np.fmin(error.ravel(), ERROR_MAX)}
