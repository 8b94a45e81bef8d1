"""Finds the products of a graph's tensors with data: dense, convolutional, recurrent and embedding layers.

Exporters slice, transpose and join a tensor before they multiply by it, as for a GRU's gates or an attention layer's
queries, keys and values. So each tensor has `Positions` that go through the same rearrangements as its values, and tell
which of its rows and columns a product uses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peerloom.node.models.updates.deltas import matrix_shape
from peerloom.node.models.version import Arrays
from peerloom.trainer.diffs.operators import OPERATORS, Attributes, padded
from peerloom.trainer.diffs.recurrent import INPUT_WEIGHTS, RECURRENT, STATE_WEIGHTS

CASTS = {"Cast", "CastLike"}
REARRANGING = CASTS | {
    "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "SplitToSequence", "SequenceAt",
    "Concat",
}  # fmt: skip


class Positions(NamedTuple):
    """Three arrays in a value's shape: where each of its elements lies, with every tensor seen as a matrix."""

    tensor: Any
    row: Any
    column: Any


class Block(NamedTuple):
    """The part of a tensor that one product uses."""

    name: str
    transposed: bool  # The tensor's rows meet the input, and its columns make the output.
    inputs: Tensor  # For each value of the input, the column that it meets; or the row, if transposed.
    outputs: Tensor


@dataclass(frozen=True)
class Product:
    block: Block
    inputs: Tensor  # Its last axes are one row of inputs. For an embedding, each element is the index of one.
    output: Tensor
    output_axis: int = -1
    is_embedding: bool = False


def is_matrix(shape: tuple[int, ...]) -> bool:
    return min(matrix_shape(shape)) > 1


def weight_places(operator: str, a: Attributes, shape: tuple[int, ...]) -> Sequence[int]:
    """Which inputs of a node would be multiplied as a matrix, if they came from a tensor of this shape."""
    if operator == "Conv":
        return [1] if a.get("group", 1) == 1 and shape[0] > 1 else []
    if sum(length > 1 for length in shape) != 2:
        return []
    if operator in RECURRENT:
        return [INPUT_WEIGHTS, STATE_WEIGHTS]
    if operator == "Gather":
        return [0] if a.get("axis", 0) == 0 and len(shape) == 2 else []
    return [1] if operator in ("MatMul", "Gemm") and not a.get("transA") else []


class PositionTracker:
    """The positions of the tensors, and of the values that are rearranged from them."""

    def __init__(self, tensors: Arrays) -> None:
        self._names = list(tensors)
        self._positions: dict[str, Positions] = {}
        self._blocks: dict[tuple[str, str], Block | None] = {}
        for number, (name, tensor) in enumerate(tensors.items()):
            rows, columns = matrix_shape(tensor.shape)
            parts = torch.tensor(number), torch.arange(rows)[:, None], torch.arange(columns)
            self._positions[name] = Positions(*(p.int().expand(rows, columns).reshape(tensor.shape) for p in parts))

    def follow(self, node: Any, a: Attributes, values: Mapping[str, Any]) -> None:
        """Rearrange positions as `node` has rearranged values."""
        if node.output[-1] in self._positions:
            return
        operator, results = OPERATORS["Identity" if node.op_type in CASTS else node.op_type], []
        names = node.input[:1] if node.op_type in CASTS else node.input
        for part in range(len(Positions._fields)):
            result = operator(a, *(self._positions[n][part] if n in self._positions else values.get(n) for n in names))
            results.append(result if isinstance(result, tuple) else [result])
        self._positions.update(zip(node.output, map(Positions, *results), strict=False))

    def block(self, value: str, index: Any = (), *, flipped: bool = False) -> Block | None:
        """For `value[index]`, as a matrix with a row for each output, or each input if `flipped`.

        None where that is not whole rows and columns of one tensor.
        """
        key = value, f"{index}{flipped}"
        if key not in self._blocks and value in self._positions:
            parts = [part[index] for part in self._positions[value]]
            tensor, row, column = (part.reshape(len(part), -1) for part in parts)
            tensor, row, column = (tensor.T, row.T, column.T) if flipped else (tensor, row, column)
            transposed = not bool((row == row[:, :1]).all())
            outputs, inputs = (column, row) if transposed else (row, column)
            fits = (tensor == tensor[0, 0]).all() & (outputs == outputs[:, :1]).all() & (inputs == inputs[:1]).all()
            name = self._names[int(tensor[0, 0])]
            self._blocks[key] = Block(name, transposed, inputs[0].long(), outputs[:, 0].long()) if fits else None
        return self._blocks.get(key)

    def product(self, node: Any, a: Attributes, values: Mapping[str, Any]) -> Product | None:
        """That of a node other than a recurrent one, which has been run."""
        (first, second), output = (values[name] for name in node.input[:2]), values[node.output[0]]
        if node.op_type == "Gather":
            block = self.block(node.input[0], flipped=True)
            return block and Product(block, second, output, is_embedding=True)
        if node.op_type == "Conv":
            block = self.block(node.input[1])
            return block and Product(block, _patches({**a, "kernel_shape": second.shape[2:]}, first), output, 1)
        block = self.block(node.input[1], flipped=not a.get("transB")) if second.dim() == 2 else None
        return block and Product(block, first, output)


def _patches(a: Attributes, x: Tensor) -> Tensor:
    """A view of a convolution's input, with the channels and the kernel's window after each position."""
    x, kernel = padded(a, x.detach()), a["kernel_shape"]
    strides, dilations = (a.get(key, [1] * len(kernel)) for key in ("strides", "dilations"))
    for axis, (length, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, dilation * (length - 1) + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + len(kernel))
