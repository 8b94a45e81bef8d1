"""Muon for the body's matrices, AdamW for the rest, and a running average of the weights, which is what is released.

Muon replaces a matrix's momentum by the nearest orthogonal matrix (Jordan et al., 2024). PyTorch's own works in
bfloat16 and one matrix at a time, which on a CPU costs as much as the gradient.
"""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from peerloom.node.models.generators.sampling import Array
from peerloom.trainer.tasks.levels.network import LevelNetwork

LEARNING_RATE = 0.006
WEIGHT_DECAY = 0.02
MOMENTUM = 0.9
AVERAGED_STEPS = 200
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Optimizer:
    def __init__(self, network: LevelNetwork) -> None:
        self.network, self.average = network, copy.deepcopy(network).requires_grad_(False)
        self.steps = 0
        named = dict(network.named_parameters())
        self._stacks = [
            [named.pop(name) for name in list(named) if name.endswith(ending)]
            for ending in ("near.weight", "mix.weight")
        ]
        self._momenta = [torch.zeros(len(stack), *stack[0].shape) for stack in self._stacks]
        self._adam = torch.optim.AdamW(
            named.values(), LEARNING_RATE / 2, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )

    def step(self, loss: Tensor) -> None:
        self.network.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 2.0, error_if_nonfinite=True, foreach=True)
        self._adam.step()
        with torch.no_grad():
            for stack, momentum in zip(self._stacks, self._momenta, strict=True):
                gradient = torch.stack([each.grad for each in stack if each.grad is not None])
                update = _orthogonal(gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM))
                for matrix, change in zip(stack, update * 0.2 * update.shape[2] ** 0.5, strict=True):
                    matrix.sub_(change + WEIGHT_DECAY * matrix, alpha=LEARNING_RATE)
            share = max(1 / AVERAGED_STEPS, 8 / (self.steps + 8))
            for average, weight in zip(self.average.parameters(), self.network.parameters(), strict=True):
                average.lerp_(weight, share)
        self.steps += 1

    def weights(self) -> dict[str, Array]:
        """What a restart needs. The moments are left out, since a few dozen steps rebuild them."""
        return {name: weight.detach().numpy() for name, weight in self._named().items()}

    def restore(self, weights: Mapping[str, Array], steps: int) -> None:
        with torch.no_grad():
            for name, weight in self._named().items():
                weight.copy_(torch.from_numpy(weights[name]))
        self.steps = steps

    def _named(self) -> Mapping[str, Tensor]:
        return dict([*self.network.named_parameters("live"), *self.average.named_parameters("average")])


def _orthogonal(matrices: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.transpose(1, 2)
        matrices = a * matrices + (b * gram + c * gram @ gram) @ matrices
    return matrices
