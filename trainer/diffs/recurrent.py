"""ONNX's GRU, LSTM and RNN operators, step by step in torch. See `operators.py` for what they are used for.

Each product with a weight goes through a `Multiply`, so that the caller sees its inputs and outputs as it does a dense
layer's. Only the default activations are computed, and sequences' lengths and peepholes are ignored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from peerloom.trainer.diffs.operators import Attributes

INPUT_WEIGHTS, STATE_WEIGHTS = 1, 2  # Their places among the operator's inputs.
_ALL = slice(None)

# (x, place, index) -> x times the transpose of the matrix that `index` picks from the operator's input at `place`.
Multiply = Callable[[Tensor, int, tuple[int, slice]], Tensor]
# (x, rows) -> x times those rows of the state's weights, plus their bias.
Project = Callable[[Tensor, slice], Tensor]
State = tuple[Tensor, ...]


def _rnn_step(a: Attributes, sums: Tensor, state: State, project: Project) -> State:
    activation = torch.relu if b"Relu" in a.get("activations", ()) else torch.tanh
    return (activation(sums + project(state[0], _ALL)),)


def _gru_step(a: Attributes, sums: Tensor, state: State, project: Project) -> State:
    hidden, gates = state[0], 2 * state[0].shape[-1]
    projected = project(hidden, _ALL if a.get("linear_before_reset") else slice(gates))
    update, reset = (sums[:, :gates] + projected[:, :gates]).sigmoid().chunk(2, -1)
    kept = reset * projected[:, gates:] if a.get("linear_before_reset") else project(reset * hidden, slice(gates, None))
    return (torch.lerp((sums[:, gates:] + kept).tanh(), hidden, update),)


def _lstm_step(_: Attributes, sums: Tensor, state: State, project: Project) -> State:
    entry, output, forget, candidate = (sums + project(state[0], _ALL)).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + entry.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell


RECURRENT = {"RNN": _rnn_step, "GRU": _gru_step, "LSTM": _lstm_step}


def run_recurrent(operator: str, a: Attributes, multiply: Multiply, inputs: Sequence[Any]) -> State:
    """The operator's outputs: the hidden state at every step, then each part of the last state."""
    given: list[Any] = [*inputs, *[None] * 7]  # With None for the optional inputs that are left out.
    x, _, weights, bias, _, *first = given[:7]
    directions, rows, size = weights.shape
    first = [torch.zeros(directions, x.shape[1], size) if each is None else each for each in first]
    biases = (torch.zeros(directions, 2 * rows) if bias is None else bias).reshape(directions, 2, rows)

    def project(direction: int, hidden: Tensor, part: slice) -> Tensor:
        return multiply(hidden, STATE_WEIGHTS, (direction, part)) + biases[direction, 1, part]

    sequences, lasts = [], []
    for direction in range(directions):
        order = -1 if direction or a.get("direction") == b"reverse" else 1
        state, hiddens = tuple(each[direction] for each in first[: 2 if operator == "LSTM" else 1]), []
        for sums in (multiply(x, INPUT_WEIGHTS, (direction, _ALL)) + biases[direction, 0]).unbind()[::order]:
            state = RECURRENT[operator](a, sums, state, functools.partial(project, direction))
            hiddens.append(state[0])
        sequences.append(torch.stack(hiddens[::order]))
        lasts.append(state)
    return torch.stack(sequences, 1), *(torch.stack(parts) for parts in zip(*lasts, strict=True))
