"""How much each direction of a layer's input, or of its output, matters: a second moment, estimated from samples.

Directions are fitted on most of the rows, and their weights measured on the rest. Weights taken from the same rows
would call every direction that those rows happen to miss free, and the coder would put its error there.
"""

from dataclasses import dataclass

import numpy as np
import torch

from peerloom.node.models.version import Array

DIRECTIONS_MAX = 512  # A longer axis gets only its strongest directions, and one weight for all the others.
_STRONGEST = 192
_FEEDBACK_WORK_MAX = 2**32  # Multiplications, or seconds of work. Past it, an axis is rounded with no feedback.
_FLOOR = 1e-4  # Of the mean weight. Nothing is free, so an input too rare for the samples is still sent in the end.


@dataclass(frozen=True)
class Metric:
    """`rest` on the diagonal, with `values` in its place along the orthonormal columns of `vectors`."""

    vectors: Array
    values: Array
    rest: Array

    @classmethod
    def diagonal(cls, weights: Array) -> "Metric":
        floored = (weights + _FLOOR * weights.mean()).astype(np.float32)
        return cls(np.zeros((len(weights), 0), np.float32), np.zeros(0, np.float32), floored)

    @classmethod
    def of_matrix(cls, matrix: Array) -> "Metric":
        values, vectors = np.linalg.eigh(matrix)
        return cls(vectors, np.maximum(values, 1e-6 * values[-1]), np.zeros(len(values), np.float32))

    @classmethod
    def of_rows(cls, rows: Array) -> "Metric":
        """Rows come in the order of play, so the split between them seldom parts two that are alike."""
        size = rows.shape[1]
        measured = np.arange(len(rows)) * 12 // len(rows) % 3 == 1
        fit, held = rows[~measured], rows[measured]
        vectors = strongest_directions(fit, _STRONGEST)
        values = np.square(held @ vectors).mean(axis=0)
        total = float(np.square(held).mean()) * size
        floor = _FLOOR * total / size + 1e-30
        rest = 0.0 if size <= DIRECTIONS_MAX else max(total - float(values.sum()), 0) / (size - len(values)) + floor
        return cls(vectors, np.maximum(values + floor, rest), np.full(size, rest, np.float32))

    @property
    def is_whole(self) -> bool:
        return len(self.values) == len(self.rest)

    @property
    def spectrum(self) -> Array:
        """The weight of each coordinate that `analyse` gives."""
        return self.values if self.is_whole else np.concatenate([self.values, self.rest])

    @property
    def mean(self) -> float:
        return float((self.values.sum() + self.rest[len(self.values) :].sum()) / len(self.rest))

    def analyse(self, rows: Array) -> Array:
        """Each row in coordinates that the metric weighs one by one: along the vectors, then what is left."""
        along: Array = rows @ self.vectors
        return along if self.is_whole else np.hstack([along, rows - along @ self.vectors.T])

    def synthesize(self, coordinates: Array) -> Array:
        along: Array = coordinates[:, : len(self.values)] @ self.vectors.T
        return along if self.is_whole else along + coordinates[:, len(self.values) :]

    def times(self, rows: Array) -> Array:
        return self.synthesize(self.analyse(rows) * self.spectrum)

    def feedback(self, damping: float, lines: int) -> tuple[Array, Array, Array | None]:
        """An order of the axis, and in that order the factors D and L of the damped matrix L D Lᵀ.

        `lines` of this length are to be rounded. L is None where it is the identity.
        The heaviest come first: they are rounded last, and absorb the errors of the others.
        """
        scaled = self.vectors * np.sqrt(self.values - self.rest[: len(self.values)])
        weights = np.square(scaled).sum(axis=1) + self.rest + damping
        if not len(self.values) or len(weights) ** 2 * max(lines, len(weights) // 16) > _FEEDBACK_WORK_MAX:
            return np.arange(len(weights)), weights, None
        order = np.argsort(-weights, kind="stable")
        matrix = scaled[order] @ scaled[order].T
        np.fill_diagonal(matrix, weights[order] * np.float32(1 + 1e-4))
        factor, failed = torch.linalg.cholesky_ex(torch.from_numpy(matrix))
        if failed:
            return np.arange(len(weights)), weights, None
        pivots = factor.numpy().diagonal().copy()
        return order, pivots**2, factor.numpy() / pivots


def strongest_directions(rows: Array, count: int) -> Array:
    """The right singular vectors as columns, strongest first. Long rows get only the first `count`, roughly."""
    if rows.shape[1] <= DIRECTIONS_MAX:
        return torch.linalg.eigh(torch.from_numpy(rows.T @ rows))[1].flip(1).numpy()  # type: ignore[no-any-return]
    # Halko, Martinsson and Tropp, 2011.
    rows = rows / (np.abs(rows).max() + np.float32(1e-30))
    sketch = rows.T @ (rows @ (rows.T @ np.random.default_rng(0).standard_normal((len(rows), count), np.float32)))
    basis = torch.linalg.qr(torch.from_numpy(sketch))[0].numpy()
    return basis @ strongest_directions(rows @ basis, count)  # type: ignore[no-any-return]
