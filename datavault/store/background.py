"""Loops and batches of work that outlive their failures."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio

from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.errors import PeerloomError

T = TypeVar("T")
R = TypeVar("R")

_RETRY_S = 5.0

logger = logging.getLogger(__name__)


async def repeat(step: Callable[[], Awaitable[None]], counters: Counter[str]) -> None:
    """Run `step` for ever. It does its own waiting."""
    while True:
        try:
            await step()
        except PeerloomError as error:
            local = isinstance(error, StorageError)
            counters["vault_disk_errors" if local else "vault_retries"] += 1
            logger.log(logging.WARNING if local else logging.INFO, "%s; trying again", error)
            await trio.sleep(_RETRY_S)


async def gather(work: Callable[[T], Awaitable[R]], items: Sequence[T], width: int = 64) -> list[R | PeerloomError]:
    """Each item's result or error, in order, with at most `width` at work at once."""
    results: dict[int, R | PeerloomError] = {}
    queue = iter(enumerate(items))

    async def worker() -> None:
        for place, item in queue:
            try:
                results[place] = await work(item)
            except PeerloomError as error:
                results[place] = error

    async with trio.open_nursery() as nursery:
        for _ in range(min(width, len(items))):
            nursery.start_soon(worker)
    return [results[place] for place in range(len(items))]


async def gather_all(work: Callable[[T], Awaitable[R]], items: Sequence[T], width: int = 64) -> list[R]:
    """As `gather`, but once all have ended it raises the first error."""
    results = []
    for result in await gather(work, items, width):
        if isinstance(result, PeerloomError):
            raise result
        results.append(result)
    return results
