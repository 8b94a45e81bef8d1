"""Our peer and a stock py-libp2p host behind one interface, so that one test can be put to both."""

import contextlib
import socket

import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.io.utils import read_exactly
from libp2p.peer.peerinfo import PeerInfo
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pubsub import Pubsub
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Member
from peerloom.netflow.links.libp2p.gossipsub.identity import peer_id
from peerloom.netflow.links.libp2p.gossipsub.router import PROTOCOL as GOSSIP
from peerloom.netflow.links.libp2p.negotiation import offer
from tests.netflow.services import NEWS, Note


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"/ip4/127.0.0.1/tcp/{probe.getsockname()[1]}"


def admit(net, key, addresses=(), role="trainer"):
    others = [member for member in net.trust.charter.members if member.key != key]
    net.update(members=[*others, Member(key.hex()[:8], role, key, tuple(addresses))])


class Host:
    def __init__(self, net, key):
        self._net = net
        self._key = key
        self.key = key.public
        self.heard = []


class Ours(Host):
    async def start(self, address="/ip4/127.0.0.1/tcp/0"):
        admit(self._net, self.key)
        self.peer = await self._net.start(self.key.hex()[:8], key=self._key, listen=[address], trust=self._net.trust)
        self.addresses = self.peer.addresses
        self.is_connected = self.peer.is_connected
        self.peer.subscribe(NEWS, self._hear)
        return self

    async def _hear(self, _, note):
        self.heard.append(note.data)
        if note.data == b"raise":
            raise ValueError("a handler's bug")

    async def stop(self):
        await self._net.stop(self.peer)

    def learn(self, key, addresses):
        admit(self._net, key, addresses)

    async def dial(self, key, addresses):
        self.learn(key, addresses)
        await self.peer._manager.connect(key)

    async def hang_up(self, key):
        self.peer._manager.best_connection(key).close("closed by the test")

    def handle(self, protocol, handler):
        async def serve(_, stream):
            await handler(stream.read_exactly, stream.write)

        self.peer._manager.protocols[protocol] = serve

    async def open_stream(self, key, protocol):
        await self.peer._manager.best_connection(key).muxer.open().write(offer(protocol))

    def has_mesh(self):
        return self.peer.status()["mesh"][NEWS.name] > 0

    async def publish(self, data):
        await self.peer.gossip(NEWS, Note(data))


class Stock(Host):
    async def start(self, address="/ip4/127.0.0.1/tcp/0"):
        admit(self._net, self.key)
        self._scope, self._stopped = trio.CancelScope(), trio.Event()
        await self._net.nursery.start(self._run, address)
        return self

    async def _run(self, address, task_status):
        self.host = new_host(key_pair=create_new_key_pair(self._key.seed))
        self.router = GossipSub([GOSSIP], 6, 4, 12)
        self.pubsub = Pubsub(self.host, self.router)
        self.pubsub.set_topic_validator(NEWS.name, self._validate, False)
        with self._scope, contextlib.suppress(Exception):  # A host that dies is what several tests look for.
            async with (
                self.host.run([Multiaddr(address)]),
                background_trio_service(self.pubsub),
                background_trio_service(self.router),
            ):
                await self.pubsub.wait_until_ready()
                subscription = await self.pubsub.subscribe(NEWS.name)
                task_status.started()
                async for message in subscription:
                    if message.from_id != self.host.get_id().to_bytes():
                        self.heard.append(decode(message.data, Note).data)
        self._stopped.set()

    def _validate(self, _, message):
        if message.data == encode(Note(b"raise")) and message.from_id != self.host.get_id().to_bytes():
            raise ValueError("a validator's bug")
        return True

    async def stop(self):
        self._scope.cancel()
        await self._stopped.wait()

    def addresses(self):
        return [str(address).split("/p2p/")[0] for address in self.host.get_addrs()]

    def is_connected(self, key):
        return peer_id(key) in self.host.get_connected_peers()

    def learn(self, key, addresses):
        self.host.get_peerstore().add_addrs(peer_id(key), [Multiaddr(address) for address in addresses], 3600)

    async def dial(self, key, addresses):
        await self.host.connect(PeerInfo(peer_id(key), [Multiaddr(address) for address in addresses]))

    async def hang_up(self, key):
        await self.host.disconnect(peer_id(key))

    def handle(self, protocol, handler):
        async def serve(stream):
            await handler(lambda size: read_exactly(stream, size), stream.write)

        self.host.set_stream_handler(protocol, serve)

    async def open_stream(self, key, protocol):
        await self.host.get_network().new_stream(peer_id(key))

    def has_mesh(self):
        return bool(self.router.mesh.get(NEWS.name))

    async def publish(self, data):
        await self.pubsub.publish(NEWS.name, encode(Note(data)))
