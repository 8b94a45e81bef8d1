"""Estimates a move's advantage: how much higher the return is after it than after the usual move in that situation.

One sample's return is mostly luck and the situation that it began in. Weighting moves by it throws most of the data
away and teaches nothing, so `reward` weights them by a learned estimate, in which the luck averages out. This is
advantage-weighted regression with a critic. Only training uses the critic, and no version holds it.

With too little play, even the estimate is luck. So the critic has no say until it has passed a cross-validation, and
until then `reward` learns exactly what `imitation` does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.datavault.schema import Field
from peerloom.node.releases.model_fields import class_count
from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.encodings import soften
from peerloom.trainer.tasks.networks import DefaultNetwork, Shapes

Tensors = Mapping[str, Tensor]

WIDTH = 64  # A guess: narrow, so that it is slow to remember single samples' luck.
WARM_UP_STEPS = 256
CLUSTERS = 64  # Samples of one episode share their luck, so the test's unit is a cluster of whole episodes.
CLUSTERS_MIN = 8
CHI_SQUARED_MIN = 21.4  # Five standard errors with all clusters, and more with few. The test is repeated at every step.
EVIDENCE_STEPS = 32  # Older evidence fades, because the critic has changed since.


def clusters_of(groups: Array) -> Array:
    """A cluster for each hash of an episode or group, whose lowest bits pick a worker and highest the held-out side."""
    return (groups >> np.uint64(24)).astype(np.int64) % CLUSTERS


class Critic(nn.Module):
    """Gives the situation's value, an advantage for each class, and a parabola of advantages for each number.

    For a target that points, a place says little, so there is also a parabola for each feature of the chosen item.
    Advantages are estimated twice, each time from half of the episodes, and count only as far as both estimates agree.
    """

    evidence: Tensor  # For each cluster, how well the other half's advantages predict its returns.
    steps_valid: Tensor

    def __init__(self, shapes: Shapes, targets: Sequence[Field], lists: Mapping[str, Sequence[Field]]) -> None:
        """`lists` has, by target, the padded lists that it may point at."""
        super().__init__()
        self._targets = targets
        self._pointed = [(target, each) for target in targets for each in lists.get(target.name, ())]
        terms = sum(math.prod(field.shape) * (class_count(field) or 2) for field in targets)
        terms += sum(2 * shapes[each.name][1] for _, each in self._pointed)
        with torch.random.fork_rng(devices=[]):  # The policy draws the same random numbers as it would with no critic.
            self.network = DefaultNetwork(shapes, 1 + 2 * terms, WIDTH, 0.0)
        self.register_buffer("evidence", torch.zeros(CLUSTERS))
        self.register_buffer("steps_valid", torch.zeros((), dtype=torch.int64))

    @property
    def is_valid(self) -> bool:
        """Whether each half's advantages have predicted the other half's returns beyond chance. Once is enough."""
        return bool(self.steps_valid)

    @property
    def is_warming_up(self) -> bool:
        """The policy still follows the majority, so a few players who know better would look false to it."""
        return 0 < int(self.steps_valid) < WARM_UP_STEPS

    def forward(
        self, inputs: Tensors, moves: Tensors, policy: Tensors, returns: Tensor, clusters: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each sample's advantage, which is 0 while the critic is not valid, and the critic's loss on the sample.

        `policy` holds the policy's logits or numbers. Returns and numbers are standardized.
        """
        count, half = len(returns), clusters[:, None] % 2
        outputs = self.network({name: value.detach() for name, value in inputs.items()})
        chosen = {each.name: functional.one_hot(moves[each.name], each.classes or 0) for each, _ in self._pointed}
        parts = [_terms(field, moves[field.name]) for field in self._targets]
        terms = torch.cat([*parts, *self._item_terms(inputs, chosen)], 1)
        surprise, factors = soften(returns) - outputs[:, 0], outputs[:, 1:].reshape(count, 2, -1)
        both = (factors * terms[:, None]).sum(2)
        losses = surprise.square() + (surprise.detach() - both.gather(1, half)[:, 0]).square()
        with torch.no_grad():
            if self.is_valid:
                self.steps_valid += 1
                return both.amin(1).clamp(min=0) + both.amax(1).clamp(max=0), losses
            parts = [_usual_terms(each, moves[each.name], policy[each.name]) for each in self._targets]
            likely = {name: policy[name].softmax(-1) for name in chosen}
            usual = torch.cat([*parts, *self._item_terms(inputs, likely)], 1)
            predicted = (factors * (terms - usual)[:, None]).sum(2).gather(1, 1 - half)[:, 0]
            self._weigh_evidence(clusters, predicted * surprise)
        return torch.zeros_like(returns), losses

    def _item_terms(self, inputs: Tensors, shares: Tensors) -> Iterator[Tensor]:
        """The items' features and their squares, averaged with each target's `shares` of the places."""
        for target, field in self._pointed:
            items, share = inputs[field.name][:, : field.shape[0]].detach(), shares[target.name].float()
            share = share.reshape(len(items), -1, share.shape[-1]).mean(1, keepdim=True)[:, :, : field.shape[0]]
            yield (share @ torch.cat([items, (items.square() - 1) / 2], 2))[:, 0]

    def _weigh_evidence(self, clusters: Tensor, products: Tensor) -> None:
        """A likelihood-ratio test of whether the products' mean is above zero."""
        self.evidence.mul_(1 - 1 / EVIDENCE_STEPS).index_add_(0, clusters, products.nan_to_num(0, 0, 0))
        sums = self.evidence[self.evidence != 0]
        if len(sums) >= CLUSTERS_MIN and sums.mean() > 0:
            chi_squared = len(sums) * (sums.square().mean() / sums.var(correction=0)).log()
            self.steps_valid += chi_squared > CHI_SQUARED_MIN


def _terms(field: Field, moves: Tensor) -> Tensor:
    """What an advantage is linear in: an indicator of each class, or each number and its square."""
    moves = moves.reshape(len(moves), -1)
    if classes := class_count(field):
        return functional.one_hot(moves, classes).flatten(1) / math.sqrt(moves.shape[1])
    moves = soften(moves)
    return torch.cat([moves, (moves.square() - 1) / 2], 1) / math.sqrt(moves.shape[1])


def _usual_terms(field: Field, moves: Tensor, policy: Tensor) -> Tensor:
    """The terms that the policy expects. For numbers, those of its answer with another sample's error."""
    if class_count(field):
        return policy.softmax(-1).flatten(1) / math.sqrt(math.prod(field.shape))
    return _terms(field, policy + (moves - policy).roll(1, 0))
