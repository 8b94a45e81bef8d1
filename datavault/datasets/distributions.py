"""Each field's distribution, from shards spread over a stream. Time and memory do not grow with the dataset."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from peerloom.datavault.datasets.catalog import Catalog, Version
from peerloom.datavault.datasets.cleaning import ending_items
from peerloom.datavault.schema import Field
from peerloom.datavault.schema.lists import items_of
from peerloom.datavault.schema.values import Array

T = TypeVar("T")

SHARDS_MAX = 256
BINS = 24
_BYTES_READ_MAX = 2**28  # Of samples, once opened.
_VALUES_HELD_MAX = 2**22  # Of all fields together.
_TEXTS_LISTED, _TEXT_LENGTH_MAX = 6, 80


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, with the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(count, len(items))).tolist()]


def stream_distributions(catalog: Catalog, name: str, version: Version = None) -> dict[str, Any]:
    """`samples_read` of the stream's `samples` were looked at. Of large arrays, a random share of the values is."""
    stream, shards = catalog.stream(name), catalog.listing(name, version=version)
    samples, row_bytes = sum(count for _, _, count in shards), sum(field.size for field in stream.fields)
    affordable = _BYTES_READ_MAX * len(shards) // max(samples * row_bytes, 1)
    chosen = evenly_spaced(shards, max(2, min(SHARDS_MAX, affordable)))
    chosen_samples, rng = sum(count for _, _, count in chosen), np.random.default_rng(0)
    fields: dict[str, list[Array]] = defaultdict(list)
    outcomes: dict[str, list[Array]] = defaultdict(list)
    samples_read = 0
    for entry in filter(None, (catalog.entry(seq, version) for seq, _, _ in chosen)):
        batch = entry.batch
        samples_read += batch.rows
        for field in stream.fields:
            values = (items_of if field.max_items else np.asarray)(batch.columns[field.name]).reshape(-1)
            # The same share of every shard, so that small ones weigh no more than they should.
            share = _VALUES_HELD_MAX * 8 / len(stream.fields) / max(chosen_samples, 1)
            share /= field.size * max(1, 8 // values.itemsize)
            kept = (
                rng.integers(len(values), size=rng.binomial(len(values), share)) if share < 1 and len(values) else ...
            )
            fields[field.name].append(np.array(values[kept]))
        for field in stream.outcome:
            packed = (segment.outcome[field.name] for segment in batch.segments if field.name in segment.outcome)
            outcomes[field.name].append(ending_items(field, packed)[0].reshape(-1))
    return {
        "samples": samples,
        "samples_read": samples_read,
        "fields": [distribution(field, fields[field.name]) for field in stream.fields],
        "outcome": [distribution(field, outcomes[field.name]) for field in stream.outcome],
    }


def distribution(field: Field, parts: Sequence[Array]) -> dict[str, Any]:
    """The commonest texts, or a histogram whose bins are given by their lower and upper ends."""
    values = np.concatenate(parts) if parts else np.empty(0)
    found = {"name": field.name, "type": field.describe(), "dtype": field.dtype, "values": len(values)}
    if not len(values):
        return found
    if field.is_text:
        counts: Counter[Any] = Counter(values.tolist())
        commonest = [(text.decode()[:_TEXT_LENGTH_MAX], count) for text, count in counts.most_common(_TEXTS_LISTED)]
        return found | {"distinct": len(counts), "commonest": commonest}
    numbers = values.astype(np.float64)
    low, high = float(numbers.min()), float(numbers.max())
    with np.errstate(over="ignore", invalid="ignore"):
        found |= {"min": low, "max": high, "mean": float(numbers.mean()), "std": float(numbers.std())}
    if field.dtype == "bool" or (field.classes or BINS + 1) <= BINS:
        low, high = 0, (field.classes or 2) - 1
    if field.storage.kind == "f" or max(-low, high) >= 2**53:
        shares = (numbers / 2 - low / 2) / ((high / 2 - low / 2) or 1)  # Halves, whose difference cannot overflow.
        places = (shares * BINS).astype(np.int64).clip(0, BINS - 1)
        ends = [low * (1 - step / BINS) + high * (step / BINS) for step in range(BINS + 1)]
        bins = list(itertools.pairwise(ends)) if high > low else [(low, high)]
    else:  # Every bin holds as many whole numbers, or else the histogram would have teeth.
        width = int(high - low) // BINS + 1
        places = ((numbers - low) // width).astype(np.int64)
        bins = [(start, min(start + width - 1, int(high))) for start in range(int(low), int(high) + 1, width)]
    counts_by_bin = np.bincount(places, minlength=len(bins)).tolist()
    return found | {"bins": [(*ends_of_bin, count) for ends_of_bin, count in zip(bins, counts_by_bin, strict=True)]}
