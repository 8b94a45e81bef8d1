"""An objective as a game runs it: one step at a time, with the steps before it carried as state."""

import functools
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.node.models import Version
from peerloom.node.models.version import SEED, TEMPERATURE
from peerloom.trainer.data.examples import NEXT, PREVIOUS, STARTED, STATE, Array, Examples
from peerloom.trainer.tasks.actions.noise import next_seeds
from peerloom.trainer.tasks.example_objective import ExampleObjective
from peerloom.trainer.tasks.recurrent import Memory

if TYPE_CHECKING:
    from peerloom.trainer.export import Exporter

TENSOR_PREFIX = "module.objective."  # Before an objective's own names for its tensors, in a version.


class Deployed(nn.Module):
    def __init__(self, objective: ExampleObjective, examples: Examples) -> None:
        super().__init__()
        self.objective = objective
        self._windowed = [field.name for field in examples.inputs if examples.spec.window > 1]
        self._fed_back = examples.fed_back

    def forward(self, /, **inputs: Tensor) -> dict[str, Tensor]:
        windows, state = dict(inputs), dict[str, Tensor]()
        if self.objective.draws:
            state |= {NEXT + SEED: next_seeds(inputs[SEED]), NEXT + TEMPERATURE: inputs[TEMPERATURE]}
        if self._windowed:
            state[NEXT + STARTED] = torch.ones_like(inputs[STARTED])
        for name in self._windowed:
            previous = inputs[PREVIOUS + name]
            now = inputs[name].to(previous.dtype).unsqueeze(1)
            started = (inputs[STARTED] > 0).reshape(-1, *[1] * (now.dim() - 1))
            window = torch.cat([torch.where(started, previous, now), now], 1)
            windows[name], state[NEXT + PREVIOUS + name] = window.to(inputs[name].dtype), window[:, 1:]
        memory = Memory(inputs[STATE]) if STATE in inputs else None
        outputs = self.objective.answer(windows, memory)
        state |= {f"{NEXT}_{name}": outputs[target].to(inputs[name].dtype) for name, target in self._fed_back.items()}
        return outputs | state | ({NEXT + STATE: memory.state} if memory else {})


class Packager:
    """Makes versions of an objective's present weights."""

    def __init__(self, objective: ExampleObjective, examples: Examples) -> None:
        self._objective, self._examples = objective, examples

    @functools.cached_property
    def _exporter(self) -> "Exporter":
        from peerloom.trainer.export import Exporter  # A slow import, which a restart need not wait for.

        examples, state = self._examples, self._examples.state_names
        example = {
            name: torch.from_numpy(value) for name, value in examples.model_inputs(np.zeros(2, examples.dtype)).items()
        }
        if examples.spec.memory:
            example[STATE] = torch.linspace(-1, 1, 2 * self._objective.state_size).reshape(2, -1)
        if self._objective.draws:
            example |= {SEED: torch.tensor([1, 2], dtype=torch.int32), TEMPERATURE: torch.ones(2)}
            state = state | {name: NEXT + name for name in (SEED, TEMPERATURE)}
        outputs = [*self._objective.outputs, *state.values()]
        return Exporter(Deployed(self._objective, examples), example, outputs, state=state)

    def pack(self, rows: Array) -> tuple[Version, dict[str, Array]]:
        """The version, and some of `rows` as its inputs."""
        samples = self._examples.samples(rows)
        return self._exporter.export(samples), samples
