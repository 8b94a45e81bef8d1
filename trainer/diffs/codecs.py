"""The choices for one tensor: unchanged, rounded whole, or rounded as a product of low rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from peerloom.node.models.updates.deltas import RANK_MAX, SCALE_MAX, STEP_MAX, Delta, expand, factor_steps, step_sizes
from peerloom.node.models.updates.payload import Change
from peerloom.node.models.version import Array
from peerloom.trainer.diffs.algebra import dot, solve, strongest_directions
from peerloom.trainer.diffs.levels import fit_levels, pack, side_bits
from peerloom.trainer.diffs.metrics import Metric
from peerloom.trainer.diffs.rounding import Spectrum, round_matrix
from peerloom.trainer.diffs.sensitivity import Sensitivity

_DELTA_BITS = 80  # What a change takes in the head.
_FEW_RANKS = 64  # Most large differences need fewer, and finding more takes longer.
_DOUBT = (0.58, 0.7)  # Measured: the codecs draw level when about 0.58 of the possible ranks are useful.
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
        self._spectrum = Spectrum(difference, sensitivity.rows, sensitivity.columns)
        self._whitened = self._spectrum.whitened()
        self.costs = np.square(self._whitened).ravel()  # Of leaving each coordinate out.
        self._unchanged = Option(None, 0, float(self.costs.sum()))
        rows, columns = difference.shape
        is_layer = len(sensitivity.rows.values) or len(sensitivity.columns.values)
        self._rank_max = min(rows * columns // (rows + columns), RANK_MAX) if is_layer else 0
        self._components: tuple[Array, Array, Array] | None = None
        self._settled: tuple[float, Callable[[float], Option | None]] | None = None

    def best(self, price: float) -> Option:
        """Once one codec has won clearly, the other is not tried again at a price nearby."""
        if self._unchanged.cost < Option(None, _DELTA_BITS, 0).total(price):
            return self._unchanged
        if self._settled and 0.3 < price / self._settled[0] < 3:
            return min(self._unchanged, self._settled[1](price) or self._unchanged, key=lambda o: o.total(price))
        # A large difference takes long to round, and is only tried both ways when its rank leaves a doubt.
        codecs = [self.low_rank, self.whole]
        if self._rank_max and self._difference.size >= 2**15:
            share = len(self._useful_left(price).T) / self._rank_max
            codecs = codecs[:1] if share < _DOUBT[0] else codecs[1:] if share > _DOUBT[1] else codecs
        options = {codec: codec(price) or self._unchanged for codec in codecs}
        first, *others = sorted(options, key=lambda codec: options[codec].total(price))
        if options[first].change and all(options[o].total(price) > 1.05 * options[first].total(price) for o in others):
            self._settled = (price, first)
        return min(self._unchanged, options[first], key=lambda option: option.total(price))

    def whole(self, price: float) -> Option | None:
        rounded = round_matrix(self._spectrum, price)
        delta = Delta(_scale_code(rounded.scale), pack(rounded.row_steps), pack(rounded.column_steps), b"")
        error = self._difference - expand(delta, [rounded.numbers])
        return _option(delta, [rounded.numbers], self._sensitivity.cost(error))

    def low_rank(self, price: float) -> Option | None:
        rows, columns = self._sensitivity.rows, self._sensitivity.columns
        if not self._rank_max:
            return None
        left = self._useful_left(price)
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
        gram, overlap = dot(weighted, left), dot(weighted, self._difference)
        right = solve(gram + 1e-4 * np.diag(gram.diagonal()), overlap)
        octaves = np.rint(np.log2(_lengths(right))).astype(np.int16)
        lengths = np.ldexp(np.float32(1), octaves)[:, None]
        metric = Metric.of_matrix(gram * lengths * lengths.T)
        second = round_matrix(Spectrum(right / lengths, metric, columns), price)
        weights = second.row_steps + 2 * octaves
        least = int(weights.min()) // 2
        if weights.max() - 2 * least > STEP_MAX:
            return None
        scale = _scale_code(second.scale * 2.0 ** (least - 1))
        delta = Delta(
            scale, pack(first.row_steps), pack(second.column_steps), (weights - 2 * least).astype(np.int8).tobytes()
        )
        # The cost of what is left, expanded so that only thin matrices are multiplied.
        right = (
            second.numbers * step_sizes(weights)[:, None] * step_sizes(second.column_steps) * np.float32(second.scale)
        )
        saved = float((columns.times(right) * (2 * overlap - dot(gram, right))).sum(dtype=np.float64))
        return _option(delta, [numbers, second.numbers], max(self._unchanged.cost - saved, 0))

    def _useful_left(self, price: float) -> Array:
        """The left factors of the components that are worth their bits."""
        self._components = self._components or self._strongest(_FEW_RANKS)
        useful = self._gains(price, *self._components) > 0
        if len(useful) == _FEW_RANKS < self._rank_max and useful.mean() > 0.7:
            self._components = self._strongest(RANK_MAX)
            useful = self._gains(price, *self._components) > 0
        return self._components[0][:, useful]

    def _gains(self, price: float, left: Array, right: Array, energies: Array) -> Array:
        """What each component would save, less what its bits would cost if its values were Gaussian."""
        nats = sum(
            np.log1p(np.outer(strengths / price, metric.spectrum[: len(metric.rest)])).sum(axis=1)
            for strengths, metric in (
                (_lengths(left.T) ** 2, self._sensitivity.rows),
                (_lengths(right) ** 2 * energies, self._sensitivity.columns),
            )
        )
        return energies - _RANK_COST * price * nats

    def _strongest(self, count: int) -> tuple[Array, Array, Array]:
        """The difference's strongest parts as the outputs see them: left and right factors, and each one's cost."""
        spectrum, whitened = self._spectrum, self._whitened
        row_roots, column_roots = np.sqrt(spectrum.rows.spectrum)[:, None], np.sqrt(spectrum.columns.spectrum)
        flipped = whitened.shape[0] > whitened.shape[1]
        tall = whitened if flipped else whitened.T
        u = strongest_directions(tall, count)[:, : self._rank_max]
        v = dot(tall, u)
        roots = np.linalg.norm(v, axis=0) + np.float32(1e-15)
        v /= roots
        u, v = (v, u) if flipped else (u, v)
        left = spectrum.rows.synthesize((u * roots / row_roots).T).T
        return left, spectrum.columns.synthesize(v.T / column_roots), roots**2


def _option(delta: Delta, factors: list[Array], cost: float) -> Option | None:
    if not all(factor.any() for factor in factors):
        return None
    fits = [fit_levels(factor, *steps) for factor, steps in zip(factors, factor_steps(delta), strict=True)]
    sides = sum(map(side_bits, (delta.row_steps, delta.column_steps, delta.weights)))
    delta = msgspec.structs.replace(delta, levels=tuple(levels for levels, _ in fits))
    return Option((delta, factors), _DELTA_BITS + sides + sum(bits for _, bits in fits), cost)


def _lengths(rows: Array) -> Array:
    return np.sqrt(np.square(rows).mean(axis=1)) + np.float32(1e-18)  # type: ignore[no-any-return]


def _scale_code(scale: float) -> int:
    mantissa, exponent = math.frexp(scale)
    return int(np.clip(16 * (exponent - 1) + round(32 * mantissa) - 16, -SCALE_MAX, SCALE_MAX))
