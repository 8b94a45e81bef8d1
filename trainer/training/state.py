"""The weights, their optimizers, and an exponential moving average (EMA) of the weights.

It is the average that is evaluated and released. It holds less of the optimizer's noise, so it scores higher and its
diffs are smaller.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.base import ObjectiveT, Task
from peerloom.trainer.tasks.objective import REGULARIZE_EVERY
from peerloom.trainer.training.checkpoint import pack_arrays, unpack_arrays
from peerloom.trainer.training.dropout import quicken_dropout
from peerloom.trainer.training.process_group import ProcessGroup, best_device

WARM_UP_STEPS = 16  # The statistics see each of these batches,
OBSERVE_EVERY = 64  # and then one in this many.
AVERAGE_EVERY = 4
FAILURES_MAX = 50
NEGLIGIBLE = 1e-20
_COPIES = ("live", "average", "best")


class TrainState(Generic[ObjectiveT]):
    def __init__(self, task: Task[ObjectiveT], seed: int = 0, group: ProcessGroup | None = None) -> None:
        self._group = group or ProcessGroup(alone=True)
        torch.manual_seed(seed * 1024 + self._group.rank)
        self.live = task.build().move_to(best_device())
        self.average, self.best = (copy.deepcopy(self.live).eval().requires_grad_(False) for _ in range(2))
        quicken_dropout(self.live)
        self._parameters, self._averaged = list(self.live.parameters()), list(self.average.parameters())
        if self.live.has_weights and not self._parameters:
            raise UsageError("the network has no parameters to train")
        self._optimizers, self._clipped_groups = self.live.optimizers(), self.live.parameter_groups()
        self._trained: nn.Module = self.live
        self.steps = self._failures = 0
        self._step_samples = task.spec.training.batch_size * self._group.size
        self._observes = True
        self._random = torch.get_rng_state()

    @contextlib.contextmanager
    def own_randomness(self) -> Iterator[None]:
        """Models take turns with PyTorch's one generator, and a seed must repeat whatever the others draw."""
        torch.set_rng_state(self._random)
        yield
        self._random = torch.get_rng_state()

    def start_from(self, tensors: Mapping[str, Tensor], batch: Any) -> None:
        """Go on from released weights. Their statistics stay fixed, so that results can be averaged."""
        self.live.observe(batch)  # For the statistics that only training uses, which no version holds.
        self.live.load_state_dict(tensors, strict=False)
        self.copy_live()
        self._observes = False

    def copy_live(self) -> None:
        """After the live weights have been replaced, let the average and the best start from them."""
        for objective in (self.average, self.best):
            objective.load_state_dict(self.live.state_dict())

    def join_group(self) -> None:
        """Take the main rank's state, and average gradients from now on."""
        if self._group.size > 1:
            self.restore(unpack_arrays(self._group.broadcast(pack_arrays(self.snapshot()))))
            self._trained = nn.parallel.DistributedDataParallel(
                self.live, broadcast_buffers=False, find_unused_parameters=self.live.may_leave_parameters_unused
            )

    def train(self, batch: Any, weight: float = 1.0, observer: int = 0, samples: int = 0) -> float:
        """One step, and its loss. Every rank takes the statistics of the rank `observer`.

        `samples` is the size of the dataset over all ranks, where it is known.
        """
        if self._observes and (self.steps < WARM_UP_STEPS or self.steps % OBSERVE_EVERY == 0):
            self.live.observe(batch)
            self._group.copy(self.live.buffers(), observer)
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._trained(batch)
        (loss if weight == 1 else loss * weight).backward()
        self.steps += 1
        self._failures = 0 if math.isfinite(sum(map(self._clip, self._clipped_groups))) else self._failures + 1
        if self._failures > FAILURES_MAX:
            raise UsageError(f"the last {FAILURES_MAX} gradients were not finite; check the loss and the learning rate")
        if not self._failures:
            for optimizer in self._optimizers:
                optimizer.step()
        if samples and self.steps % REGULARIZE_EVERY == 0:
            self.live.regularize(self._step_samples / samples)
        self._update_average()
        return float(loss.detach())

    def sync_statistics(self) -> None:
        """Give the average the live network's statistics, before it is evaluated."""
        for ours, live in zip(self.average.buffers(), self.live.buffers(), strict=True):
            ours.copy_(live)
        for (
            average
        ) in self._averaged:  # The average of a weight that stays 0 decays to denormals, which are slow on x86.
            average.masked_fill_(average.abs() < NEGLIGIBLE, 0)

    def keep_average(self) -> None:
        self.best.load_state_dict(self.average.state_dict())

    def return_to_best(self) -> None:
        """Undo the overfitting since, so that the next data starts from the best weights."""
        self._group.copy(self.best.state_dict().values())
        for objective in (self.live, self.average):
            objective.load_state_dict(self.best.state_dict())

    def snapshot(self) -> dict[str, Array]:
        """An optimizer's state for the Nth parameter is named "adamN.KEY", whichever optimizer it is."""
        tensors = self._weights()
        for optimizer in self._optimizers:
            for index, parameter in enumerate(self._parameters):
                tensors |= {f"adam{index}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        arrays = {name: torch.as_tensor(each).numpy(force=True) for name, each in tensors.items() if each is not None}
        return arrays | {"steps": np.array(self.steps)}

    def restore(self, saved: Mapping[str, Array], *, optimizer: bool = True) -> bool:
        """Take a snapshot's weights and optimizer state, if it is of the same architecture."""
        weights = self._weights()
        shapes = {name: each.shape for name, each in saved.items() if name.partition(".")[0] in _COPIES}
        if shapes != {name: tuple(each.shape) for name, each in weights.items()}:
            return False
        for name, tensor in weights.items():
            tensor.copy_(torch.tensor(saved[name]))
        prefixes = {parameter: f"adam{index}." for index, parameter in enumerate(self._parameters)}
        for each in self._optimizers if optimizer else ():
            own = [prefixes[parameter] for group in each.param_groups for parameter in group["params"]]
            state = {
                place: {
                    name.removeprefix(prefix): torch.tensor(saved[name]) for name in saved if name.startswith(prefix)
                }
                for place, prefix in enumerate(own)
            }
            each.load_state_dict(each.state_dict() | {"state": state})
        self.steps = int(saved["steps"])
        return True

    def _clip(self, parameters: list[nn.Parameter]) -> float:
        """Returns the gradients' norm before clipping. On small layers this is faster than `clip_grad_norm_`."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = math.sqrt(sum(float(torch.dot(flat := each.reshape(-1), flat)) for each in gradients))
        if norm > self.live.gradient_norm_max:
            for gradient in gradients:
                gradient.mul_(self.live.gradient_norm_max / norm)
        return norm

    def _update_average(self) -> None:
        every = 1 if self.steps < 16 * AVERAGE_EVERY else AVERAGE_EVERY
        if self.steps % every == 0:
            rate = min(every / min(1 + self.steps / 10, self.live.average_steps_max), 1.0)
            for average, parameter in zip(self._averaged, self._parameters, strict=True):
                average.lerp_(parameter.detach(), rate)

    def _weights(self) -> dict[str, Tensor]:
        return {f"{each}.{name}": value for each in _COPIES for name, value in getattr(self, each).state_dict().items()}
