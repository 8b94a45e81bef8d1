"""Real networks for tests: on loopback, or in memory under trio's mock clock (the `autojump_clock` fixture).

async with open_network(tmp_path, edges=3, memory=True) as net:
    net.edges[0].serve(PUT, handler)
    micro = await net.micro()
"""

import contextlib
import itertools
import random
from typing import NamedTuple

import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace

from peerloom.netflow.base.errors import first_cause
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import encode
from peerloom.netflow.charter import Charter, Member, Root, Trust, network_id, sign_bundle
from peerloom.netflow.peer import Peer
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore
from peerloom.simnet.transport import Internet, SimSeams


class Keys(NamedTuple):
    """Has the attributes of StudioKeys, and the root key."""

    root: SigningKey
    admission: SigningKey
    release: SigningKey
    member: SigningKey  # The trainer's.
    data: list[bytes]

    @classmethod
    def generate(cls, rng):
        return cls(*(SigningKey.generate(rng) for _ in range(4)), [rng.randbytes(32)])


def make_root(keys, number=1):
    data_key = X25519PrivateKey.from_private_bytes(keys.data[-1]).public_key().public_bytes_raw()
    return Root(number, keys.root.public, keys.admission.public, keys.release.public, data_key)


def make_trust(keys, members=(), sections=None):
    """The first charter of a network."""
    root = make_root(keys)
    roots = [keys.root.sign("root", network_id(root), encode(root))]
    return Trust.verified(sign_bundle(roots, Charter(1, 1, "test", tuple(members), sections or {}), keys.admission))


async def until(condition, timeout_s=120):
    """Wait for `condition()` to be true, and return its value."""
    pause_s = 0.005
    with trio.fail_after(timeout_s):
        while not (value := condition()):
            await trio.sleep(pause_s)
            pause_s = min(pause_s * 1.2, max(0.05, timeout_s / 1000))
    return value


class _Running(NamedTuple):
    name: str
    options: dict
    nursery: trio.Nursery
    stopped: trio.Event


