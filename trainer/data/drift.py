"""How a stream's newest samples differ from those before, for the dashboard. Devices guard themselves separately."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from peerloom.datavault.batch import Batch
from peerloom.datavault.datasets import Catalog
from peerloom.datavault.schema.fields import COUNT, ITEMS
from peerloom.node.models.version import Array
from peerloom.node.releases.model_spec import ModelSpec

_SHARDS = 16  # On each side of the comparison.
_VALUES_PER_SHARD = 2**17


def shift(earlier: Array, recent: Array) -> float:
    """How far the means moved, in standard deviations of all the samples, as a root mean square over the columns."""
    std = np.sqrt((earlier.var(axis=0) + recent.var(axis=0)) / 2)
    moved = recent.mean(axis=0) - earlier.mean(axis=0)
    varied = (std > 0) | (moved != 0)
    ratios = moved[varied] / np.maximum(std[varied], np.abs(moved[varied]) / 10)  # A constant that changed is 10.
    return float(np.sqrt(np.mean(ratios**2))) if varied.any() else 0.0


def _values(batches: Sequence[Batch], name: str) -> Array:
    """A list is summarized by its length and the mean of its items."""
    columns = [batch.columns[name] for batch in batches]
    if batches[0].stream.field(name).max_items:
        sums = [each[ITEMS].sum(1, np.float64).reshape(len(each), -1) for each in columns]
        counts = [each[COUNT][:, None] for each in columns]
        columns = [np.hstack([count, total / count.clip(1)]) for count, total in zip(counts, sums, strict=True)]
    columns = [column.reshape(len(column), -1) for column in columns]
    return np.concatenate([column[:: 1 + column.size // _VALUES_PER_SHARD] for column in columns], dtype=np.float64)


def measure_drift(catalog: Catalog, name: str, spec: ModelSpec) -> dict[str, Any] | None:
    """None until the stream has a few shards."""
    seqs = [seq for seq, _, samples in catalog.listing(spec.stream) if samples]
    count = min(_SHARDS, len(seqs) // 2)
    before = seqs[: len(seqs) - count]
    earlier, recent = (
        [entry.batch for entry in map(catalog.entry, side) if entry and entry.batch.rows]
        for side in ([before[place * len(before) // count] for place in range(count)], seqs[len(before) :])
    )
    if not earlier or not recent:
        return None
    numbers = [field.name for field in recent[0].stream.fields if field.name in spec.inputs and not field.is_text]
    segments = [segment for batch in recent for segment in batch.segments]
    samples = sum(batch.rows for batch in recent)
    return {
        "inputs": [
            {"name": field, "shift": shift(_values(earlier, field), _values(recent, field))} for field in numbers
        ],
        "recent_samples": samples,
        "fallback_share": sum(segment.rows for segment in segments if name in segment.context.fallback) / samples,
    }
