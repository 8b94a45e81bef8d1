"""A lossy change to one tensor, and how a node adds it. The trainer rebuilds with this same code.

The tensor is seen as a matrix. Its change is a core of integers, times a step for each row and one for each column.
The core is sent whole, or as the product of two thin matrices. Every sum in that product is an integer under 2**53,
so float64 gives it exactly in any order. All other arithmetic is elementwise, which IEEE 754 fixes to the bit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import msgspec
import numpy as np

from peerloom.netflow.base import wire
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models.updates.rans import LEVELS
from peerloom.node.models.version import Array

RANK_MAX = 256  # With 15-bit factors and weights under 2**14, no sum reaches 2**53.
STEP_MAX = 24  # Steps lie within 2**±12 of their tensor's scale.
SCALE_MAX = 16 * 80  # With the steps, this keeps a change clear of float32's denormal numbers.

Dot = Callable[[Array, Array], Array]  # A matrix product. Any library's gives the same bytes.


class Levels(wire.Message, array_like=True):
    """The level of each number in a matrix: `base` + its row's + its column's. An empty list stands for zeros."""

    base: Annotated[int, msgspec.Meta(ge=-128, le=128)]
    slope: Annotated[int, msgspec.Meta(ge=0, le=4)] = 0  # How far a coarser step lowers the level.
    rows: bytes = b""
    columns: bytes = b""


class Delta(wire.Message, array_like=True):
    scale: Annotated[int, msgspec.Meta(ge=-SCALE_MAX, le=SCALE_MAX)]  # In sixteenths of an octave.
    row_steps: bytes  # Signed bytes, in half octaves.
    column_steps: bytes
    weights: Annotated[bytes, msgspec.Meta(max_length=RANK_MAX)]  # A step for each rank. Empty for a whole core.
    levels: tuple[Levels, ...] = ()  # One for each factor.


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows follow the first axis longer than one. A vector is one row."""
    long = [length for length in shape if length != 1]
    return (long[0], math.prod(long[1:])) if len(long) > 1 else (1, math.prod(long))


def factor_shapes(delta: Delta, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    (rows, columns), rank = matrix_shape(shape), len(delta.weights)
    if rank * (rows + columns) > rows * columns:
        raise MalformedError(f"a tensor of shape {shape} cannot have a change of rank {rank}")
    return [(rows, rank), (rank, columns)] if rank else [(rows, columns)]


def step_sizes(steps: Array) -> Array:
    """1, 1.5, 2, 3, 4... for 0, 1, 2, 3, 4..."""
    return np.ldexp(np.float32(1) + (steps & 1).astype(np.float32) / 2, steps >> 1)  # type: ignore[no-any-return]


def scale_size(scale: int) -> float:
    return math.ldexp(16 + scale % 16, scale // 16 - 4)


def unpack(values: bytes, length: int, bound: int = STEP_MAX) -> Array:
    if not values:
        return np.zeros(1, np.int16)
    array = np.frombuffer(values, np.int8).astype(np.int16)
    if len(array) != length or np.abs(array).max() > bound:
        raise MalformedError("a change has steps or levels that do not fit its tensor")
    return array


def level_matrix(levels: Levels, shape: tuple[int, int], row_steps: bytes, column_steps: bytes) -> Array:
    rows, columns = (
        unpack(own, length, LEVELS) - levels.slope * unpack(steps, length)
        for own, steps, length in ((levels.rows, row_steps, shape[0]), (levels.columns, column_steps, shape[1]))
    )
    matrix = np.empty(shape, np.int16)
    np.add((levels.base + rows)[:, None], columns, out=matrix)
    return matrix.clip(0, LEVELS - 1, out=matrix)


def factor_steps(delta: Delta) -> list[tuple[bytes, bytes]]:
    """The steps along the rows and the columns of each factor."""
    if delta.weights:
        return [(delta.row_steps, delta.weights), (delta.weights, delta.column_steps)]
    return [(delta.row_steps, delta.column_steps)]


def all_levels(delta: Delta, shape: tuple[int, ...]) -> list[Array]:
    shapes = factor_shapes(delta, shape)
    if len(delta.levels) != len(shapes):
        raise MalformedError("a change must give levels for each of its factors")
    parts = zip(delta.levels, shapes, factor_steps(delta), strict=True)
    return [level_matrix(levels, size, *steps) for levels, size, steps in parts]


def expand(delta: Delta, factors: Sequence[Array], dot: Dot = np.matmul) -> Array:
    """The change, as a float32 matrix."""
    core = factors[0]
    if delta.weights:
        steps = unpack(delta.weights, len(delta.weights))
        if steps.min() < 0:
            raise MalformedError("a change has a negative step for a rank")
        core = dot(core * (2 * step_sizes(steps)).astype(np.float64), factors[1].astype(np.float64))
    change = core.astype(np.float32)
    change += np.float32(0)  # A product may give either sign of zero.
    change *= step_sizes(unpack(delta.column_steps, change.shape[1])) * np.float32(scale_size(delta.scale))
    if delta.row_steps:
        change *= step_sizes(unpack(delta.row_steps, change.shape[0]))[:, None]
    return change


def add_delta(old: Array, delta: Delta, factors: Sequence[Array], dot: Dot = np.matmul) -> Array:
    if old.dtype.kind != "f":
        raise MalformedError(f"a tensor of {old.dtype} can only change exactly")
    with np.errstate(all="ignore"):  # An overflow is refused later, as weights that are not finite.
        return np.asarray(old + expand(delta, factors, dot).reshape(old.shape)).astype(old.dtype, copy=False)
