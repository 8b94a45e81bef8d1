"""Anonymous clients that misbehave towards a simulated edge, from an address of their own."""

import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
import trio

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import PUT, Put
from peerloom.datavault.shard.envelope import SHARD_FORMAT
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.methods import Empty, Method
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.releases.protocol import FOLLOW, PAYLOAD, PULL
from peerloom.simnet.faults.accidents import only
from peerloom.simnet.transport import Machine, SimSeams
from peerloom.simnet.world.disk import SimDisk
from peerloom.simnet.world.edge import SimEdge
from peerloom.simnet.world.host import Host
from peerloom.simnet.world.network import Network

Attack = Callable[[Peer, Machine, SimEdge, random.Random], Awaitable[None]]

_JUNK_BYTES = 2**15


@contextlib.asynccontextmanager
async def pestering(attack: Attack, net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """`amount` is how many connections the stranger uses. When dropped, it comes back under a new identity."""
    edge = only(SimEdge, host)
    machine = net.machine(f"stranger-{len(net.internet.machines)}", net.scenario.game_mbit, behind_nat=True)
    trust_store = TrustStore(net.site.folder / f"{machine.name}.json", SimDisk(), net.shipped)

    async def pester(rng: random.Random) -> None:
        while True:
            seams = SimSeams(rng.randbytes(16), machine)
            seams.disk = SimDisk()
            with contextlib.suppress(PeerloomError, OSError):
                async with Peer(trust_store, seams).running() as peer:
                    await attack(peer, machine, edge, rng)
            await trio.sleep(0.2)

    async with trio.open_nursery() as nursery:
        for _ in range(round(amount or 2)):
            nursery.start_soon(pester, random.Random(net.rng.randbytes(16)))
        yield
        nursery.cancel_scope.cancel()


async def flood(peer: Peer, machine: Machine, edge: SimEdge, rng: random.Random) -> None:
    """Uploads that look like shards, each as soon as the last is answered."""
    while True:
        junk = b"PLS" + bytes([SHARD_FORMAT]) + rng.randbytes(_JUNK_BYTES)
        await peer.call(edge.key, PUT, Put(BlobKind.SHARD, (junk,)))


async def malformed(peer: Peer, machine: Machine, edge: SimEdge, rng: random.Random) -> None:
    """Noise in place of a handshake, then real requests with bytes changed, cut or added."""
    with contextlib.closing(await machine.dial(parse_address(edge.machine.address()))) as socket:
        await socket.send_all(
            rng.choice([b"", b"\x13/multistream/1.0.0\n\x07/noise\n"]) + rng.randbytes(rng.randrange(300))
        )
        await trio.sleep(0.1)
    for _ in range(12):
        body = bytearray(
            msgspec.msgpack.encode(Put(rng.choice(list(BlobKind)), (rng.randbytes(rng.randrange(1, 99)),)))
        )
        start = rng.randrange(len(body))
        body[start : start + rng.randrange(4)] = rng.randbytes(rng.randrange(4))
        name = rng.choice([PUT.name, PULL.name, PAYLOAD.name, FOLLOW.name, "no/such/method"])
        unchecked: Method[Any, Empty] = Method(name, Empty, Empty)
        with contextlib.suppress(PeerloomError), trio.move_on_after(2):
            await peer.call(edge.key, unchecked, msgspec.Raw(bytes(body)))
