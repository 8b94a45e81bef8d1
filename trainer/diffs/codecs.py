"""The choices for one tensor: unchanged, rounded whole, or rounded as a product of low rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from peerloom.node.models.updates.deltas import RANK_MAX, SCALE_MAX, STEP_MAX, Delta, expand, factor_steps, step_sizes
from peerloom.node.models.updates.payload import Change
from peerloom.node.models.version import Array
from peerloom.trainer.diffs.levels import fit_levels, pack, side_bits
from peerloom.trainer.diffs.metrics import Metric, strongest_directions
from peerloom.trainer.diffs.rounding import Spectrum, round_matrix
from peerloom.trainer.diffs.sensitivity import Sensitivity

_DELTA_BITS = 80  # What a change takes in the head.
_RANK_COST = 1.4  # Measured: a rank takes this many times the bits that theory gives.


@dataclass(frozen=True)
class Option:
    change: Change | None  # None leaves the tensor as it is.
    bits: float
    cost: float

    def total(self, price: float) -> float:
        return self.cost + 2 * math.log(2) * price * self.bits


class TensorCoder:
    """Holds what does not depend on the price, since the search tries several."""

    def __init__(self, difference: Array, sensitivity: Sensitivity) -> None:
        self._difference = difference
        self._sensitivity = sensitivity
        self.spectrum = Spectrum(difference, sensitivity.rows, sensitivity.columns)
        self._unchanged = Option(None, 0, float(self.spectrum.costs.sum()))
        rows, columns = difference.shape
        self._rank_max = min(rows * columns // (rows + columns), RANK_MAX) if len(sensitivity.rows.values) else 0
        self._settled: tuple[float, Callable[[float], Option | None]] | None = None

    def best(self, price: float) -> Option:
        """Once one codec has won clearly, the other is not tried again at a price nearby."""
        if self._unchanged.cost < Option(None, _DELTA_BITS, 0).total(price):
            return self._unchanged
        if self._settled and 0.3 < price / self._settled[0] < 3:
            return min(self._unchanged, self._settled[1](price) or self._unchanged, key=lambda o: o.total(price))
        options = {self.low_rank: self.low_rank(price) or self._unchanged}
        # A large difference of low rank takes long to round whole, and never gains by it.
        if not self._rank_max or self._difference.size < 2**15 or (self._rank_gains(price) > 0).mean() > 0.4:
            options[self.whole] = self.whole(price) or self._unchanged
        first, *others = sorted(options, key=lambda codec: options[codec].total(price))
        if options[first].change and all(options[o].total(price) > 1.05 * options[first].total(price) for o in others):
            self._settled = (price, first)
        return min(self._unchanged, options[first], key=lambda option: option.total(price))

    def whole(self, price: float) -> Option | None:
        rounded = round_matrix(self.spectrum, price)
        delta = Delta(_scale_code(rounded.scale), pack(rounded.row_steps), pack(rounded.column_steps), b"")
        return self._option(delta, [rounded.numbers])

    def low_rank(self, price: float) -> Option | None:
        rows, columns = self._sensitivity.rows, self._sensitivity.columns
        if not self._rank_max:
            return None
        left, gains = self._components[0], self._rank_gains(price)
        left = left[:, gains > 0]
        if not left.size:
            return None
        lengths = _lengths(left.T)  # Each rank is scaled to one length, so that one prior fits them all.
        first = round_matrix(Spectrum(left / lengths, rows, Metric.diagonal(lengths**2)), price)
        numbers = first.numbers[:, first.numbers.any(axis=0)]
        if not numbers.size:
            return None
        # The right factor is fitted to the left as rounded, and so makes up for some of its error.
        left = numbers * step_sizes(first.row_steps)[:, None]
        weighted = rows.times(left.T)
        gram = (weighted @ left).astype(np.float64)
        right = np.linalg.solve(gram + 1e-4 * np.diag(gram.diagonal()), weighted @ self._difference).astype(np.float32)
        octaves = np.rint(np.log2(_lengths(right))).astype(np.int16)
        lengths = np.ldexp(np.float32(1), octaves)[:, None]
        metric = Metric.of_matrix((gram * lengths * lengths.T).astype(np.float32))
        second = round_matrix(Spectrum(right / lengths, metric, columns), price)
        weights = second.row_steps + 2 * octaves
        least = int(weights.min()) // 2
        if weights.max() - 2 * least > STEP_MAX:
            return None
        scale = _scale_code(second.scale * 2.0 ** (least - 1))
        delta = Delta(
            scale, pack(first.row_steps), pack(second.column_steps), (weights - 2 * least).astype(np.int8).tobytes()
        )
        return self._option(delta, [numbers, second.numbers])

    def _rank_gains(self, price: float) -> Array:
        """What each component would save, less what its bits would cost if its values were Gaussian."""
        left, right, energies = self._components
        nats = sum(
            np.log1p(np.outer(strengths / price, metric.spectrum[: len(metric.rest)])).sum(axis=1)
            for strengths, metric in (
                (_lengths(left.T) ** 2, self._sensitivity.rows),
                (_lengths(right) ** 2 * energies, self._sensitivity.columns),
            )
        )
        return energies - _RANK_COST * price * nats

    @cached_property
    def _components(self) -> tuple[Array, Array, Array]:
        """The difference's strongest parts as the outputs see them: left and right factors, and each one's cost."""
        spectrum = self.spectrum
        row_roots, column_roots = np.sqrt(spectrum.rows.spectrum)[:, None], np.sqrt(spectrum.columns.spectrum)
        whitened = spectrum.coordinates * row_roots * column_roots
        flipped = whitened.shape[0] > whitened.shape[1]
        tall = whitened if flipped else whitened.T
        u = strongest_directions(tall, RANK_MAX)[:, : self._rank_max]
        v = tall @ u
        roots = np.linalg.norm(v, axis=0) + np.float32(1e-15)
        v /= roots
        u, v = (v, u) if flipped else (u, v)
        left = spectrum.rows.synthesize((u * roots / row_roots).T).T
        return left, spectrum.columns.synthesize(v.T / column_roots), roots**2

    def _option(self, delta: Delta, factors: list[Array]) -> Option | None:
        if not all(factor.any() for factor in factors):
            return None
        fits = [fit_levels(factor, *steps) for factor, steps in zip(factors, factor_steps(delta), strict=True)]
        sides = sum(map(side_bits, (delta.row_steps, delta.column_steps, delta.weights)))
        delta = msgspec.structs.replace(delta, levels=tuple(levels for levels, _ in fits))
        cost = self._sensitivity.cost(self._difference - expand(delta, factors))
        return Option((delta, factors), _DELTA_BITS + sides + sum(bits for _, bits in fits), cost)


def _lengths(rows: Array) -> Array:
    return np.sqrt(np.square(rows).mean(axis=1)) + np.float32(1e-18)  # type: ignore[no-any-return]


def _scale_code(scale: float) -> int:
    mantissa, exponent = math.frexp(scale)
    return int(np.clip(16 * (exponent - 1) + round(32 * mantissa) - 16, -SCALE_MAX, SCALE_MAX))
