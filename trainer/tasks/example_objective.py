"""The base of the networks that learn from examples: preprocessing, and the default network or the studio's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer import user_code
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import Array, Examples
from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.objective import Objective
from peerloom.trainer.tasks.optimizers import build_optimizer
from peerloom.trainer.tasks.preprocessing import Preprocessor
from peerloom.trainer.tasks.suspicion import Suspicion

Tensors = Mapping[str, Tensor]

OUTPUTS_MAX = 2**18


class ExampleObjective(Objective):
    """A subclass supplies `forward`, the loss of a `TrainingBatch`, and `answer`, which gives a game the `outputs`."""

    outputs: Sequence[str]
    draws = False  # Whether `answer` also takes a seed and a temperature among its inputs.

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__()
        self._examples, self._spec, self._folder = examples, examples.spec, folder
        features = [self._module(reference) for reference in self._spec.features]
        self.preprocessor = Preprocessor(self._spec, examples.inputs, features)
        self.suspicion = Suspicion()
        self.may_leave_parameters_unused = bool(self._spec.network or features)
        self._loss = user_code.load(self._spec.loss, folder) if self._spec.loss else None

    def answer(self, inputs: Tensors) -> dict[str, Tensor]:
        raise NotImplementedError

    @torch.no_grad()
    def answer_rows(self, rows: Array) -> dict[str, Array]:
        return {name: value.numpy(force=True) for name, value in self.answer(self.tensors(rows)).items()}

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [build_optimizer(self.parameters(), self._spec.training, self._folder)]

    def observe(self, batch: TrainingBatch) -> None:
        self.preprocessor.observe(self.tensors(batch.rows))

    def calibrate(self, rows: Array) -> None:
        """Fit what depends on the finished weights."""

    def tensors(self, rows: Array) -> dict[str, Tensor]:
        masks = (field.name for field in self._examples.other_masks)
        return {name: self._tensor(rows[name]) for name in (*self._spec.inputs, *self._spec.targets, *masks)}

    def _tensor(self, values: Array) -> Tensor:
        is_usable = values.flags.writeable and (
            values.itemsize == 1 or (values.flags.c_contiguous and values.flags.aligned)
        )
        tensor = torch.from_numpy(values if is_usable and len(values) > 1 else values.copy())
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def _module(self, reference: str, *arguments: object) -> nn.Module:
        kind = user_code.load(reference, self._folder)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UsageError(f"{reference!r} must be a subclass of torch.nn.Module")
        try:
            return kind(*arguments)
        except TypeError as error:
            given = "the inputs' shapes and the number of outputs" if arguments else "no arguments"
            raise UsageError(f"{reference!r} must be built from {given}: {error}") from error

    def _build(self, outputs: int, dropout: float, bottleneck: int | None = None) -> None:
        spec, shapes = self._spec, self.preprocessor.shapes
        if outputs > OUTPUTS_MAX:
            raise UsageError(f"the network would need {outputs:,} outputs, and the limit is {OUTPUTS_MAX:,}")
        self._width = outputs
        dropout = dropout if spec.training.dropout is None else spec.training.dropout
        if spec.network:
            self.network = self._module(spec.network, dict(shapes), outputs)
        else:
            self.network = DefaultNetwork(shapes, outputs, spec.training.width, dropout, bottleneck)

    def _run(self, prepared: Tensors) -> Tensor:
        result = self.network(prepared)
        if not isinstance(result, Tensor) or result.shape[1:] != (self._width,):
            raise UsageError(f"{self._spec.network!r} must return a tensor of shape (batch, {self._width})")
        return result

    def _own_loss(self, outputs: Tensors, truth: Tensors, weights: Tensor | None) -> Tensor:
        """The studio's loss may reduce as it likes, so weights are applied by drawing the batch again."""
        assert self._loss is not None
        if weights is not None and not torch.allclose(weights, weights[0]):
            again = torch.multinomial(weights, len(weights), replacement=True)
            outputs, truth = ({name: value[again] for name, value in each.items()} for each in (outputs, truth))
        return self._loss(outputs, truth).mean() * (1 if weights is None else weights.mean())  # type: ignore[no-any-return]
