"""Reversible changes to a column that make it compress better. A writer tries each on a sample of the column.

A transform is one byte: a prediction, plus a layout, plus optionally BITS. They apply in that order, to the
column seen as a matrix of unsigned integers with one row for each sample.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.errors import MalformedError

PLAIN, XOR, SUBTRACT = 0, 1, 2  # Each row by itself, or against the row before.
ROWS, PLANES, SERIES = 0, 4, 8  # Row by row; every value's first byte, then second; each byte of a row through time.
BITS = 16  # Every byte is 0 or 1, and eight are packed into one.
_PREDICTION, _LAYOUT = 3, 12
_AXES = {PLANES: (2, 0, 1), SERIES: (2, 1, 0)}  # The order in which (row, value, byte) are written.
_AXES_BACK = {PLANES: (1, 2, 0), SERIES: (2, 1, 0)}

_UNITS = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}

_TRIAL_BYTES = 2**15
_TRIAL_ROWS_MIN = 8
_TRIAL_BYTES_MIN = 96  # A smaller column has nothing to gain.
_DOUBLING_BYTES = range(2**14, 2**21)  # Where log(rows) passes over whole rows were measured to be faster.
_WIDE_BYTES = 1024  # Transposing wider rows, such as frames, is slow and breaks up their runs.


def _unit(field: Field) -> np.dtype[Any]:
    return _UNITS[1 if field.is_text else field.storage.itemsize]


def as_matrix(field: Field, column: Array) -> Array:
    unit = _unit(field)
    return np.ascontiguousarray(column).reshape(-1).view(unit).reshape(len(column), field.size // unit.itemsize)


def apply(transform: int, matrix: Array) -> Array:
    """The bytes to compress."""
    if prediction := transform & _PREDICTION:
        residual = np.empty_like(matrix)
        residual[:1] = matrix[:1]
        (np.bitwise_xor if prediction == XOR else np.subtract)(matrix[1:], matrix[:-1], out=residual[1:])
        matrix = residual
    data = matrix.view(np.uint8)
    if layout := transform & _LAYOUT:
        data = data.reshape(*matrix.shape, matrix.itemsize).transpose(_AXES[layout])
    return np.packbits(data.ravel()) if transform & BITS else data.ravel()


def stored_size(transform: int, field: Field, rows: int) -> int:
    """How many bytes `apply` gives. Raises MalformedError for a transform that does not exist."""
    if transform >= 2 * BITS or transform & _PREDICTION == _PREDICTION or transform & _LAYOUT == _LAYOUT:
        raise MalformedError(f"column {field.name!r} has the unknown transform {transform}")
    return math.ceil(rows * field.size / 8) if transform & BITS else rows * field.size


def revert(transform: int, field: Field, rows: int, data: Array) -> Array:
    """The column, from `stored_size` bytes, which this may overwrite."""
    unit = _unit(field)
    shape = (rows, field.size // unit.itemsize, unit.itemsize)
    if transform & BITS:
        data = np.unpackbits(data, count=rows * field.size)
    if layout := transform & _LAYOUT:
        data = data.reshape([shape[axis] for axis in _AXES[layout]]).transpose(_AXES_BACK[layout]).ravel()
    if prediction := transform & _PREDICTION:
        data = _accumulated(data.view(unit).reshape(shape[:2]), np.bitwise_xor if prediction == XOR else np.add).ravel()
    return data.view(field.storage).reshape(rows, *field.shape)


def _accumulated(matrix: Array, combine: np.ufunc) -> Array:
    """Each row combined with all those before it. `accumulate` takes one value at a time, down each column."""
    if matrix[:1].nbytes > _WIDE_BYTES:
        for row in range(1, len(matrix)):
            combine(matrix[row], matrix[row - 1], out=matrix[row])
    elif matrix.itemsize == 1 and matrix.nbytes in _DOUBLING_BYTES:
        for power in range(len(matrix).bit_length()):
            combine(matrix[2**power :], matrix[: -(2**power)].copy(), out=matrix[2**power :])
    else:
        return combine.accumulate(matrix, axis=0, dtype=matrix.dtype)
    return matrix


def choose(matrix: Array, compress: Callable[[Any], bytes]) -> tuple[int, int]:
    """The transform under which a sample from the column's middle compresses best, and a guess at the whole's size."""
    if matrix.nbytes < _TRIAL_BYTES_MIN:
        return PLAIN, matrix.nbytes
    rows, width = matrix.shape
    row_bytes = width * matrix.itemsize
    layouts = [ROWS]
    if matrix.itemsize > 1:
        layouts.append(PLANES)
    if width > 1 and row_bytes <= _WIDE_BYTES:
        layouts.append(SERIES)
    if matrix.itemsize == 1 and matrix[0].max() <= 1 and matrix.max() <= 1:
        variants = [PLAIN, XOR, PLAIN | BITS, XOR | BITS]
    else:
        variants = [PLAIN, XOR, SUBTRACT]
    count = max(_TRIAL_ROWS_MIN, _TRIAL_BYTES // row_bytes)
    sample = matrix[max(0, rows - count) // 2 :][:count]
    candidates = [variant | layout for layout in layouts for variant in variants]
    size, best = min((len(compress(apply(transform, sample))), transform) for transform in candidates)
    return best, size * rows // len(sample)
