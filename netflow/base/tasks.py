"""Helpers for concurrent work: background tasks, waking a task, retrying, hedged requests, and running a batch."""

import contextlib
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import trio

from peerloom.netflow.base.errors import PeerloomError, first_cause
from peerloom.netflow.base.rate_limits import Backoff

T = TypeVar("T")
R = TypeVar("R")


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are cancelled when the block ends. An error is raised as itself, and not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        error = first_cause(group)
        raise error from error.__cause__


class Signal:
    """An event that can fire again and again, and loses no firing.

    A loop that alone waits for it calls `wait`. Where several tasks do, each takes `next` before it looks at the
    state, and then waits for that.
    """

    def __init__(self) -> None:
        self.next = self._unheard = trio.Event()

    def fire(self) -> None:
        fired, self.next = self.next, trio.Event()
        fired.set()

    async def wait(self, timeout_s: float = math.inf) -> None:
        """Until it fires or the time is up. A firing since the last `wait` returned counts."""
        with trio.move_on_after(timeout_s):
            await self._unheard.wait()
        self._unheard = self.next


async def repeat(
    step: Callable[[], Awaitable[bool | None]],
    delay: float | Backoff,
    rng: random.Random | None = None,
    *,
    catch: type[Exception] | tuple[type[Exception], ...] = PeerloomError,
    on_error: Callable[[Exception], object] = lambda error: None,
    wait: Callable[[float], Awaitable[object]] = trio.sleep,
    until: Callable[[], bool] = lambda: False,
) -> None:
    """Run `step` again and again, with a delay after each failure, until `until()` is true before a step.

    A step fails by returning False, or by raising one of `catch`, which is passed to `on_error`. After a success the
    next step starts at once, so a step with nothing to do must wait by itself.

    `delay` is in seconds, or is a Backoff, which takes its jitter from `rng` and is reset by a success. Pass a Signal's
    `wait` to let an event cut the delay short.
    """
    while not until():
        try:
            failed = await step() is False
        except catch as error:
            failed = True
            on_error(error)
        if not isinstance(delay, Backoff):
            if failed:
                await wait(delay)
        elif failed:
            assert rng is not None, "a Backoff needs an rng"
            await wait(delay.delay_s(rng))
        else:
            delay.reset()


async def hedge(
    ask: Callable[[T], Awaitable[R]],
    candidates: Iterable[T],
    head_start_s: float | Callable[[int], float],
    *,
    wanted: int = 1,
    at_once: int = 1,
    linger_s: float | None = None,
) -> tuple[list[R], list[PeerloomError]]:
    """Ask candidates in turn until `wanted` have answered. Returns the answers and the errors, each as they came.

    `at_once` requests run together. One that outlasts `head_start_s` is late: it goes on, but the next candidate is
    asked too. A function for `head_start_s` is given the number of requests that have been late. `candidates` is read
    one at a time, as each is needed.

    Without any answer, every request is waited for. With some but too few, the rest are given up `linger_s` after the
    first answer or, by default, when only late requests remain.
    """
    answers: list[R] = []
    errors: list[PeerloomError] = []
    due: dict[int, float] = {}  # When each running request becomes late, by its place among the candidates.
    ended, queue = Signal(), enumerate(candidates)
    running = late = 0

    async def attempt(place: int, candidate: T) -> None:
        nonlocal running
        try:
            answers.append(await ask(candidate))
            if len(answers) == wanted:
                nursery.cancel_scope.cancel()
            elif len(answers) == 1 and linger_s is not None:
                nursery.cancel_scope.deadline = trio.current_time() + linger_s
        except PeerloomError as error:
            errors.append(error)
        running -= 1
        due.pop(place, None)
        ended.fire()

    async with trio.open_nursery() as nursery:
        while True:
            now = trio.current_time()
            for place in [place for place in due if due[place] <= now]:
                del due[place]
                late += 1
            while len(due) < min(at_once, wanted - len(answers)) and (entry := next(queue, None)):
                due[entry[0]] = now + (head_start_s(late) if callable(head_start_s) else head_start_s)
                running += 1
                nursery.start_soon(attempt, *entry)
            if not running or (answers and not due and linger_s is None):
                break
            await ended.wait(min(due.values(), default=math.inf) - now)
        nursery.cancel_scope.cancel()
    return answers, errors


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
