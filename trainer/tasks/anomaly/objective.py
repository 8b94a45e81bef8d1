"""The network and loss of the `anomaly` task."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import Array, Examples
from peerloom.trainer.tasks.encodings import Normalizer
from peerloom.trainer.tasks.example_objective import ExampleObjective, Tensors
from peerloom.trainer.tasks.preprocessing import VECTOR
from peerloom.trainer.tasks.recurrent import Memory

THUMBNAIL_SIDE = 8
CALIBRATION_ROWS = 2048


class Autoencoder(ExampleObjective):
    """`anomaly` says how many standard deviations a sample's error is from that of people, either way,
    since input that is too regular is as inhuman as input that is too wild."""

    outputs = ("anomaly", "error")

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__(examples, folder)
        size = self._flat({name: torch.zeros(1, *shape) for name, shape in self.preprocessor.shapes.items()}).shape[1]
        self._build(size, 0.0, bottleneck=min(32, max(1, size // 4)))
        self.errors = Normalizer(1)

    @torch.no_grad()
    def calibrate(self, rows: Array) -> None:
        errors = self.answer_rows(self._examples.thinned(rows, CALIBRATION_ROWS))["error"]
        self.errors.batches.zero_()
        self.errors.observe(self._log(self._tensor(errors)))

    def answer(self, inputs: Tensors, memory: Memory | None = None) -> dict[str, Tensor]:
        prepared = self.preprocessor(inputs)
        error = (self._run(inputs, prepared, memory) - self._flat(prepared)).square().mean(1)
        return {"anomaly": self.errors(self._log(error)).abs()[:, 0], "error": error}

    def forward(self, batch: TrainingBatch) -> Tensor:
        inputs = self.tensors(batch.rows)
        prepared = self.preprocessor(inputs)
        rebuilt, wanted = self._run(inputs, prepared, self.memory_of(batch.rows)), self._flat(prepared).detach()
        if (counted := self._examples.counted(batch.rows)) is not None and counted.any():
            batch, rebuilt, wanted = batch.take(counted), rebuilt[self._tensor(counted)], wanted[self._tensor(counted)]
        weights = None if batch.weights is None else self._tensor(batch.weights)
        if self._loss:
            return self._own_loss({"inputs": rebuilt}, {"inputs": wanted}, weights)
        loss = functional.huber_loss(rebuilt, wanted, reduction="none").mean(1)
        return (loss if weights is None else loss * weights).mean()

    @staticmethod
    def _log(error: Tensor) -> Tensor:
        return (error + 1e-4).log()[:, None]

    @staticmethod
    def _flat(prepared: Tensors) -> Tensor:
        parts = []
        for name, value in prepared.items():
            if name == VECTOR:
                parts.append(value)
            elif value.dim() == 3:  # A list has no order to rebuild, so it is its items' mean and root mean square.
                items, count = value[:, :, 1:], value[:, :, :1].sum(1).clamp(min=1)
                parts += [items.sum(1) / count, (items.square().sum(1) / count).sqrt()]
            else:
                patch = [max(1, side // THUMBNAIL_SIDE) for side in value.shape[2:]]
                parts.append(functional.avg_pool2d(value, patch).flatten(1))
        return torch.cat(parts, 1)
