"""What the training loop needs of a task's network."""

from typing import Any, Self

import torch
from torch import nn

REGULARIZE_EVERY = 4  # Steps.


class Objective(nn.Module):
    """A network with its loss: `forward` takes one of the loader's batches, and returns the number to minimize."""

    gradient_norm_max = 5.0
    average_steps_max = 500  # The EMA spans the last tenth of training, up to this many steps.
    may_leave_parameters_unused = False  # DistributedDataParallel must then look for them in every step.
    has_weights = True
    device = torch.device("cpu")

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Together they cover each trained parameter once."""
        raise NotImplementedError

    def observe(self, batch: Any) -> None:
        """Update the streaming statistics, which are kept in buffers. Only some batches are given."""

    def regularize(self, batch_share: float) -> None:
        """Change the weights after every few steps, each of which has seen this share of the dataset."""

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Each group's gradients are clipped apart from the others'."""
        return [list(self.parameters())]

    def stopping_measure(self, first: str) -> str:
        """The measure that picks the best weights, given the first that the model reports."""
        return first

    def move_to(self, device: torch.device) -> Self:
        self.device = device
        return self.to(device)


class Solved(Objective):
    """For a task that its loader solves. There is no gradient to follow, and a batch is the loss of a solution."""

    has_weights = False

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def forward(self, loss: float) -> torch.Tensor:
        return torch.tensor(loss, requires_grad=True)
