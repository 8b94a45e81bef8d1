"""10,000 connections to a real edge process, each made, used and closed, eight at a time.

Each is a new identity that exchanges charters, makes a call and starts to follow the release feed. The edge is
measured at rest after the first 1,000, which warm its allocator, and after the last. Flat means at most 5% more
memory, and no more tasks or descriptors.
"""

import os

import trio

from benchmarks.harness import Row
from benchmarks.support.one_edge import OneEdge, one_edge
from peerloom.node.releases.protocol import FOLLOW, PULL, Following, Held
from tests.networks import until

WARM_UP = 1000
TOTAL = 10_000
AT_ONCE = 8


async def visit(edge: OneEdge, count: int) -> None:
    async def ignore(_):
        pass

    for _ in range(count):
        async with trio.open_nursery() as nursery:
            peer = edge.new_peer()
            await nursery.start(peer.run)
            nursery.start_soon(peer.follow, edge.key, FOLLOW, Following(session=os.urandom(16)), ignore)
            await peer.call(edge.key, PULL, Held())
            nursery.cancel_scope.cancel()


async def usage_after(edge: OneEdge, count: int) -> tuple[float, int, int]:
    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(visit, edge, count // AT_ONCE)
    await trio.sleep(3)  # The edge writes its status every second or so.
    await until(lambda: not edge.peer_status()["connections"])
    return edge.process.memory_info().rss / 1e6, edge.peer_status()["tasks"], edge.process.num_fds()


def run() -> list[Row]:
    with one_edge() as edge:
        before, after = trio.run(usage_after, edge, WARM_UP), trio.run(usage_after, edge, TOTAL - WARM_UP)
    measures = (("memory", "MB", 1 / 1.05), ("tasks", "tasks", 1), ("descriptors", "descriptors", 1))
    return [
        Row(f"connections, edge {what} after {TOTAL:,}", unit, late, f"itself after {WARM_UP:,}", early, target)
        for (what, unit, target), early, late in zip(measures, before, after, strict=True)
    ]
