"""The tasks. Each is a module that holds preprocessing and a network, with a loss for training and answers for play."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.datavault.schema import Field
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import class_count
from peerloom.trainer.data.examples import RETURN, Array, Examples
from peerloom.trainer.tasks import user_code
from peerloom.trainer.tasks.balance import TrainingBatch
from peerloom.trainer.tasks.critic import Critic, clusters_of
from peerloom.trainer.tasks.measures import WEIGHTED, probabilities_name, return_weights
from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.preprocessing import VECTOR, Normalizer, Preprocessor
from peerloom.trainer.tasks.suspicion import Suspicion, guess_loss

Tensors = Mapping[str, Tensor]

CLASS_DROPOUT = 0.3
OUTPUTS_MAX = 2**18
SPREADS_MAX = 1e3
THUMBNAIL_SIDE = 8


class Objective(nn.Module):
    """A task supplies `outputs`, `answer` and `forward`, which is the loss of a lesson."""

    outputs: Sequence[str]

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__()
        self._examples, self._spec, self._folder = examples, examples.spec, folder
        features = [self._module(reference) for reference in self._spec.features]
        self.preprocessor = Preprocessor(self._spec, examples.inputs, features)
        self.suspicion = Suspicion()
        self.device = torch.device("cpu")
        self._loss = user_code.load(self._spec.loss, folder) if self._spec.loss else None

    def answer(self, inputs: Tensors) -> dict[str, Tensor]:
        raise NotImplementedError

    def move_to(self, device: torch.device) -> Self:
        self.device = device
        return self.to(device)

    def observe(self, rows: Array) -> None:
        """Update the streaming statistics."""
        self.preprocessor.observe(self.tensors(rows))

    def calibrate(self, rows: Array) -> None:
        """Fit what depends on the finished weights."""

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Each group's gradients are clipped apart from the others'."""
        return [list(self.parameters())]

    def stopping_measure(self, first: str) -> str:
        """The measure that picks the best weights, given the first that the model reports."""
        return first

    def tensors(self, rows: Array) -> dict[str, Tensor]:
        return {name: self._tensor(rows[name]) for name in (*self._spec.inputs, *self._spec.targets)}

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


def _head_shape(field: Field) -> tuple[int, ...]:
    return (*field.shape, classes) if (classes := class_count(field)) else field.shape


