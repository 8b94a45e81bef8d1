"""A real studio and edges on loopback, in a thread, since Playwright has the test's own."""

import contextlib
import functools
import queue
import threading

import trio

from peerloom.netflow.base.seams import Seams
from peerloom.netflow.invite import accept_invite
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.studio.local_network import _free_address
from tests.support.releasing import World


class LoopbackWorld(World):
    def seams(self, name, clock_error_s=0.0):
        return Seams()

    @property
    def network_file(self):
        return self.studio.home / "network.json"

    def do(self, function, *arguments, **options):
        """Call an async function in the network's thread."""
        return trio.from_thread.run(functools.partial(function, *arguments, **options), trio_token=self.token)

    def release(self, version, model="bot", **options):
        """The hash of what players get."""
        decision = self.do(self.submit, version, model, **options)
        assert decision.released, decision.reason
        return decision.version

    @contextlib.contextmanager
    def stopped(self, edges=None):
        edges = list(edges or self.edges)
        for edge in edges:
            self.do(edge.stop)
        yield
        for edge in edges:
            self.do(self.start_edge, edge.name)

    def episodes(self, stream):
        """All that the network holds of a stream."""

        async def read():
            async with self.studio.visit() as peer:
                await self.studio.vault.sync(peer)
            self.studio.catalog.refresh()
            return list(self.studio.catalog.episodes(stream, None))

        return self.do(read)


@contextlib.contextmanager
def loopback_world(folder, project, edges):
    started = queue.Queue()

    async def serve():
        async with trio.open_nursery() as nursery:
            world = LoopbackWorld(folder, nursery, 0, project, 0)
            world.token = trio.lowlevel.current_trio_token()
            names = [f"edge-{number + 1}" for number in range(edges)]
            for name in names:
                accept_invite(folder / name, world.studio.invite(name, "edge", [_free_address(world.studio)]))
            for name in names:
                TrustStore(folder / name / "network.json", Seams().disk, world.studio.trust_store.current)
                await world.start_edge(name)
            await world.start_trainer(daemon=False)
            started.put(world)
        world.studio.close()

    thread = threading.Thread(target=trio.run, args=(serve,), daemon=True)
    thread.start()
    world = started.get(timeout=120)
    try:
        yield world
    finally:
        trio.from_thread.run_sync(world.nursery.cancel_scope.cancel, trio_token=world.token)
        thread.join()
    assert not any(edge.peer.counters["handler_crashed"] for edge in world.edges)
