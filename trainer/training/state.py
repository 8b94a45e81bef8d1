"""The weights and their optimizer: one step of AdamW, and a running average of recent weights.

It is the average that is judged and released. It holds less of the optimizer's noise, so it scores higher and its
diffs are smaller.
"""

import copy
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.candidate import Score
from peerloom.trainer.data.examples import Array, Examples
from peerloom.trainer.tasks.balance import TrainingBatch
from peerloom.trainer.tasks.held_out import answer_all, score
from peerloom.trainer.tasks.objectives import TASKS, Objective
from peerloom.trainer.training.process_group import ProcessGroup, best_device

WARM_UP_STEPS = 16  # The statistics see each of these batches,
OBSERVE_EVERY = 64  # and then one in this many.
AVERAGE_STEPS_MAX = 500  # The average spans the last tenth of training, up to this.
AVERAGE_EVERY = 4
GRADIENT_NORM_MAX = 5.0
FAILURES_MAX = 50
CALIBRATION_ROWS = 2048


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _clip(gradients: list[Tensor]) -> float:
    """Returns their norm before clipping."""
    norm = math.sqrt(sum(float(torch.dot(flat := each.reshape(-1), flat)) for each in gradients))
    if norm > GRADIENT_NORM_MAX:
        torch._foreach_mul_(gradients, GRADIENT_NORM_MAX / norm)
    return norm


class TrainState:
    def __init__(self, examples: Examples, folder: Path, seed: int = 0, team: ProcessGroup | None = None) -> None:
        self._examples, self._team = examples, team or ProcessGroup(alone=True)
        torch.manual_seed(seed * 1024 + self._team.rank)
        self.live = TASKS[examples.spec.task](examples, folder).move_to(best_device())
        self.average, self.best = (copy.deepcopy(self.live).eval() for _ in range(2))
        self._parameters, self._groups = list(self.live.parameters()), self.live.parameter_groups()
        if not self._parameters:
            raise UsageError("the network has no parameters to train")
        self._moments = [
            {
                "step": each.new_zeros((), dtype=torch.float32),
                "exp_avg": torch.zeros_like(each),
                "exp_avg_sq": torch.zeros_like(each),
            }
            for each in self._parameters
        ]
        self._averaged = list(self.average.parameters())
        self._trained: nn.Module = self.live
        self.last_rows = np.zeros(2, examples.dtype)
        self.steps = self._failures = 0
        self._observes = True

    def start_from(self, tensors: Mapping[str, Tensor], rows: Array) -> None:
        """Go on from released weights. Their statistics stay fixed, so that results can be averaged."""
        self.live.observe(rows)  # For those that only training uses, which no version holds.
        self.live.load_state_dict(tensors, strict=False)
        self.average.load_state_dict(self.live.state_dict())
        self._observes = False

    def join_team(self) -> None:
        """Take the first rank's state, and average gradients from now on."""
        if self._team.size > 1:
            self.steps = int(self._team.gather([self.steps])[0, 0])
            self._team.copy(self._tensors().values())
            unused = self._examples.spec.network is not None or bool(self._examples.spec.features)
            self._trained = nn.parallel.DistributedDataParallel(
                self.live, broadcast_buffers=False, find_unused_parameters=unused
            )

    def train(self, lesson: TrainingBatch | None, weight: float = 1.0, observer: int = 0) -> float:
        """One step, and its loss. A rank with no lesson takes part with no weight, and `observer` must have one."""
        if lesson is None:
            lesson, weight = TrainingBatch(self.last_rows), 0.0
        self.last_rows = lesson.rows
        if self._observes and (self.steps < WARM_UP_STEPS or self.steps % OBSERVE_EVERY == 0):
            self.live.observe(lesson.rows)
            self._team.copy(self.live.buffers(), observer)
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._trained(lesson)
        (loss if weight == 1 else loss * weight).backward()
        norm = sum(_clip(_gradients(group)) for group in self._groups)
        self.steps += 1
        self._failures = 0 if math.isfinite(norm) else self._failures + 1
        if self._failures > FAILURES_MAX:
            raise UsageError(f"the last {FAILURES_MAX} gradients were not finite; check the loss and the learning rate")
        if not self._failures:
            self._descend(_gradients(self._parameters))
        every = 1 if self.steps < 16 * AVERAGE_EVERY else AVERAGE_EVERY
        if self.steps % every == 0:
            with torch.no_grad():
                rate = every / min(1 + self.steps / 10, AVERAGE_STEPS_MAX)
                torch._foreach_lerp_(list(self._averaged), list(self._parameters), min(rate, 1.0))
        return float(loss.detach())

    def finish_average(self, rows: Array) -> None:
        """Bring the average's statistics up to date, before it is judged."""
        with torch.no_grad():
            for ours, live in zip(self.average.buffers(), self.live.buffers(), strict=True):
                ours.copy_(live)
            self.average.calibrate(rows[:: len(rows) // CALIBRATION_ROWS + 1])

    def score(self, objective: Objective, rows: Array) -> Score:
        def answer(part: Array) -> dict[str, Array]:
            return {name: value.numpy(force=True) for name, value in objective.answer(objective.tensors(part)).items()}

        with torch.no_grad():
            result = score(self._examples, answer_all(answer, rows), rows)
        assert result is not None
        return result

    def keep_average(self) -> None:
        self.best.load_state_dict(self.average.state_dict())

    def return_to_best(self) -> None:
        """Undo the overfitting since, so that the next data starts from the best weights."""
        self._team.copy(self.best.state_dict().values())
        for objective in (self.live, self.average):
            objective.load_state_dict(self.best.state_dict())

    def snapshot(self) -> dict[str, Array]:
        return {name: tensor.numpy(force=True) for name, tensor in self._tensors().items()} | {
            "steps": np.array(self.steps)
        }

    def restore(self, state: Mapping[str, Array]) -> bool:
        """Take a snapshot's weights and optimizer, if it is of the same architecture."""
        tensors = self._tensors()
        if {name: tuple(each.shape) for name, each in tensors.items()} | {"steps": ()} != {
            name: each.shape for name, each in state.items()
        }:
            return False
        for name, tensor in tensors.items():
            tensor.copy_(torch.tensor(state[name]))
        self.steps = int(state["steps"])
        return True

    @torch.no_grad()
    def _descend(self, gradients: list[Tensor]) -> None:
        """AdamW's kernel alone, because building a torch Optimizer imports the compiler and delays a restart."""
        used = [index for index, parameter in enumerate(self._parameters) if parameter.grad is not None]
        means, squares, steps = (
            [self._moments[index][name] for index in used] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        settings = self._examples.spec.training
        torch._foreach_add_(steps, 1)
        torch._fused_adamw_(
            [self._parameters[index] for index in used],
            gradients,
            means,
            squares,
            [],
            steps,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _tensors(self) -> dict[str, Tensor]:
        groups = {"live": self.live.state_dict(), "average": self.average.state_dict(), "best": self.best.state_dict()}
        groups |= {f"adam{index}": moments for index, moments in enumerate(self._moments)}
        return {f"{group}.{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}
