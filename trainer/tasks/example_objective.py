"""The base of the networks that learn from examples: preprocessing, and the default network or the studio's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer import user_code
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import Array, Examples
from peerloom.trainer.data.sequences import chunks_of_runs, run_edges, sequence_edges
from peerloom.trainer.tasks.answers import answer_all, chunk_rows, joined_answers
from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.objective import Objective
from peerloom.trainer.tasks.optimizers import build_optimizer
from peerloom.trainer.tasks.own_network import named_inputs, run_own_network, shapes_of, state_size_of
from peerloom.trainer.tasks.preprocessing import Preprocessor
from peerloom.trainer.tasks.recurrent import Memory
from peerloom.trainer.tasks.suspicion import Suspicion

Tensors = Mapping[str, Tensor]

OUTPUTS_MAX = 2**18


def _arrays(tensors: Tensors) -> dict[str, Array]:
    return {name: value.numpy(force=True) for name, value in tensors.items()}


class ExampleObjective(Objective):
    """A subclass supplies `forward`, the loss of a `TrainingBatch`, and `answer`, which gives a game the `outputs`."""

    outputs: Sequence[str]
    state_size = 0  # Of a recurrent network's state.
    draws = False  # Whether `answer` also takes a seed and a temperature among its inputs.

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__()
        self._examples, self._spec, self._folder = examples, examples.spec, folder
        features = [self._module(reference) for reference in self._spec.features]
        self.preprocessor = Preprocessor(self._spec, examples.inputs, features)
        self.suspicion = Suspicion()
        self.may_leave_parameters_unused = bool(self._spec.network or features)
        self._loss = user_code.load(self._spec.loss, folder) if self._spec.loss else None

    def answer(self, inputs: Tensors, memory: Memory | None = None) -> dict[str, Tensor]:
        raise NotImplementedError

    @torch.no_grad()
    def answer_rows(self, rows: Array) -> dict[str, Array]:
        """The answers for any number of rows. Memory runs on through each episode, as it does in a game."""
        if not self._spec.memory:
            return answer_all(lambda part: _arrays(self.answer(self.tensors(part))), rows)
        answers, memory, start = [], self._new_memory([1]), 0
        for lengths, goes_on in chunks_of_runs(run_edges(rows, self._examples.sequence_length), chunk_rows(rows)):
            memory = Memory(memory.state, lengths) if goes_on else self._new_memory(lengths)
            answers.append(_arrays(self.answer(self.tensors(rows[start : start + sum(lengths)]), memory)))
            start += sum(lengths)
        return joined_answers(answers)

    def memory_of(self, rows: Array) -> Memory | None:
        """For a batch of sequences, each of which starts with a state of zero. None if the model has no memory."""
        length = self._examples.sequence_length
        return self._new_memory(np.diff(sequence_edges(rows, length)).tolist()) if length else None

    def _new_memory(self, lengths: list[int]) -> Memory:
        return Memory(torch.zeros(len(lengths), self.state_size, device=self.device), lengths)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [build_optimizer(self.parameters(), self._spec.training, self._folder)]

    def observe(self, batch: TrainingBatch) -> None:
        self.preprocessor.observe(self.tensors(batch.rows))

    def calibrate(self, rows: Array) -> None:
        """Fit what depends on the finished weights."""

    def tensors(self, rows: Array) -> dict[str, Tensor]:
        examples = self._examples
        fields = (*examples.inputs, *examples.targets, *examples.other_masks)
        return {field.name: self._tensor(rows[field.name]) for field in fields}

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

    def _build(
        self, outputs: int, dropout: float, bottleneck: int | None = None, pointed: Mapping[str, int] | None = None
    ) -> None:
        spec, shapes = self._spec, self.preprocessor.shapes
        if outputs > OUTPUTS_MAX:
            raise UsageError(f"the network would need {outputs:,} outputs, and the limit is {OUTPUTS_MAX:,}")
        self._width = outputs
        dropout = dropout if spec.training.dropout is None else spec.training.dropout
        if spec.network:
            blank = self.tensors(np.zeros(2, self._examples.dtype))
            named = named_inputs(self.preprocessor, self._examples, blank, self.preprocessor(blank))
            self.network = self._module(spec.network, shapes_of(named), outputs)
        else:
            width = spec.training.width
            self.network = DefaultNetwork(
                shapes, outputs, width, dropout, bottleneck, recurrent=spec.memory, pointed=pointed
            )
        self.state_size = state_size_of(self.network, spec.network or "") if spec.memory else 0

    def _run(self, inputs: Tensors, prepared: Tensors, memory: Memory | None) -> Tensor:
        """The network's outputs, from the inputs as recorded and as preprocessed."""
        if not self._spec.network:
            return self.network(prepared, memory)  # type: ignore[no-any-return]
        named = named_inputs(self.preprocessor, self._examples, inputs, prepared)
        return run_own_network(self.network, self._spec.network, named, memory, self._width)

    def _own_loss(self, outputs: Tensors, truth: Tensors, weights: Tensor | None) -> Tensor:
        """The studio's loss may reduce as it likes, so weights are applied by drawing the batch again."""
        assert self._loss is not None
        if weights is not None and not torch.allclose(weights, weights[0]):
            again = torch.multinomial(weights, len(weights), replacement=True)
            outputs, truth = ({name: value[again] for name, value in each.items()} for each in (outputs, truth))
        return self._loss(outputs, truth).mean() * (1 if weights is None else weights.mean())  # type: ignore[no-any-return]
