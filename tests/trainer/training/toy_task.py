"""A whole task in one file: least-squares regression by a single linear layer."""

import numpy as np
from torch import nn

from peerloom.trainer.tasks.example_objective import ExampleObjective
from peerloom.trainer.tasks.example_task import ExampleTask
from peerloom.trainer.tasks.preprocessing import VECTOR


class Line(ExampleObjective):
    def __init__(self, examples, folder):
        super().__init__(examples, folder)
        (self.target,) = self.outputs = examples.spec.targets
        self.line = nn.Linear(self.preprocessor.shapes[VECTOR][0], 1)

    def answer(self, inputs, memory=None):
        return {self.target: self.line(self.preprocessor(inputs)[VECTOR])[:, 0]}

    def forward(self, batch):
        columns = self.tensors(batch.rows)
        return nn.functional.mse_loss(self.answer(columns)[self.target], columns[self.target])


class Regression(ExampleTask):
    def build(self):
        return Line(self.examples, self.project_folder)

    def measure(self, outputs, rows):
        (target,) = self.spec.targets
        return {"closeness": -np.abs(outputs[target] - rows[target])} if target in outputs else {}
