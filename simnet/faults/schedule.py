"""Which fault has which name, and when each strikes."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

import trio

from peerloom.simnet.faults import accidents, liars, strangers
from peerloom.simnet.scenario import Fault, FaultKind
from peerloom.simnet.world.host import Host
from peerloom.simnet.world.network import Network

FAULTS: dict[FaultKind, Callable[[Network, Host, float | None], contextlib.AbstractAsyncContextManager[None]]] = {
    "latency": partial(accidents.slower, "latency_s"),
    "jitter": partial(accidents.slower, "jitter_s"),
    "bandwidth": accidents.bandwidth,
    "stall": accidents.stall,
    "reset": accidents.reset,
    "stop": partial(accidents.outage, "stop"),
    "kill": partial(accidents.outage, "kill"),
    "power_cut": partial(accidents.outage, "power_cut"),
    "wipe": accidents.wipe,
    "restore": accidents.restore,
    "clone": accidents.clone,
    "full_disk": accidents.full_disk,
    "bit_rot": accidents.bit_rot,
    "clock": accidents.clock,
    "join": accidents.join,
    "forget": accidents.forget,
    "archive": accidents.archive,
    "wrong_bytes": partial(liars.lying, liars.wrong_bytes),
    "discard": partial(liars.lying, liars.discard),
    "replay": partial(liars.lying, liars.replay),
    "forge": partial(liars.lying, liars.forge),
    "withhold": partial(liars.lying, liars.withhold),
    "flood": partial(strangers.pestering, strangers.flood),
    "malformed": partial(strangers.pestering, strangers.malformed),
}


@contextlib.asynccontextmanager
async def strike(net: Network, kind: FaultKind, hosts: list[Host], amount: float | None = None) -> AsyncIterator[None]:
    """The fault holds on all of `hosts` at once, for the length of the block."""
    names, over = [host.name for host in hosts], trio.Event()

    async def hold(context: contextlib.AbstractAsyncContextManager[None], began: trio.Event) -> None:
        async with context:
            began.set()
            await over.wait()

    if kind in ("partition", "one_way_partition"):
        contexts = [accidents.partition(net, hosts, one_way=kind != "partition")]
    else:
        contexts = [FAULTS[kind](net, host, amount) for host in hosts]  # type: ignore[misc]
    net.site.trace.note("simnet", "fault", kind=kind, on=names)
    async with trio.open_nursery() as nursery:
        beginnings = [trio.Event() for _ in contexts]
        for context, began in zip(contexts, beginnings, strict=True):
            nursery.start_soon(hold, context, began)
        for began in beginnings:
            await began.wait()
        yield
        over.set()
    net.site.trace.note("simnet", "fault_over", kind=kind, on=names)


async def follow_schedule(net: Network, faults: Iterable[Fault]) -> None:
    """Runs until the faults are over. Cancelling it ends those that hold."""

    async def once(fault: Fault, for_s: float) -> None:
        candidates = net.select(fault.on)
        async with strike(net, fault.kind, net.rng.sample(candidates, min(fault.count, len(candidates))), fault.amount):
            await trio.sleep(for_s)

    async def follow(fault: Fault) -> None:
        await trio.sleep(fault.at_s)
        if fault.every_s is None:
            return await once(fault, fault.for_s)
        while True:
            await trio.sleep(net.rng.expovariate(1 / fault.every_s))
            await once(fault, net.rng.uniform(0, fault.for_s))

    async with trio.open_nursery() as nursery:
        for fault in faults:
            nursery.start_soon(follow, fault)
