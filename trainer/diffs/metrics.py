"""How much each direction of a layer's input, or of its output, matters: a second moment, estimated from samples.

Directions are fitted on most of the rows, and their weights measured on the rest. Weights taken from the same rows
would call every direction that those rows happen to miss free, and the coder would put its error there.
"""

from dataclasses import dataclass, field

import numpy as np

from peerloom.node.models.version import Array
from peerloom.trainer.diffs.algebra import DIRECTIONS_MAX, cholesky, dot, eigen, strongest_directions

_STRONGEST = 128  # Directions of a long axis. All the others share one weight.
_FEEDBACK_BITS_MIN = 0.03  # For each value. Feedback that saves less is not worth its time.
_FEEDBACK_WORK_MAX = 2**32  # Multiplications, or seconds of work. Past it, an axis is rounded with no feedback.
_FLOOR = 1e-4  # Of the mean weight. Nothing is free, so an input too rare for the samples is still sent in the end.

Feedback = tuple[Array, Array, Array | None]


@dataclass(frozen=True)
class Metric:
    """`rest` on the diagonal, with `values` in its place along the orthonormal columns of `vectors`."""

    vectors: Array
    values: Array
    rest: Array
    _feedbacks: dict[float, Feedback] = field(default_factory=dict)  # By damping.

    @classmethod
    def diagonal(cls, weights: Array) -> "Metric":
        floored = (weights + _FLOOR * weights.mean()).astype(np.float32)
        return cls(np.zeros((len(weights), 0), np.float32), np.zeros(0, np.float32), floored)

    @classmethod
    def of_matrix(cls, matrix: Array) -> "Metric":
        values, vectors = eigen(matrix)
        return cls(vectors, np.maximum(values, 1e-6 * values[0]), np.zeros(len(values), np.float32))

    @classmethod
    def of_rows(cls, rows: Array) -> "Metric":
        """Rows come in the order of play, so the split between them seldom parts two that are alike."""
        size = rows.shape[1]
        measured = np.arange(len(rows)) * 12 // len(rows) % 3 == 1
        fit, held = rows[~measured], rows[measured]
        vectors = strongest_directions(fit, _STRONGEST)
        values = np.square(dot(held, vectors)).mean(axis=0)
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
        along = dot(rows, self.vectors)
        return along if self.is_whole else np.hstack([along, rows - dot(along, self.vectors.T)])

    def synthesize(self, coordinates: Array) -> Array:
        along = dot(coordinates[:, : len(self.values)], self.vectors.T)
        return along if self.is_whole else along + coordinates[:, len(self.values) :]

    def times(self, rows: Array) -> Array:
        excess = self.values - self.rest[: len(self.values)]
        return dot(dot(rows, self.vectors) * excess, self.vectors.T) + rows * self.rest  # type: ignore[no-any-return]

    def damping_near(self, damping: float) -> float:
        """One whose feedback is known already, if any is close enough. Factoring takes most of a try's time."""
        return next((known for known in self._feedbacks if known / 3 < damping < 3 * known), damping)

    def feedback(self, damping: float, lines: int) -> Feedback:
        """An order of the axis, and in that order the factors D and L of the damped matrix L D Lᵀ.

        `lines` of this length are to be rounded. L is None where it is the identity.
        The heaviest come first: they are rounded last, and absorb the errors of the others.
        """
        if damping not in self._feedbacks:
            self._feedbacks.clear()
            self._feedbacks[damping] = self._factored(damping, lines)
        return self._feedbacks[damping]

    def _factored(self, damping: float, lines: int) -> Feedback:
        scaled = self.vectors * np.sqrt(self.values - self.rest[: len(self.values)])
        weights = np.square(scaled).sum(axis=1) + self.rest + damping
        unaided = np.arange(len(weights)), weights, None
        if not len(self.values) or len(weights) ** 2 * max(lines, len(weights) // 16) > _FEEDBACK_WORK_MAX:
            return unaided
        # The pivots' product is the determinant, so the saving is known before the matrix is factored.
        if np.log2(weights).mean() - np.log2(self.spectrum[: len(weights)] + damping).mean() < 2 * _FEEDBACK_BITS_MIN:
            return unaided
        order = np.argsort(-weights, kind="stable")
        scaled = scaled[order]
        matrix = dot(scaled, scaled.T)
        np.fill_diagonal(matrix, weights[order] * np.float32(1 + 1e-4))
        if (factor := cholesky(matrix)) is None:
            return unaided
        pivots = factor.diagonal().copy()
        factor /= pivots
        return order, pivots**2, factor
