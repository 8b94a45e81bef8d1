"""Estimates a move's advantage: how much higher the return is after it than after the usual move in that situation.

One sample's return is mostly luck and the situation that it began in. Weighting moves by it throws most of the data
away and teaches nothing, so `reward` weights them by a learned estimate, in which the luck averages out. This is
advantage-weighted regression with a critic. Only training uses the critic, and no version holds it.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerloom.datavault.schema import Field
from peerloom.node.releases.model_spec import class_count
from peerloom.trainer.data.examples import EPISODE, OFFSET, Array
from peerloom.trainer.tasks.networks import DefaultNetwork, Shapes
from peerloom.trainer.tasks.preprocessing import soften

WIDTH = 64  # A guess: narrow, so that it is slow to remember single samples' luck.
WARM_UP_STEPS = 256
STRETCH = 256  # Steps. Nearby samples share their luck, so they belong to the same half.


def halves(rows: Array) -> Array:
    """0 or 1 for each row. The episode's lowest bits pick a worker and its highest the held-out side."""
    return ((rows[EPISODE] >> np.uint64(24)).astype(np.int64) + rows[OFFSET] // STRETCH) % 2  # type: ignore[no-any-return]


class Critic(nn.Module):
    """Gives the situation's value, an advantage for each class, and a parabola of advantages for each number.

    Advantages are estimated twice, each time from half of the play, and count only as far as both estimates agree.
    """

    steps: Tensor

    def __init__(self, shapes: Shapes, targets: Sequence[Field]) -> None:
        super().__init__()
        self._targets = targets
        terms = sum(math.prod(field.shape) * (class_count(field) or 2) for field in targets)
        self.network = DefaultNetwork(shapes, 1 + 2 * terms, WIDTH, 0.0)
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    @property
    def is_warm(self) -> bool:
        """Until then the policy follows the majority, and a few players who know better would look false to it."""
        return int(self.steps) >= WARM_UP_STEPS

    def forward(
        self, inputs: Mapping[str, Tensor], moves: Mapping[str, Tensor], returns: Tensor, half: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each sample's advantage, and the critic's loss on it. Returns and numeric moves are standardized."""
        self.steps += 1
        count, returns = len(returns), soften(returns)
        outputs = self.network({name: value.detach() for name, value in inputs.items()})
        terms = torch.cat([self._terms(field, moves[field.name].reshape(count, -1)) for field in self._targets], 1)
        value, both = outputs[:, 0], (outputs[:, 1:].reshape(count, 2, -1) * terms[:, None]).sum(2)
        own = both.gather(1, half[:, None])[:, 0]
        agreed = both.amin(1).clamp(min=0) + both.amax(1).clamp(max=0)
        return agreed.detach(), (returns - value).square() + (returns - value.detach() - own).square()

    @staticmethod
    def _terms(field: Field, move: Tensor) -> Tensor:
        if classes := class_count(field):
            return functional.one_hot(move, classes).flatten(1) / math.sqrt(move.shape[1])
        move = soften(move)
        return torch.cat([move, (move.square() - 1) / 2], 1) / math.sqrt(move.shape[1])