class Supervised(Objective):
    """`imitation` and `prediction` differ only in where the target is. `reward` weighs each move by its advantage."""

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__(examples, folder)
        self._targets = examples.targets
        self._sizes = [math.prod(_head_shape(field)) for field in self._targets]
        classes = [field.name for field in self._targets if class_count(field)]
        self.outputs = [*self._spec.targets, *(probabilities_name(self._spec, name) for name in classes)]
        self._build(sum(self._sizes), CLASS_DROPOUT if classes else 0.0)
        self.scales = nn.ModuleList(Normalizer(math.prod(field.shape)) for field in self._targets)
        self.returns = Normalizer(1)
        self.critic = Critic(self.preprocessor.shapes, self._targets) if self._spec.task == "reward" else None

    def observe(self, rows: Array) -> None:
        super().observe(rows)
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

    def forward(self, lesson: TrainingBatch) -> Tensor:
        batch, count = self.tensors(lesson.rows), len(lesson.rows)
        prepared = self.preprocessor(batch)
        outputs, truth, losses, gains = {}, {}, {}, np.zeros(count)
        for (field, scale), head in zip(self._scales(), self._heads(prepared), strict=True):
            name, classes = field.name, class_count(field)
            if classes:
                head = head + self._tensor(lesson.offsets[name]) if name in lesson.offsets else head
                wanted = batch[name].long()
                loss = functional.cross_entropy(head.reshape(-1, classes), wanted.flatten(), reduction="none")
                gains += guess_loss(lesson.rows[name])
            else:
                wanted = scale(batch[name].float().reshape(head.shape)).clamp(-SPREADS_MAX, SPREADS_MAX)
                # A prediction must give the mean. Imitation may lean to the median, which false samples move less.
                reach = 5.0 if self._spec.task == "prediction" else 1.0
                loss = functional.huber_loss(head, wanted, reduction="none", delta=reach)
                guess = functional.huber_loss(torch.zeros_like(wanted), wanted, reduction="none", delta=reach)
                gains += guess.mean(1).numpy(force=True)
            outputs[name], truth[name] = head.reshape(-1, *_head_shape(field)), wanted.reshape(-1, *field.shape)
            losses[name] = loss if loss.shape == (count,) else loss.reshape(count, -1).mean(1)
            gains -= losses[name].numpy(force=True)
        trust = self.suspicion.weights(lesson.rows, gains) if self._spec.distrusts else None
        if self.critic is not None and self.critic.is_warming_up:
            trust = None
        merit = np.ones(count, np.float32) if trust is None else trust.astype(np.float32)
        critic_loss: Tensor | float = 0.0
        if self.critic is not None:
            returns = self.returns(self._tensor(lesson.rows[RETURN][:, None]))[:, 0]
            clusters = self._tensor(clusters_of(self._examples.groups(lesson.rows)))
            advantages, errors = self.critic(prepared, truth, outputs, returns, clusters)
            believed = merit if self.critic.is_valid else np.ones_like(merit)
            critic_loss = errors @ self._tensor(believed * (1 if lesson.weights is None else lesson.weights)) / count
            if self.critic.is_valid:
                merit = merit * return_weights(advantages.numpy(force=True), self._spec.temperature)
        merit = np.asarray(merit / merit.mean(), np.float32)
        both = merit if lesson.weights is None else merit * lesson.weights
        if self._loss:
            return self._own_loss(outputs, batch | truth, self._tensor(both)) + critic_loss
        weighted = [loss @ self._tensor(merit if name in lesson.offsets else both) for name, loss in losses.items()]
        return sum(weighted[1:], weighted[0]) / count + critic_loss

    def _scales(self) -> list[tuple[Field, Normalizer]]:
        return list(zip(self._targets, self.scales, strict=True))  # type: ignore[arg-type]

    def _heads(self, prepared: Tensors) -> Sequence[Tensor]:
        joined = self._run(prepared)
        return joined.split(self._sizes, 1) if len(self._sizes) > 1 else [joined]  # type: ignore[no-untyped-call]


class Anomaly(Objective):
    """An autoencoder of people's input. `anomaly` says how many spreads a sample's error is from theirs, either way,
    since input that is too regular is as inhuman as input that is too wild."""

    outputs = ("anomaly", "error")

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__(examples, folder)
        size = self._flat({name: torch.zeros(1, *shape) for name, shape in self.preprocessor.shapes.items()}).shape[1]
        self._build(size, 0.0, bottleneck=min(32, max(1, size // 4)))
        self.errors = Normalizer(1)

    def calibrate(self, rows: Array) -> None:
        self.errors.batches.zero_()
        self.errors.observe(self._log(self.answer(self.tensors(rows))["error"]))

    def answer(self, inputs: Tensors) -> dict[str, Tensor]:
        prepared = self.preprocessor(inputs)
        error = (self._run(prepared) - self._flat(prepared)).square().mean(1)
        return {"anomaly": self.errors(self._log(error)).abs()[:, 0], "error": error}

    def forward(self, lesson: TrainingBatch) -> Tensor:
        prepared = self.preprocessor(self.tensors(lesson.rows))
        rebuilt, wanted = self._run(prepared), self._flat(prepared).detach()
        weights = None if lesson.weights is None else self._tensor(lesson.weights)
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
            patch = [max(1, side // THUMBNAIL_SIDE) for side in value.shape[2:]]
            parts.append(value if name == VECTOR else functional.avg_pool2d(value, patch).flatten(1))
        return torch.cat(parts, 1)


TASKS: dict[str | None, type[Objective]] = {
    "imitation": Supervised,
    "prediction": Supervised,
    "reward": Supervised,
    "anomaly": Anomaly,
}
