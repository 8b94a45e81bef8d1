"""Gives each number of a matrix the level that the entropy coder will code it under, and counts the bits."""

import numpy as np

from peerloom.node.models.updates.deltas import Levels, level_matrix, unpack
from peerloom.node.models.updates.rans import LEVELS, count_tokens, raw_bit_count, tokens_of
from peerloom.node.models.version import Array

_LEVEL_OF_ONE = 17  # A level is half an octave of the mean magnitude, so the tables span 1/360 to 128.


def pack(values: Array) -> bytes:
    return values.astype(np.int8).tobytes() if values.any() else b""


def entropy_bits(counts: Array) -> float:
    """Of symbols with these counts, each row under a table of its own."""
    totals = np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    return float(-(counts * np.log2(np.maximum(counts, 1) / totals)).sum())


def side_bits(values: bytes) -> float:
    """They share one Huffman table with the rest of the head, which costs about half a bit each."""
    return entropy_bits(np.bincount(np.frombuffer(values, np.uint8), minlength=1)) + 0.5 * len(values)


def fit_levels(numbers: Array, row_steps: bytes, column_steps: bytes) -> tuple[Levels, float]:
    """The cheapest of a few descriptions, and the bits of the numbers and the description together."""
    sizes, tokens = np.abs(numbers).astype(np.float32), tokens_of(numbers)
    steps = [unpack(row_steps, sizes.shape[0]), unpack(column_steps, sizes.shape[1])]

    def described(slope: int, own: tuple[bool, bool]) -> tuple[float, Levels]:
        rows, columns = (np.broadcast_to(2.0 ** (-slope / 2 * s), n) for s, n in zip(steps, sizes.shape, strict=True))
        extra = [b"", b""]
        if own[0]:
            extra[0], rows = _own_levels(sizes.sum(axis=1), rows, float(columns.sum()))
        if own[1]:
            extra[1], columns = _own_levels(sizes.sum(axis=0), columns, float(rows.sum()))
        base = 2 * np.log2((float(sizes.sum()) + 0.1) / (rows.sum() * columns.sum()))
        levels = Levels(int(np.clip(round(base) + _LEVEL_OF_ONE, -128, 128)), slope, *extra)
        counts = count_tokens(tokens, level_matrix(levels, sizes.shape, row_steps, column_steps))
        tables = 2 * np.count_nonzero(counts)  # Shared with other tensors, so a part of their cost.
        return entropy_bits(counts) + raw_bit_count(counts) + tables + sum(map(side_bits, extra)), levels

    slopes = (1, 2, 3) if row_steps or column_steps else (0,)
    best = min((described(slope, (False, False)) for slope in slopes), key=lambda option: option[0])
    for axis in (0, 1):
        if min(sizes.shape) > 1:
            own = (axis == 0 or bool(best[1].rows), axis == 1)
            best = min(best, described(best[1].slope, own), key=lambda option: option[0])
    return best[1], best[0]


def _own_levels(sums: Array, expected: Array, across: float) -> tuple[bytes, Array]:
    """Levels for what the steps do not explain. Sums are pulled towards the expected, so chance is not described."""
    share = expected * across
    share = share * (sums.sum() + 0.1) / share.sum()
    levels = 2 * np.rint(np.log2((sums + 2) / (share + 2))).clip(-LEVELS // 4, LEVELS // 4)
    return pack(levels), expected * 2.0 ** (levels / 2)
