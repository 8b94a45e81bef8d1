"""Rounds a matrix to integers so that the outputs, and not the weights, stay close.

Every choice lowers cost + price × 2 ln 2 × bits, and one price holds for the whole model. First, what the outputs would
not miss is taken out of the matrix (a Wiener filter). Then it is rounded in order, and each error is fed into the
values not yet rounded, along both axes (as GPTQ does along one: Frantar and others, 2023).
"""

import math
from dataclasses import dataclass

import numpy as np

from peerloom.node.models.updates.deltas import STEP_MAX, step_sizes
from peerloom.node.models.updates.rans import MAGNITUDE_MAX
from peerloom.node.models.version import Array
from peerloom.trainer.diffs.algebra import dot
from peerloom.trainer.diffs.metrics import Metric

# Each is a factor on what theory gives for Gaussian weights, and was tuned on the checkpoints of the diffs benchmark.
_FILTERING = 0.25  # Shrinking errs the same way in every layer, so those errors add up more than rounding's do.
_DAMPING = 2.0
_STEP = 1.15
_SIDE_COST = 4.0

_BLOCK_SHARE = 16  # One in this many of the rows still to come are rounded at once.


@dataclass(frozen=True)
class Rounded:
    numbers: Array
    scale: float
    row_steps: Array
    column_steps: Array


class Spectrum:
    """A matrix in the coordinates where its metrics weigh each value on its own."""

    def __init__(self, matrix: Array, rows: Metric, columns: Metric) -> None:
        self.rows, self.columns = rows, columns
        self.coordinates = columns.analyse(np.ascontiguousarray(rows.analyse(matrix.T).T))
        self.variance = float(np.square(matrix).mean(dtype=np.float64))

    def whitened(self) -> Array:
        """The square of each value is the cost of leaving that coordinate out."""
        whitened: Array = self.coordinates * np.sqrt(self.columns.spectrum)
        whitened *= np.sqrt(self.rows.spectrum)[:, None]
        return whitened

    def filtered(self, ridge: float) -> Array:
        weights = self.rows.spectrum[:, None] * self.columns.spectrum
        kept = self.coordinates * (weights / (weights + np.float32(ridge)))
        return self.columns.synthesize(self.rows.synthesize(kept.T).T)


def round_matrix(spectrum: Spectrum, price: float) -> Rounded:
    rows, columns = spectrum.rows, spectrum.columns
    ridge = price / max(spectrum.variance, 1e-30)
    target = spectrum.filtered(ridge * _FILTERING)
    row_damping, column_damping, gain = _dampings(rows, columns, ridge * _DAMPING)
    row_order, row_weights, row_feedback = rows.feedback(row_damping, len(columns.rest))
    column_order, column_weights, column_feedback = columns.feedback(column_damping, len(rows.rest))
    row_steps, row_unit = _steps(row_weights, len(column_weights))
    column_steps, column_unit = _steps(column_weights, len(row_weights))
    scale = _STEP * (12 * price / gain) ** 0.5 * row_unit * column_unit
    sizes = step_sizes(row_steps)[:, None] * step_sizes(column_steps)
    target = target[row_order][:, column_order]
    scale = max(scale, float(np.abs(target / sizes).max()) * 4 / MAGNITUDE_MAX)
    mantissa, exponent = math.frexp(scale)
    scale = math.ldexp(round(32 * mantissa), exponent - 5)  # As the format holds it.
    numbers = _sweep(target, sizes * np.float32(scale), row_feedback, column_feedback)
    numbers = numbers.clip(-MAGNITUDE_MAX, MAGNITUDE_MAX).astype(np.int16)
    row_places, column_places = np.argsort(row_order), np.argsort(column_order)
    return Rounded(numbers[row_places][:, column_places], scale, row_steps[row_places], column_steps[column_places])


