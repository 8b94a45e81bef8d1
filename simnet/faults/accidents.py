"""Faults that nobody intends: of paths, processes, disks and clocks. And the changes that people do intend."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

import trio

from peerloom.netflow.base.errors import UsageError
from peerloom.simnet.world.edge import SimEdge
from peerloom.simnet.world.game import SimGame
from peerloom.simnet.world.host import Ending, Host
from peerloom.simnet.world.network import Network
from peerloom.simnet.world.studio import COMMAND_ERRORS, SimStudio
from peerloom.simnet.world.workload import keep_playing

H = TypeVar("H", bound=Host)

_KINDS: dict[type[Host], str] = {SimEdge: "edges", SimGame: "games", SimStudio: "a studio"}


def only(kind: type[H], host: Host) -> H:
    if not isinstance(host, kind):
        raise UsageError(f"this fault is for {_KINDS[kind]}, and {host.name} is not one")
    return host


@contextlib.asynccontextmanager
async def slower(setting: str, net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """`amount` is milliseconds of latency or jitter, each way."""
    extra_s = (amount or 300) / 1000
    setattr(host.machine, setting, getattr(host.machine, setting) + extra_s)
    try:
        yield
    finally:
        setattr(host.machine, setting, max(0.0, getattr(host.machine, setting) - extra_s))


@contextlib.asynccontextmanager
async def bandwidth(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """`amount` is megabits a second."""
    host.machine.bytes_per_s = (amount or 0.1) * 10**6 / 8
    try:
        yield
    finally:
        mbit = net.scenario.game_mbit if isinstance(host, SimGame) else net.scenario.edge_mbit
        host.machine.bytes_per_s = mbit * 10**6 / 8


@contextlib.asynccontextmanager
async def stall(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """`amount` is seconds."""
    host.machine.stall(amount or 10)
    yield


@contextlib.asynccontextmanager
async def reset(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    host.machine.reset()
    yield


@contextlib.asynccontextmanager
async def partition(net: Network, side: Sequence[Host], *, one_way: bool) -> AsyncIterator[None]:
    """Between `side` and all other hosts. One way, `side` hears and is not heard."""
    rest = [host.machine for host in net.hosts if host not in side]
    cuts = net.internet.partition([host.machine for host in side], rest, one_way=one_way)
    try:
        yield
    finally:
        net.internet.heal(cuts)


def outage(how: Ending, net: Network, host: Host, amount: float | None) -> contextlib.AbstractAsyncContextManager[None]:
    return host.down(how)


@contextlib.asynccontextmanager
async def wipe(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    edge = only(SimEdge, host)
    async with edge.down("power_cut"):
        edge.wipe()
        yield


def restore(net: Network, host: Host, amount: float | None) -> contextlib.AbstractAsyncContextManager[None]:
    return host.undone()


@contextlib.asynccontextmanager
async def clone(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """A game's copy plays as the scenario's games do."""
    async with net.clone(host) as copy, trio.open_nursery() as nursery:
        if isinstance(copy, SimGame):
            nursery.start_soon(keep_playing, copy, net.scenario)
        yield
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def full_disk(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    host.disk.fill(True)
    try:
        yield
    finally:
        host.disk.fill(False)


@contextlib.asynccontextmanager
async def bit_rot(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """`amount` is how many shards."""
    only(SimEdge, host).rot(round(amount or 3))
    yield


@contextlib.asynccontextmanager
async def clock(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """`amount` is the most hours that the clock is out, either way."""
    error_s = net.rng.uniform(-1, 1) * (amount or 12) * 3600
    host.seams.clock_error_s += error_s
    try:
        yield
    finally:
        host.seams.clock_error_s -= error_s


@contextlib.asynccontextmanager
async def join(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """One more of the host's kind."""
    await (net.add_game() if isinstance(host, SimGame) else net.add_edge())
    yield


@contextlib.asynccontextmanager
async def forget(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    game = only(SimGame, host)
    game.start_soon(game.forget)
    yield


@contextlib.asynccontextmanager
async def archive(net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    studio = only(SimStudio, host)
    with contextlib.suppress(*COMMAND_ERRORS):
        await studio.archive()
    yield
