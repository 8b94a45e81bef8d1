"""A real studio, edges and followers in memory, and small models to release to them. Needs a mock clock."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import trio
from msgspec.structs import replace

from peerloom.netflow.invite import accept_invite
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore, read_network_file
from peerloom.node.edge.role import Edge
from peerloom.node.models import read_assignments
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.format import sign
from peerloom.node.sidecar.releases.follower import Follower
from peerloom.node.studio import create_network
from peerloom.simnet.transport import Internet, SimSeams
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.export.onnx_files import from_model
from peerloom.trainer.registry import Registry
from peerloom.trainer.registry.signer import release_in
from tests.support.networks import until

PROJECT = """
name = "releases"
[streams.play.fields]
x = { dtype = "float32" }
[streams.play.outcome]
won = { dtype = "bool" }
[models.judged]
stream = "play"
rollout = { metric = "won" }
"""


def linear_onnx(weight, name="x"):
    """y = x @ weight"""
    ports = zip((name, "y"), weight.shape, strict=True)
    x, y = (onnx.helper.make_tensor_value_info(port, onnx.TensorProto.FLOAT, ["n", size]) for port, size in ports)
    nodes = [onnx.helper.make_node("MatMul", [name, "w"], ["y"])]
    graph = onnx.helper.make_graph(nodes, "linear", [x], [y], [onnx.numpy_helper.from_array(weight, "w")])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)


def weight(seed, size=16, changed_rows=1):
    """Weights of one size differ only in their first rows, so their diffs are small."""
    values = np.random.default_rng(size).normal(size=(size, size)).astype(np.float32)
    values[:changed_rows] = np.random.default_rng([seed, 1]).normal(size=(changed_rows, size))
    return values


def linear(seed, size=16, name="x", changed_rows=1):
    return with_probes(from_model(linear_onnx(weight(seed, size, changed_rows), name), {}))[0]


@dataclass
class Running:
    """An edge, a device or the trainer. `part` is its Edge, Follower or Registry."""

    name: str
    home: Any
    peer: Peer
    part: Any
    scope: trio.CancelScope
    stopped: trio.Event

    async def stop(self):
        self.scope.cancel()
        await self.stopped.wait()

    def assignment(self, model="bot"):
        return read_assignments(self.home / "models").get(model)

    def runs(self, version, model="bot"):
        return (assignment := self.assignment(model)) is not None and assignment.version == version

    async def comes_to_run(self, version, model="bot", timeout_s=300):
        await until(lambda: self.runs(version, model), timeout_s)


class World:
    def __init__(self, folder, nursery, seed, project, latency_s):
        self.folder, self.nursery = folder, nursery
        self.internet = Internet(seed)
        self.edges = []
        self._seed, self._latency_s = seed, latency_s
        self._numbers = itertools.count(1)
        (folder / "peerloom.toml").write_text(project)
        self.studio = create_network(folder / "peerloom.toml", folder / "studio", self.seams("studio"))
        self.trainer = None

    @property
    def registry(self):
        return self.trainer.part

    def machine(self, name, bytes_per_s=12.5e6):
        """100 Mbit unless told otherwise."""
        known = self.internet.machines.get(name)
        return known or self.internet.machine(name, latency_s=self._latency_s, bytes_per_s=bytes_per_s)

    def seams(self, name, clock_error_s=0.0):
        return SimSeams(f"{self._seed}/{next(self._numbers)}", self.machine(name), clock_error_s)

    async def host(self, name, home, peer, part, first, *others):
        running = Running(name, home, peer, part, trio.CancelScope(), trio.Event())

        async def run(task_status):
            try:
                with running.scope:
                    async with trio.open_nursery() as nursery:
                        await nursery.start(first)
                        for other in others:
                            nursery.start_soon(other)
                        task_status.started()
            finally:
                if hasattr(part, "close"):
                    part.close()
                running.stopped.set()

        await self.nursery.start(run)
        return running

    async def start_edge(self, name):
        edge = Edge(self.folder / name, self.seams(name))
        running = await self.host(name, self.folder / name, edge.peer, edge, edge.run)
        self.edges = sorted([each for each in self.edges if each.name != name] + [running], key=lambda each: each.name)
        return running

    async def start_trainer(self, *, daemon=True):
        """Without `daemon` it acts as a command does: no heartbeats, and nothing in the background."""
        studio = self.studio
        peer = Peer(studio.trust_store, studio.seams, **{"key" if daemon else "vouch": studio.keys.member})
        registry = Registry(studio)
        loops = (lambda: registry.run(peer), lambda: studio.vault.follow(peer)) if daemon else ()
        self.trainer = await self.host("studio", studio.home, peer, registry, peer.run, *loops)

    def micro_peer(self, name, clock_error_s=0.0):
        self.machine(name, bytes_per_s=2.5e6)
        home, seams = self.folder / name, self.seams(name, clock_error_s)
        home.mkdir(exist_ok=True)
        shipped = None if (home / "network.json").exists() else read_network_file(self.studio.home / "network.json")
        return Peer(TrustStore(home / "network.json", seams.disk, shipped), seams)

    async def device(self, name=None, *, clock_error_s=0.0, on_change=lambda: None):
        name = name or f"device-{next(self._numbers)}"
        peer = self.micro_peer(name, clock_error_s)
        follower = Follower(self.folder / name / "models", peer, on_change)
        return await self.host(name, self.folder / name, peer, follower, peer.run, follower.run)

    async def edge_of(self, device):
        name = await until(lambda: device.part.status()["edge"])
        return next(edge for edge in self.edges if edge.name == name)

    async def submit(self, version, model="bot", terms=None, judge=None, **facts):
        return await self.registry.submit(self.trainer.peer, model, Candidate(version, **facts), judge, terms)

    async def order(self, verb, *arguments, **options):
        return await getattr(self.registry, verb)(self.trainer.peer, *arguments, **options)

    def envelope(self, model="bot"):
        return self.registry._signer.history.heads()[model].envelope

    def signed(self, key=None, model="bot", **changes):
        """The newest release with some fields changed, signed by `key` or else by the real release key."""
        release = replace(release_in(self.envelope(model)), **changes)
        return sign(release, key or self.studio.keys.release, self.studio.trust_store.current.network)

    def cut(self, one, others):
        self.internet.partition([self.machine(one.name)], [self.machine(other.name) for other in others])


@contextlib.asynccontextmanager
async def open_world(folder, edges=2, *, daemon=True, seed=0, project=PROJECT, latency_s=0.0125):
    failure = None
    async with trio.open_nursery() as nursery:
        world = World(folder, nursery, seed, project, latency_s)
        names = [f"edge-{number + 1}" for number in range(edges)]
        for name in names:
            invite = world.studio.invite(name, "edge", [f"/ip4/{world.machine(name).host}/tcp/4001"])
            accept_invite(folder / name, invite)
        for name in names:
            TrustStore(folder / name / "network.json", world.studio.seams.disk, world.studio.trust_store.current)
            await world.start_edge(name)
        await world.start_trainer(daemon=daemon)
        await trio.sleep(3)  # Virtual seconds, in which the edges connect and form their mesh.
        try:
            yield world
        except Exception as error:  # Raised below, so that a test sees it outside an exception group.
            failure = error
        nursery.cancel_scope.cancel()
    world.studio.close()
    if failure is not None:
        raise failure
    assert not any(edge.peer.counters["handler_crashed"] for edge in world.edges)
