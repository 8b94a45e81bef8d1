"""Memory: a GRU over the steps of an episode.

A batch is always flat rows, one for each step, so that preprocessing, encoders, heads and losses need no time axis
and do no work on padding. `Memory` says which rows are consecutive steps, and only the recurrent core looks at it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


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
    """Adds to each step's features what a GRU remembers of the steps up to it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.state_size = max(8, width // 4)
        self.gru = nn.GRU(width, self.state_size, batch_first=True)
        with torch.no_grad():  # The update gates start out keeping their values for 2 to 250 steps ("chrono").
            self.gru.get_parameter("bias_hh_l0").view(3, -1)[1] = torch.linspace(0, 5.5, self.state_size)
        self.recall = nn.Linear(self.state_size, width)

    def forward(self, features: Tensor, memory: Memory) -> Tensor:
        if memory.lengths is None:  # As a cell it exports to matrix products, which every engine's runtime has.
            states = memory.state = torch.gru_cell(features, memory.state, *self.gru.parameters())
        else:
            states = memory.unpadded(self.gru(memory.padded(features), memory.state[None])[0])
            memory.state = states[(np.cumsum(memory.lengths) - 1).tolist()]
        return features + self.recall(states)  # type: ignore[no-any-return]
