"""Networks of real edge vaults and studio vaults, and shards to put in them."""

import contextlib
import itertools
import random
from typing import NamedTuple

from peerloom.datavault.edge import EdgeVault
from peerloom.datavault.keys import StudioKeys
from peerloom.datavault.mirror import StudioVault
from peerloom.datavault.policy import VaultPolicy
from peerloom.datavault.shard.envelope import _MARK, SHARD_FORMAT
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import encode
from peerloom.netflow.trust_store import TrustStore
from tests.support.networks import Keys, make_trust, open_network


class Shard(NamedTuple):
    data: bytes
    cid: bytes
    token: bytes


def make_shards(count, size=600, seed=0):
    """To a store, a shard is a header and noise."""
    rng = random.Random(seed)
    tokens = [rng.randbytes(32) for _ in range(count)]
    datas = [_MARK + bytes([SHARD_FORMAT]) + erasure_tag(token) + rng.randbytes(size) for token in tokens]
    return [Shard(data, cid_of(data), token) for data, token in zip(datas, tokens, strict=True)]


def datas(shards):
    return [shard.data for shard in shards]


def cids(shards):
    return [shard.cid for shard in shards]


def on_disk(folder, shard):
    """Whether any file under `folder` holds the shard's ciphertext."""
    return any(shard.data[-64:] in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def spoil(folder, shard):
    """Flip one bit of the shard in its pack."""
    for path in folder.rglob("*.pack"):
        content = bytearray(path.read_bytes())
        if (place := content.find(shard.data)) >= 0:
            content[place + len(shard.data) - 1] ^= 1
            path.write_bytes(content)
            return
    raise AssertionError("the shard is in no pack")


def studio_keys(keys):
    return StudioKeys(keys.member, keys.admission, keys.release, keys.data)


def lone_studio(folder, **policy):
    """What opens a store in a network with no edges: trust, keys and seams."""
    keys, seams = Keys.generate(random.Random(1)), Seams()
    trust = make_trust(keys, sections={"vault": encode(VaultPolicy(**policy))})
    return TrustStore(folder / "network.json", seams.disk, trust), studio_keys(keys), seams


class Vaults:
    def __init__(self, net, stack):
        self.net = net
        self.edge_vaults = []
        self.down = set()
        self._stack = stack
        self._numbers = itertools.count(1)

    def folder(self, place):
        return self.net.folder(self.net.edges[place]) / "vault"

    def keep(self, place, kind=EdgeVault, **options):
        peer = self.net.edges[place]
        edge_vault = self._stack.enter_context(contextlib.closing(kind(self.folder(place), peer, **options)))
        self.edge_vaults[place : place + 1] = [edge_vault]
        self.net.start_soon(peer, edge_vault.run)

    async def stop(self, *places):
        for place in places:
            await self.net.stop(self.net.edges[place])
            self.edge_vaults[place].close()
            self.down.add(place)

    async def start(self, *places, **options):
        for place in places:
            await self.net.restart(self.net.edges[place])
            self.keep(place, **options)
            self.down.discard(place)

    async def join(self, count=1):
        for peer in await self.net.add_edges(count):
            self.keep(self.net.edges.index(peer))

    def holders(self, cid):
        return [
            place
            for place, edge_vault in enumerate(self.edge_vaults)
            if place not in self.down and edge_vault.store.blobs.has(cid)
        ]

    def copies(self, shards):
        """The different numbers of copies that running edges have."""
        return {len(self.holders(shard.cid)) for shard in shards}

    def counted(self, name):
        return sum(peer.counters[name] for peer in self.net.edges)

    def studio(self, folder=None):
        """A studio's vault: by default, on a new machine."""
        peer = self.net.trainer
        folder = folder or self.net.folder(peer) / f"vault-{next(self._numbers)}"
        vault = StudioVault(folder, peer.trust_store, studio_keys(self.net.keys), peer.seams)
        return self._stack.enter_context(contextlib.closing(vault))


@contextlib.asynccontextmanager
async def open_vaults(folder, edges=3, *, memory=True, quotas=None, **policy):
    with contextlib.ExitStack() as stack:
        sections = {"vault": encode(VaultPolicy(**{"repair_grace_s": 30} | policy))}
        async with open_network(folder, edges, memory=memory, sections=sections) as net:
            vaults = Vaults(net, stack)
            for place in range(edges):
                vaults.keep(place, quota_bytes=(quotas or {}).get(place))
            yield vaults
            assert not vaults.counted("handler_crashed")
