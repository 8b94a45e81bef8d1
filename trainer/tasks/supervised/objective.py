"""The loss of the `imitation`, `prediction` and `reward` tasks."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.node.releases.model_fields import class_count
from peerloom.trainer.data.balance import TrainingBatch
from peerloom.trainer.data.examples import RETURN, Array, Examples
from peerloom.trainer.tasks.actions.mixture import Actions
from peerloom.trainer.tasks.actions.objective import ActionObjective
from peerloom.trainer.tasks.actions.parts import Classes
from peerloom.trainer.tasks.encodings import Normalizer
from peerloom.trainer.tasks.example_objective import Tensors
from peerloom.trainer.tasks.measures import WEIGHTED, return_weights
from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.sparsity import shrink
from peerloom.trainer.tasks.supervised.critic import Critic, clusters_of
from peerloom.trainer.tasks.suspicion import guess_loss


class Supervised(ActionObjective):
    """A policy learns its targets' joint distribution. With a critic, each sample is weighted by its advantage.

    A prediction, or a model with the studio's own loss, learns each target by itself, and a number as a point.
    """

    def __init__(self, examples: Examples, folder: Path, *, critic: bool = False) -> None:
        is_policy = examples.spec.task_entry.is_policy
        is_distribution = is_policy and not examples.spec.loss
        super().__init__(examples, folder, None if is_distribution else 1, spread=is_distribution)
        self._huber_delta = 1.0 if is_policy else 5.0  # The first leans to the median, and the second to the mean.
        self._is_joint = is_distribution and (self.heads.components > 1 or self.heads.has_spread)
        self._elements = sum(math.prod(field.shape) for field in examples.targets) / len(examples.targets)
        self.returns = Normalizer(1)
        lists = {pointer.target.name: pointer.lists for pointer in self._pointers}
        self.critic = Critic(self.preprocessor.shapes, examples.targets, lists) if critic else None

    def observe(self, batch: TrainingBatch) -> None:
        super().observe(batch)
        self.returns.observe(self._tensor(batch.rows[RETURN][:, None]))
        self.heads.observe({name: self._tensor(batch.rows[name]) for name in self._spec.targets})

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        policy = [each for name, each in self.named_parameters() if not name.startswith("critic.")]
        return [policy] if self.critic is None else [policy, list(self.critic.parameters())]

    def regularize(self, batch_share: float) -> None:
        """Not by default if a target is a number: its noisy gradient would make the others' look like chance."""
        if isinstance(network := self.network, DefaultNetwork):
            overfits = network.core is not None or network.lists is not None
            by_default = overfits and all(map(class_count, self._examples.targets))
            shrink(network.hidden_weights(), self._spec.training, batch_share, by_default=by_default)

    def stopping_measure(self, first: str) -> str:
        """While returns have no say in training, weighting the score by them would only add noise."""
        return first if self.critic is None or self.critic.is_valid else first.removeprefix(WEIGHTED)

    def forward(self, batch: TrainingBatch) -> Tensor:
        columns = self.tensors(batch.rows)
        prepared = self.preprocessor(columns)
        joined = self._run(columns, prepared, self.memory_of(batch.rows))
        if (counted := self._examples.counted(batch.rows)) is not None:  # Only now, so that memory sees every step.
            if not counted.any():
                return 0 * self.actions(columns, joined).log_prob(columns).clamp(-1, 1).sum()
            batch, kept = batch.take(counted), self._tensor(counted)
            columns, prepared = ({name: value[kept] for name, value in each.items()} for each in (columns, prepared))
            joined = joined[kept]
        actions, count = self.actions(columns, joined), len(batch.rows)
        outputs, truth, losses, gains = self._marginal_losses(actions, batch, columns)
        trust = self.suspicion.weights(batch.rows, gains) if self._spec.distrusts else None
        if self.critic is not None and self.critic.is_warming_up:
            trust = None
        merit = np.ones(count, np.float32) if trust is None else trust.astype(np.float32)
        terms = []
        if self.critic is not None:
            returns = self.returns(self._tensor(batch.rows[RETURN][:, None]))[:, 0]
            clusters = self._tensor(clusters_of(self._examples.groups(batch.rows)))
            advantages, errors = self.critic(prepared, truth, outputs, returns, clusters)
            believed = merit if self.critic.is_valid else np.ones_like(merit)
            terms.append(errors @ self._tensor(believed * (1 if batch.weights is None else batch.weights)) / count)
            if self.critic.is_valid:
                merit = merit * return_weights(advantages.numpy(force=True), self._spec.temperature)
        merit = np.asarray(merit / merit.sum(), np.float32)
        both = merit if batch.weights is None else merit * batch.weights
        if self._loss:
            terms.append(self._own_loss(outputs, columns | truth, self._tensor(both * count)))
        elif self._is_joint:
            loss = -actions.log_prob(columns)
            for name, offsets in batch.offsets.items():  # The joint probability as it is in a balanced batch.
                ratios = (outputs[name] - self._tensor(offsets)).logsumexp(1) - outputs[name].logsumexp(1)
                loss = loss - ratios - self._tensor(offsets).gather(1, truth[name][:, None])[:, 0]
            terms.append(loss @ self._tensor(merit if batch.offsets else both) / self._elements)
        else:
            terms += [loss @ self._tensor(merit if name in batch.offsets else both) for name, loss in losses.items()]
        return sum(terms[1:], terms[0])  # type: ignore[no-any-return]

    def _marginal_losses(
        self, actions: Actions, batch: TrainingBatch, columns: Tensors
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Tensor], Array]:
        """Each target's logits or standardized mean, its truth and its loss; and each row's gain over a blind guess."""
        outputs, truth, losses, count = actions.summaries(), {}, {}, len(batch.rows)
        gains = np.zeros(count)
        for name, part in actions.parts.items():
            if name in batch.offsets:
                outputs[name] = outputs[name] + self._tensor(batch.offsets[name])
            if isinstance(part, Classes):
                wanted = columns[name].long()
                loss = functional.cross_entropy(outputs[name].flatten(0, -2), wanted.flatten(), reduction="none")
                gains += guess_loss(batch.rows[name])
            else:
                wanted = part.standardized(columns[name])
                loss, guess = (
                    functional.huber_loss(answer, wanted, reduction="none", delta=self._huber_delta)
                    for answer in (outputs[name], torch.zeros_like(wanted))
                )
                gains += guess.reshape(count, -1).mean(1).numpy(force=True)
            truth[name], losses[name] = wanted, loss if loss.shape == (count,) else loss.reshape(count, -1).mean(1)
            gains -= losses[name].numpy(force=True)
        return outputs, truth, losses, gains
