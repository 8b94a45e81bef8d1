"""Retries, hedged requests and batches, on a virtual clock."""

import math
import random

import pytest
import trio

from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.netflow.base.tasks import Signal, background, gather, gather_all, hedge, repeat


class NoJitter(random.Random):
    def uniform(self, low, high):
        return high


async def run_steps(outcomes, *arguments, **options):
    """The time of each step."""
    times = []

    async def step():
        times.append(trio.current_time())
        if isinstance(outcome := outcomes[len(times) - 1], Exception):
            raise outcome
        return outcome

    await repeat(step, *arguments, until=lambda: len(times) == len(outcomes), **options)
    return times


async def test_delays_double_until_a_success(autojump_clock):
    error, seen = UnreachableError("down"), []
    outcomes = [error, False, error, error, None, False, True]
    assert await run_steps(outcomes, Backoff(1, 4), NoJitter(), on_error=seen.append) == [0, 1, 3, 7, 11, 11, 12]
    assert seen == [error] * 3


async def test_only_the_named_errors_are_retried(autojump_clock):
    assert await run_steps([OSError(), OSError(), None], 5, catch=OSError) == [0, 5, 10]
    with pytest.raises(KeyError):
        await run_steps([KeyError(), None], 5)


async def test_a_signal_cuts_the_delay_short(autojump_clock):
    signal = Signal()
    signal.fire()
    assert await run_steps([False, False, None], 5, wait=signal.wait) == [0, 0, 5]


@pytest.mark.parametrize(
    ("takes_s", "options", "starts", "answers", "ends_at"),
    [  # A negative duration is a request that fails after that long.
        ([0.5, 1], {}, [0], [0], 0.5),
        ([-0.25, 0.5, 1], {}, [0, 0.25], [1], 0.75),
        ([2.5, math.inf, 9], {}, [0, 1, 2], [0], 2.5),
        ([-5, -0.5], {}, [0, 1], [], 5),
        ([], {}, [], [], 0),
        ([0.5, 0.25, 1], {"wanted": 2, "at_once": 2}, [0, 0], [1, 0], 0.5),
        ([0.5, math.inf, 0.5, 1], {"wanted": 2}, [0, 0.5, 1.5], [0, 2], 2),
        ([0.5, math.inf], {"wanted": 2}, [0, 0.5], [0], 1.5),
        ([3, math.inf], {"wanted": 2, "at_once": 2, "linger_s": 2}, [0, 0], [0], 5),
        ([99, 99, 99, 0.5], {"head_start_s": lambda late: 2**late}, [0, 1, 3, 7], [3], 7.5),
    ],
)
async def test_hedging(autojump_clock, takes_s, options, starts, answers, ends_at):
    started = {}

    async def ask(place):
        started[place] = trio.current_time()
        await trio.sleep(abs(takes_s[place]))
        if takes_s[place] < 0:
            raise UnreachableError(str(place))
        return place

    got, errors = await hedge(ask, range(len(takes_s)), **{"head_start_s": 1, **options})
    assert (sorted(started.values()), got, trio.current_time()) == (starts, answers, ends_at)
    assert len(errors) == sum(each < 0 for each in takes_s)


async def test_a_batch_keeps_its_order_and_its_width(autojump_clock):
    error = UnreachableError("down")

    async def work(seconds):
        await trio.sleep(seconds)
        if seconds == 1:
            raise error
        return seconds

    assert await gather(work, [3, 1, 4], width=2) == [3, error, 4]
    assert trio.current_time() == 5
    with pytest.raises(UnreachableError):
        await gather_all(work, [3, 1])


async def test_background_tasks_end_with_the_block_and_their_error_is_raised_as_itself():
    async with background() as nursery:
        nursery.start_soon(trio.sleep_forever)
    assert not nursery.child_tasks

    async def fail():
        raise KeyError("gone")

    async def wait_beside_it():
        async with background() as nursery:
            nursery.start_soon(fail)
            await trio.sleep_forever()

    with pytest.raises(KeyError, match="gone"):
        await wait_beside_it()
