"""Memory: the part of the default network that runs over the steps of an episode.

A batch is always flat rows, one for each step, so that preprocessing, encoders, heads and losses need no time axis
and do no work on padding. `Memory` says which rows are consecutive steps, and only the recurrent core looks at it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

FADING = 1 - 1 / 256  # So the extremes of an episode that is longer than any in training are still familiar.


class Memory:
    """The state of some sequences. A network that runs over their steps replaces it with the state after them.

    `state` has a row for each sequence, and is zero at an episode's start. The batch holds the first sequence's
    `lengths[0]` steps in order, then the second's, and so on. With no `lengths`, it holds one step of each.
    """

    def __init__(self, state: Tensor, lengths: Sequence[int] | None = None) -> None:
        self.state, self.lengths = state, lengths
        if lengths is not None:
            self._steps = max(lengths)
            places = np.flatnonzero(np.arange(self._steps) < np.array(lengths)[:, None])
            self._places = torch.from_numpy(places).to(state.device)

    def padded(self, rows: Tensor) -> Tensor:
        """From (rows, ...) to (sequences, time, ...), with zeros after each sequence's end."""
        if self.lengths is None:
            return rows.unsqueeze(1)
        blank = rows.new_zeros(len(self.lengths) * self._steps, *rows.shape[1:])
        return blank.index_copy(0, self._places, rows).unflatten(0, (-1, self._steps))  # type: ignore[no-untyped-call,no-any-return]

    def unpadded(self, sequences: Tensor) -> Tensor:
        """The inverse of `padded`."""
        return sequences[:, 0] if self.lengths is None else sequences.flatten(0, 1).index_select(0, self._places)


class RecurrentCore(nn.Module):
    """Adds to each step's features what a GRU remembers of the steps up to it, and the inputs' recent extremes.

    A GRU is slow to learn that one early step matters much later, since all the steps between drown its gradient.
    Each input's highest and lowest value, slowly fading, need no learning, and show that a rare thing has happened.
    The state is the GRU's, and then those.
    """

    def __init__(self, width: int, inputs: int) -> None:
        super().__init__()
        self._size = size = max(8, width // 4)
        self.state_size = size + 2 * inputs
        self.gru = nn.GRU(width, size, batch_first=True)
        with torch.no_grad():  # The update gates start out keeping their values for 2 to 250 steps ("chrono").
            self.gru.get_parameter("bias_hh_l0").view(3, -1)[1] = torch.linspace(0, 5.5, size)
        self.extremes = nn.Linear(2 * inputs, size, bias=False) if inputs else None
        self.recall = nn.Linear(size, width)

    def forward(self, features: Tensor, inputs: Tensor | None, memory: Memory) -> Tensor:
        """`inputs` is the preprocessed vector, if the model has one."""
        state, extremes = memory.state[:, : self._size], memory.state[:, self._size :]
        if memory.lengths is None:
            recalled = states = self._step(features, state)
        else:
            recalled = states = memory.unpadded(self.gru(memory.padded(features), state[None].contiguous())[0])
        parts = [states]
        if self.extremes is not None and inputs is not None:
            parts.append(_fading_maximum(torch.cat([inputs, -inputs], 1).detach(), extremes, memory))
            recalled = states + self.extremes(parts[1])
        if memory.lengths is not None:
            parts = [each[(np.cumsum(memory.lengths) - 1).tolist()] for each in parts]
        memory.state = torch.cat(parts, 1)
        return features + self.recall(recalled)  # type: ignore[no-any-return]

    def input_weights(self) -> list[Tensor]:
        """Its matrices, but for the GRU's recurrent one."""
        return [
            next(self.gru.parameters()),
            *(each.weight for each in (self.extremes, self.recall) if each is not None),
        ]

    def _step(self, features: Tensor, state: Tensor) -> Tensor:
        """One step of the GRU. PyTorch's own exports to operators that some engines' runtimes lack."""
        weight, recurrent_weight, bias, recurrent_bias = self.gru.parameters()
        given, held = (
            functional.linear(features, weight, bias),
            functional.linear(state, recurrent_weight, recurrent_bias),
        )
        size = self._size
        gates = (given[:, : 2 * size] + held[:, : 2 * size]).sigmoid()
        new = (given[:, 2 * size :] + gates[:, :size] * held[:, 2 * size :]).tanh()
        return new + gates[:, size:] * (state - new)


def _fading_maximum(values: Tensor, before: Tensor, memory: Memory) -> Tensor:
    """For each row, the larger of its value and the row before's result, faded by one step."""
    if memory.lengths is None:
        return torch.maximum(values, before * FADING)
    steps = []
    for step in memory.padded(values).unbind(1):
        steps.append(before := torch.maximum(step, before * FADING))
    return memory.unpadded(torch.stack(steps, 1))