def _dampings(rows: Metric, columns: Metric, ridge: float) -> tuple[float, float, float]:
    """a, b and g such that g (R + a) ⊗ (C + b) is close, in ratio, to R ⊗ C + ridge, which has no factors."""
    r, c = (
        np.quantile(m.spectrum[: len(m.rest)].astype(np.float64), np.linspace(0.02, 0.98, 16) ** 0.5)
        for m in (rows, columns)
    )
    wanted = np.log(r[:, None] * c + ridge)
    shares = np.diff(np.linspace(0, 1, 17) ** 0.5)
    wanted_rows, wanted_columns = wanted @ shares, shares @ wanted
    dampings = []
    for values, logs in ((r, wanted_rows), (c, wanted_columns)):
        options = values.mean() * np.logspace(-4, 4, 49)
        misfit = np.log(values + options[:, None]) - logs
        dampings.append(float(options[(np.square(misfit - (misfit @ shares)[:, None]) @ shares).argmin()]))
    a, b = rows.damping_near(dampings[0]), columns.damping_near(dampings[1])
    return a, b, float(np.exp(shares @ (wanted - np.log((r + a)[:, None] * (c + b))) @ shares))


def _steps(weights: Array, length: int) -> tuple[Array, float]:
    """A step for each row, where that saves more than it costs to send; and the size that step 0 should have."""
    ideal = -np.log2(weights.astype(np.float64))  # In half octaves of the step.
    middle = float(np.median(ideal))
    saved_bits = length * 0.5 * (np.log2(weights.mean()) + ideal.mean())
    steps = np.zeros(len(weights), np.int16)
    if saved_bits > _SIDE_COST * np.log2(2 + 4 * ideal.std()):
        steps = np.rint(ideal - middle).clip(-STEP_MAX // 2, STEP_MAX // 2).astype(np.int16)
    return steps, float(np.mean(weights * np.square(step_sizes(steps), dtype=np.float64)) ** -0.5)


def _sweep(target: Array, sizes: Array, row_feedback: Array | None, column_feedback: Array | None) -> Array:
    """Round from the last row and column to the first."""
    if row_feedback is not None and column_feedback is not None:
        return _sweep_both(target, sizes, row_feedback, column_feedback)
    if row_feedback is not None:
        return _sweep_rows(target, sizes, row_feedback)
    if column_feedback is not None:
        return _sweep_rows(target.T, sizes.T, column_feedback).T
    return np.rint(target / sizes)


def _sweep_rows(target: Array, sizes: Array, feedback: Array) -> Array:
    """While many heavier rows are still to come, a row takes up little from its neighbours, so they go together."""
    numbers, errors = np.empty((2, *target.shape), np.float32)
    end = len(target)
    while end:
        rows = slice(end - 1 - end // _BLOCK_SHARE, end)
        numbers[rows] = np.rint((target[rows] + dot(feedback[end:, rows].T, errors[end:])) / sizes[rows])
        errors[rows] = target[rows] - numbers[rows] * sizes[rows]
        end = rows.start
    return numbers  # type: ignore[no-any-return]


def _sweep_both(target: Array, sizes: Array, row_feedback: Array, column_feedback: Array) -> Array:
    """Values on one antidiagonal do not depend on each other."""
    m, n = target.shape
    # With the rows reversed, antidiagonals are diagonals, and each is a slice.
    target, sizes = (np.ascontiguousarray(a[::-1], np.float32).ravel() for a in (target, sizes))
    down = np.ascontiguousarray(row_feedback.T[::-1, ::-1])
    across = np.ascontiguousarray(column_feedback.T)
    errors, carried, numbers = np.zeros((m, n), np.float32), np.zeros((n, m), np.float32), np.empty(m * n, np.float32)
    for offset in range(n - 1, -m, -1):
        i, j = max(-offset, 0), max(offset, 0)
        count = min(m - i, n - j)
        here = slice(i * n + j, (i + count - 1) * n + j + count, n + 1)
        sideways = np.vecdot(errors[i : i + count, j:], across[j : j + count, j:])
        wanted = target[here] + sideways
        wanted += np.vecdot(carried[j : j + count, : i + count], down[i : i + count, : i + count])
        numbers[here] = chosen = np.rint(wanted / sizes[here])
        errors.ravel()[here] = error = target[here] - chosen * sizes[here]
        carried.ravel()[j * m + i : (j + count - 1) * m + i + count : m + 1] = error + sideways
    return numbers.reshape(m, n)[::-1]
