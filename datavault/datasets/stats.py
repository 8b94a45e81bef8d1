"""A summary of a stream, from one pass over its shards."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from peerloom.datavault.batch import merged
from peerloom.datavault.datasets.catalog import Catalog, Version
from peerloom.datavault.datasets.cleaning import ending_items
from peerloom.datavault.schema import Field
from peerloom.datavault.schema.fields import COUNT
from peerloom.datavault.schema.lists import items_of
from peerloom.datavault.schema.values import Array

_DISTINCT_MAX = 10_000
_BLOCK_VALUES = 2**18


class _Numbers:
    """Mean and standard deviation by Chan's pairwise update, which stays exact enough far from zero."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._count, self._mean, self._squares = 0, 0.0, 0.0
        self._low: Any = math.inf
        self._high: Any = -math.inf
        self._classes: Counter[int] = Counter()

    def add(self, column: Array) -> None:
        flat = column.reshape(-1)
        for start in range(0, len(flat), _BLOCK_VALUES):
            block = flat[start : start + _BLOCK_VALUES]
            self._low, self._high = min(self._low, block.min().item()), max(self._high, block.max().item())
            with np.errstate(over="ignore", invalid="ignore"):
                values = block.astype(np.float64)
                mean, total = values.mean(), self._count + len(values)
                values -= mean
                self._squares += values @ values + (mean - self._mean) ** 2 * self._count * len(values) / total
                self._mean += (mean - self._mean) * len(values) / total
            self._count = total
            if self._field.classes and self._field.classes <= _DISTINCT_MAX:
                classes, counts = np.unique(block, return_counts=True)
                self._classes.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))

    def summary(self) -> dict[str, Any]:
        if not self._count:
            return {}
        moments = {"mean": float(self._mean), "std": math.sqrt(self._squares / self._count)}
        summary = {"min": self._low, "max": self._high} | {k: v for k, v in moments.items() if math.isfinite(v)}
        if self._classes:
            summary["classes"] = [self._classes[number] for number in range(self._field.classes or 0)]
        return summary


class _Texts:
    def __init__(self) -> None:
        self._distinct: set[int] = set()

    def add(self, column: Array) -> None:
        if len(self._distinct) < _DISTINCT_MAX:
            self._distinct.update(map(hash, column.ravel().tolist()))

    def summary(self) -> dict[str, Any]:
        return {"distinct" if len(self._distinct) < _DISTINCT_MAX else "distinct_at_least": len(self._distinct)}


class _Values:
    """The summary of any field. That of a list is of its items, and also tells the lists' lengths."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._values, self._counts = _Texts() if field.is_text else _Numbers(field), _Numbers(Field(COUNT, "uint32"))

    def add(self, items: Array, counts: Array | None = None) -> None:
        self._values.add(items)
        if counts is not None and self._field.max_items:
            self._counts.add(counts)

    def summary(self) -> dict[str, Any]:
        lengths = {f"length_{key}": value for key, value in self._counts.summary().items()}
        return {"type": self._field.describe(), **self._values.summary(), **lengths}


def stream_stats(
    catalog: Catalog, name: str, version: Version = None, progress: Callable[[float], None] = lambda share: None
) -> dict[str, Any]:
    stream, shards = catalog.stream(name), catalog.listing(name, version=version)
    total = max(sum(samples for _, _, samples in shards), 1)
    fields, outcomes = ({field: _Values(field) for field in group} for group in (stream.fields, stream.outcome))
    lengths: Counter[bytes] = Counter()
    ends: Counter[str] = Counter()
    builds: Counter[str] = Counter()
    schemas: Counter[str] = Counter()
    bot_samples = 0
    for batch in merged(entry.batch for entry in catalog.batches(name, version=version)):
        schemas[str(batch.schema_version)] += batch.rows
        progress(schemas.total() / total)
        for field, summary in fields.items():
            column = batch.columns[field.name]
            summary.add(items_of(column), column[COUNT]) if field.max_items else summary.add(column)
        for field, summary in outcomes.items():
            packed = (segment.outcome[field.name] for segment in batch.segments if field.name in segment.outcome)
            items, item_counts = ending_items(field, packed)
            summary.add(items, np.array(item_counts))
        for segment in batch.segments:
            lengths[segment.episode] += segment.rows
            builds[segment.context.build] += segment.rows
            bot_samples += segment.rows * segment.context.bot
            ends.update([segment.end] if segment.end else [])
    counts = list(lengths.values()) or [0]
    return {
        "stream": name,
        "samples": sum(counts),
        "episodes": len(lengths),
        "shards": len(shards),
        "episode_length": {"min": min(counts), "mean": sum(counts) / len(counts), "max": max(counts)},
        "ends": dict(ends + Counter(open=len(lengths) - ends.total())),
        "bot_samples": bot_samples,
        "builds": dict(builds.most_common(100)),
        "schema_versions": dict(schemas),
        "fields": {field.name: each.summary() for field, each in fields.items()},
        "outcome": {field.name: each.summary() for field, each in outcomes.items()},
    }
