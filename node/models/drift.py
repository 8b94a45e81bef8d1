"""Notices inputs that lie far from those of training.

A version knows each input's range in training. A sample is far when a value lies more than MARGIN such ranges outside
it. Play has drifted when STRIKES samples in a row are far: one spike is honest play. Only one call in PERIOD is
checked until one is far, which keeps the cost of a call low.
"""

import math

import numpy as np

from peerloom.node.models.version import Array, Arrays, Ranges, Signature

MARGIN = 4.0  # A guess that leaves room for counters and scores that a longer game takes higher.
STRIKES = 3
PERIOD = 31  # A prime, so that calls made in a fixed rotation are all checked in turn.
RANGE_SAMPLES_MIN = 32  # With fewer, a range is unreliable and may reveal one sample.


def measure_ranges(signature: Signature, samples: Arrays) -> dict[str, tuple[float, float]]:
    """Each input's range. That of floats is rounded outwards, so that it repeats no value of a player's."""
    ranges = {}
    for port in signature.required:
        column = samples[port.name]
        usual = finite_rows(column)
        if len(column) < RANGE_SAMPLES_MIN or not column.size or usual.mean() < 0.99:  # It is often NaN or infinite.
            continue
        finite = column if usual.all() else column[usual]
        low, high = float(finite.min()), float(finite.max())
        if column.dtype.kind == "f" and max(-low, high) < 1e300:
            grid = 2.0 ** (math.frexp(high - low or high)[1] - 3)
            low, high = math.floor(low / grid) * grid, math.ceil(high / grid) * grid
        ranges[port.name] = (low, high)
    return ranges


def finite_rows(column: Array) -> Array:
    return np.asarray(np.isfinite(column).all(axis=tuple(range(1, column.ndim))))


class Bounds:
    """The limits past which an input is far, for one version."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._limits = []
        for name, (low, high) in ranges.items():
            margin = MARGIN * (high - low or max(abs(high), 1.0))
            self._limits.append((name, low - margin, high + margin))

    def why_far(self, feed: Arrays) -> str | None:
        """The reason that a batch of one is far, or None."""
        for name, low, high in self._limits:
            values = feed[name]
            if values.size:  # argmin is several times cheaper than min on a small array, and finds NaN too.
                least, greatest = values.item(values.argmin()), values.item(values.argmax())
                if not (low <= least and greatest <= high):
                    return self._describe(name, greatest if low <= least else least)
        return None

    def why_most_far(self, feed: Arrays) -> str | None:
        """The reason that most of a batch is far, judged on a few samples spread over it."""
        count = len(next(iter(feed.values())))
        rows: Array = np.unique(np.linspace(0, count - 1, min(count, 2 * STRIKES - 1)).astype(int))
        reasons = [self.why_far({name: column[row] for name, column in feed.items()}) for row in rows]
        far = [reason for reason in reasons if reason]
        return far[0] if 2 * len(far) > len(rows) else None

    def _describe(self, name: str, value: float) -> str:
        low, high = self._ranges[name]
        return f"inputs have drifted: {name!r} holds {value:g}, and lay between {low:g} and {high:g} in training"
