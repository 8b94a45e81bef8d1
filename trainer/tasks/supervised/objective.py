"""The network and loss of the `imitation`, `prediction` and `reward` tasks."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.datavault.schema import Field
from peerloom.node.releases.model_spec import class_count
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import RETURN, Examples
from peerloom.trainer.tasks.example_objective import ExampleObjective, Tensors
from peerloom.trainer.tasks.measures import WEIGHTED, probabilities_name, return_weights
from peerloom.trainer.tasks.preprocessing import Normalizer
from peerloom.trainer.tasks.supervised.critic import Critic, clusters_of
from peerloom.trainer.tasks.suspicion import guess_loss

CLASS_DROPOUT = 0.3
DEVIATIONS_MAX = 1e3  # A standardized target is clipped to this.


def _head_shape(field: Field) -> tuple[int, ...]:
    return (*field.shape, classes) if (classes := class_count(field)) else field.shape


class Supervised(ExampleObjective):
    """A head for each target. With a critic, each sample is weighted by its advantage."""

    def __init__(self, examples: Examples, folder: Path, *, huber_delta: float = 1.0, critic: bool = False) -> None:
        super().__init__(examples, folder)
        self._huber_delta = huber_delta
        self._targets = examples.targets
        self._sizes = [math.prod(_head_shape(field)) for field in self._targets]
        classes = [field.name for field in self._targets if class_count(field)]
        self.outputs = [*self._spec.targets, *(probabilities_name(self._spec, name) for name in classes)]
        self._build(sum(self._sizes), CLASS_DROPOUT if classes else 0.0)
        self.scales = nn.ModuleList(Normalizer(math.prod(field.shape)) for field in self._targets)
        self.returns = Normalizer(1)
        self.critic = Critic(self.preprocessor.shapes, self._targets) if critic else None

    def observe(self, batch: TrainingBatch) -> None:
        super().observe(batch)
        rows = batch.rows
        self.returns.observe(self._tensor(rows[RETURN][:, None]))
        for field, scale in self._scales():
            if not class_count(field):
                scale.observe(self._tensor(rows[field.name]).float().reshape(len(rows), -1))

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        policy = [each for name, each in self.named_parameters() if not name.startswith("critic.")]
        return [policy] if self.critic is None else [policy, list(self.critic.parameters())]

    def stopping_measure(self, first: str) -> str:
        """While returns have no say in training, weighting the score by them would only add noise."""
        return first if self.critic is None or self.critic.is_valid else first.removeprefix(WEIGHTED)

    def answer(self, inputs: Tensors) -> dict[str, Tensor]:
        answers = {}
        for (field, scale), head in zip(self._scales(), self._heads(self.preprocessor(inputs)), strict=True):
            if class_count(field):
                logits = head.reshape(-1, *_head_shape(field))
                answers[field.name] = logits.argmax(-1).bool() if field.dtype == "bool" else logits.argmax(-1)
                answers[probabilities_name(self._spec, field.name)] = logits.softmax(-1)
            else:
                values = scale.invert(head).reshape(-1, *field.shape)
                answers[field.name] = values if field.min is field.max is None else values.clamp(field.min, field.max)
        return answers

    def forward(self, batch: TrainingBatch) -> Tensor:
        columns, count = self.tensors(batch.rows), len(batch.rows)
        prepared = self.preprocessor(columns)
        outputs, truth, losses, gains = {}, {}, {}, np.zeros(count)
        for (field, scale), head in zip(self._scales(), self._heads(prepared), strict=True):
            name, classes = field.name, class_count(field)
            if classes:
                head = head + self._tensor(batch.offsets[name]) if name in batch.offsets else head
                wanted = columns[name].long()
                loss = functional.cross_entropy(head.reshape(-1, classes), wanted.flatten(), reduction="none")
                gains += guess_loss(batch.rows[name])
            else:
                wanted = scale(columns[name].float().reshape(head.shape)).clamp(-DEVIATIONS_MAX, DEVIATIONS_MAX)
                loss = functional.huber_loss(head, wanted, reduction="none", delta=self._huber_delta)
                guess = functional.huber_loss(
                    torch.zeros_like(wanted), wanted, reduction="none", delta=self._huber_delta
                )
                gains += guess.mean(1).numpy(force=True)
            outputs[name], truth[name] = head.reshape(-1, *_head_shape(field)), wanted.reshape(-1, *field.shape)
            losses[name] = loss if loss.shape == (count,) else loss.reshape(count, -1).mean(1)
            gains -= losses[name].numpy(force=True)
        trust = self.suspicion.weights(batch.rows, gains) if self._spec.distrusts else None
        if self.critic is not None and self.critic.is_warming_up:
            trust = None
        merit = np.ones(count, np.float32) if trust is None else trust.astype(np.float32)
        critic_loss: Tensor | float = 0.0
        if self.critic is not None:
            returns = self.returns(self._tensor(batch.rows[RETURN][:, None]))[:, 0]
            clusters = self._tensor(clusters_of(self._examples.groups(batch.rows)))
            advantages, errors = self.critic(prepared, truth, outputs, returns, clusters)
            believed = merit if self.critic.is_valid else np.ones_like(merit)
            critic_loss = errors @ self._tensor(believed * (1 if batch.weights is None else batch.weights)) / count
            if self.critic.is_valid:
                merit = merit * return_weights(advantages.numpy(force=True), self._spec.temperature)
        merit = np.asarray(merit / merit.mean(), np.float32)
        both = merit if batch.weights is None else merit * batch.weights
        if self._loss:
            return self._own_loss(outputs, columns | truth, self._tensor(both)) + critic_loss
        weighted = [loss @ self._tensor(merit if name in batch.offsets else both) for name, loss in losses.items()]
        return sum(weighted[1:], weighted[0]) / count + critic_loss

    def _scales(self) -> list[tuple[Field, Normalizer]]:
        return list(zip(self._targets, self.scales, strict=True))  # type: ignore[arg-type]

    def _heads(self, prepared: Tensors) -> Sequence[Tensor]:
        joined = self._run(prepared)
        return joined.split(self._sizes, 1) if len(self._sizes) > 1 else [joined]  # type: ignore[no-untyped-call]