class Network:
    def __init__(self, folder, nursery, memory, seed, sections, limits, machine):
        self.nursery = nursery
        self.internet = Internet(seed) if memory else None
        self.edges = []
        self.trainer = None
        self._folder = folder
        self._rng = random.Random(seed)
        self._limits = limits
        self._machine = machine
        self._running = {}
        self._numbers = itertools.count(1)
        self.keys = Keys.generate(self._rng)
        self.trust = make_trust(self.keys, [Member("studio", "trainer", self.keys.member.public)], sections)

    def folder(self, peer):
        """The peer's home, which outlives a restart."""
        return self._folder / self._running[peer].name

    def machine(self, peer):
        return self.internet.machines[self._running[peer].name]

    def signing_key(self, peer):
        return self._running[peer].options["key"]

    def start_soon(self, peer, function, *arguments):
        """Run something, such as a keeper, until `peer` is stopped."""
        self._running[peer].nursery.start_soon(function, *arguments)

    async def start(self, name, *, trust=None, machine=None, **options):
        """Start a peer in the home of this name. `options` go to Peer, and `machine` to Internet.machine."""
        seams = Seams()
        if self.internet:
            settings = self._machine | (machine or {})
            transport = self.internet.machines.get(name) or self.internet.machine(name, **settings)
            seams = SimSeams(self._rng.randbytes(16), transport)
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        path = self._folder / name / "network.json"
        store = TrustStore(path, seams.disk, trust or (None if path.exists() else self.trust))
        peer = Peer(store, seams, **{"limits": self._limits} | options)

        async def run(task_status):
            stopped = trio.Event()
            try:
                async with trio.open_nursery() as nursery:
                    await nursery.start(peer.run)
                    self._running[peer] = _Running(name, options, nursery, stopped)
                    task_status.started()
            finally:
                stopped.set()

        try:
            await self.nursery.start(run)
        except ExceptionGroup as errors:
            raise first_cause(errors) from None
        return peer

    async def micro(self, name=None, **options):
        return await self.start(name or f"micro-{next(self._numbers)}", **options)

    async def visitor(self):
        """A peer that acts for the studio, as a command does."""
        return await self.start(f"visitor-{next(self._numbers)}", vouch=self.keys.member)

    async def add_edges(self, count=1, *, listed=True, **options):
        """Start and admit edges. Unless `listed`, the charter has no address for them."""
        added, members = [], list(self.trust.charter.members)
        for _ in range(count):
            name, key = f"edge-{len(self.edges) + 1}", SigningKey.generate(self._rng)
            listen = ["0.0.0.0:4001" if self.internet else "127.0.0.1:0"]
            peer = await self.start(name, **{"key": key, "listen": listen} | options)
            members.append(Member(name, "edge", key.public, tuple(peer.addresses()) if listed else ()))
            self.edges.append(peer)
            added.append(peer)
        self.update(members=members)
        return added

    def update(self, *, sections=None, members=None, tell=None):
        """Sign the next charter, and hand it to the peers in `tell`: by default, all that run."""
        old = self.trust.charter
        members = old.members if members is None else tuple(members)
        charter = replace(old, number=old.number + 1, members=members, sections=old.sections | (sections or {}))
        return self._adopt(sign_bundle(self.trust.bundle.roots, charter, self.keys.admission), tell)

    def revoke(self, peer, *, tell=None):
        return self.update(members=[m for m in self.trust.charter.members if m.key != peer.key], tell=tell)

    def rotate(self, *, tell=None, **new_keys):
        """Sign the next root, with keys such as `release=SigningKey(...)` or `data=[old, new]`."""
        signer, self.keys = self.keys.root, self.keys._replace(**new_keys)
        root = make_root(self.keys, self.trust.root.number + 1)
        roots = [*self.trust.bundle.roots, signer.sign("root", self.trust.network, encode(root))]
        charter = replace(self.trust.charter, root_number=root.number)
        return self._adopt(sign_bundle(roots, charter, self.keys.admission), tell)

    def _adopt(self, bundle, tell):
        self.trust = Trust.verified(bundle)
        for peer in self._alive() if tell is None else tell:
            peer.trust_store.offer(bundle)
        return self.trust

    def _alive(self):
        return [peer for peer, running in self._running.items() if not running.stopped.is_set()]

    async def connected(self):
        """Wait until every running member has a connection to every running edge, and the other way round."""
        members = [peer for peer in self._alive() if self.trust.member(peer.key)]
        pairs = [(a, b) for a in members for b in members if a is not b and (a in self.edges or b in self.edges)]
        await until(lambda: all(a.is_connected(b.key) for a, b in pairs))

    async def stop(self, peer):
        running = self._running[peer]
        running.nursery.cancel_scope.cancel()
        await running.stopped.wait()

    async def restart(self, peer, **options):
        """A new Peer with the same home, key and address. It takes the old one's place in `edges` or `trainer`."""
        await self.stop(peer)
        name, before, _, _ = self._running[peer]
        same_address = {"listen": peer.addresses()} if "listen" in before else {}
        new = await self.start(name, **before | same_address | options)
        self.edges[:] = [new if edge is peer else edge for edge in self.edges]
        self.trainer = new if self.trainer is peer else self.trainer
        return new


@contextlib.asynccontextmanager
async def open_network(folder, edges=3, *, memory=False, trainer=True, sections=None, limits=None, seed=0, **machine):
    """A connected network. `machine` holds defaults for in-memory machines, such as `latency_s`."""
    failure = None
    async with trio.open_nursery() as nursery:
        network = Network(folder, nursery, memory, seed, sections, limits or Limits(), machine)
        await network.add_edges(edges)
        if trainer:
            network.trainer = await network.start("studio", key=network.keys.member)
        await network.connected()
        try:
            yield network
        except Exception as error:  # Raised below, so that a test sees it outside an exception group.
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
