"""What makes a run repeat: a seeded scheduler, a virtual clock, and seams that use nothing else.

netflow takes time and randomness from its seams, even inside libp2p, and starts no thread. So nothing is patched
here but trio's scheduler.
"""

import contextlib
import importlib
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio
import trio.testing

from peerloom.netflow.base.seams import Seams
from peerloom.simnet.transport.hpke import seeded_sender

T = TypeVar("T")

EPOCH_S = 1_800_000_000.0  # The wall time at which every simulation starts.


class SimSeams(Seams):
    """Seams for virtual time. Its keys follow from `seed`, so they are no secret."""

    def __init__(self, seed: int | str | bytes, transport: Any = None, clock_error_s: float = 0.0) -> None:
        super().__init__()
        self.rng = random.Random(seed)
        self.hpke_sender = seeded_sender(self.rng)
        self.transport = transport
        self.clock_error_s = clock_error_s

    def now(self) -> float:
        return EPOCH_S + trio.current_time() + self.clock_error_s

    async def offload(self, work: Callable[..., T], *arguments: object) -> T:
        """Run it here: while a thread worked, the virtual clock would leap past every deadline."""
        await trio.lowlevel.checkpoint()
        return work(*arguments)


@contextlib.contextmanager
def deterministic(seed: int) -> Iterator[None]:
    """Within it, the order in which trio runs ready tasks depends on `seed` alone."""
    scheduler: Any = importlib.import_module("trio._core._run")  # The hook that trio keeps for Hypothesis.
    allowed, state = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = allowed
        scheduler._r.setstate(state)


def run_simulation(main: Callable[..., Awaitable[T]], *arguments: object, seed: int = 0) -> T:
    """Like `trio.run`, in virtual time that starts at zero and leaps whenever every task is waiting."""
    with deterministic(seed):
        return trio.run(main, *arguments, clock=trio.testing.MockClock(autojump_threshold=0))
