"""Cutting a sequence into runs of bounded length and size. By default, each run fits one message."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from peerloom.datavault.exchange.methods import BATCH_BLOBS_MAX, BATCH_BYTES

T = TypeVar("T")


def batches(
    items: Iterable[T],
    size_of: Callable[[T], int] = lambda _: 0,
    *,
    count: int | None = BATCH_BLOBS_MAX,
    size: int = BATCH_BYTES,
) -> Iterator[list[T]]:
    """Runs of at most `count` items, whose sizes add up to at most `size`. A larger item is a run of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        if batch and (len(batch) == count or total + size_of(item) > size):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch
