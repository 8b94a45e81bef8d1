"""The generator's network with its loss and optimizers: Muon for the body's matrices, and AdamW for the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.sampling import Array
from peerloom.trainer.tasks.levels import critic, diffusion
from peerloom.trainer.tasks.levels.network import LevelLogits, LevelNetwork
from peerloom.trainer.tasks.levels.record_network import RecordNetwork
from peerloom.trainer.tasks.objective import Objective

LEARNING_RATE = 0.006
WEIGHT_DECAY = 0.02
MOMENTUM = 0.9
CRITIC_WEIGHT = 1.0
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class LevelBatch(NamedTuple):
    imitated: Array  # Rows of levels to generate,
    masked: diffusion.DiffusionBatch  # and the same levels, masked.
    judged: Array  # Rows of levels to criticize and repair.
    wishes: tuple[Array, Array, Array]  # Parts of descriptions, contexts, and the phrases that should follow.


class LevelObjective(Objective):
    gradient_norm_max = 2.0
    average_steps_max = 100

    def __init__(self, legend: Legend, width: int) -> None:
        super().__init__()
        self.network = RecordNetwork(legend, width) if legend.slots else LevelNetwork(legend, width)
        self._pieces = legend.piece_numbers

    def forward(self, batch: LevelBatch) -> Tensor:
        """One pass serves the masked levels and the judged ones."""
        rows, count = np.concatenate([batch.imitated, batch.judged]), len(batch.imitated)
        grids = np.concatenate([batch.masked.masked, batch.judged["grid"]])
        heads = self.network(*self.tensors(grids, rows["prompt"].astype(np.int64), rows["context"].copy()))
        prompts, contexts, rest = self.tensors(*batch.wishes)
        return (
            diffusion.loss(LevelLogits(*(each[:count] for each in heads)), batch.masked, self._pieces)
            + CRITIC_WEIGHT * critic.loss(LevelLogits(*(each[count:] for each in heads)), batch.judged)
            - (self.network.next_phrase(prompts, contexts).log_softmax(1) * rest).sum(1).mean()
        )

    def tensors(self, *arrays: Array) -> list[Tensor]:
        return [torch.as_tensor(each, device=self.device) for each in arrays]

    def optimizers(self) -> list[torch.optim.Optimizer]:
        named = dict(self.named_parameters())
        stacks = [
            [named.pop(name) for name in list(named) if name.endswith(ending)]
            for ending in ("near.weight", "mix.weight")
        ]
        adam = torch.optim.AdamW(named.values(), LEARNING_RATE / 2, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True)
        return [adam, StackedMuon(stacks)]


class StackedMuon(torch.optim.Optimizer):
    """Replaces each matrix's momentum by the nearest orthogonal matrix (Jordan et al., 2024), for a stack of matrices
    of one shape at once. PyTorch's Muon takes one at a time in bfloat16, which on a CPU costs as much as the gradient.
    """

    def __init__(self, stacks: Sequence[Sequence[Tensor]]) -> None:
        super().__init__([{"params": stack} for stack in stacks], {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for stack in (group["params"] for group in self.param_groups):
            gradient = torch.stack([each.grad for each in stack])
            momentum = self.state[stack[0]].setdefault("momentum", torch.zeros_like(gradient))
            update = _orthogonal(gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM))
            for matrix, change in zip(stack, update * 0.2 * update.shape[2] ** 0.5, strict=True):
                matrix.sub_(change + WEIGHT_DECAY * matrix, alpha=LEARNING_RATE)


def _orthogonal(matrices: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.transpose(1, 2)
        matrices = a * matrices + (b * gram + c * gram @ gram) @ matrices
    return matrices
