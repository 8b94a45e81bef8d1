"""A client that shakes hands properly and then sends whatever a test likes, to a peer that the test started."""

import contextlib
import random

import trio

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.wire import decode
from peerloom.netflow.links.libp2p.handshake import Handshaker
from peerloom.netflow.links.libp2p.negotiation import confirm, offer
from peerloom.netflow.links.libp2p.upgrade import upgrade
from peerloom.netflow.links.libp2p.yamux import Muxer
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.links.sockets.buffered import Bandwidth, BufferedSocket
from peerloom.netflow.rpc.frames import FrameKind, Refusal, pack_head, read_head
from peerloom.netflow.signing import SigningKey

_rng = random.Random(1)


class RawClient:
    def __init__(self, session, key):
        self.session = session
        self.key = key
        self.inbound = []
        self.muxer = Muxer(session, True, self.inbound.append)
        self.reading = trio.CancelScope()  # Cancel it to fall silent, with the socket still open.
        self.ended = trio.Event()

    async def run(self):
        async def read():
            with self.reading:
                await self.muxer.run()

        try:
            with self.session.socket.scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(read)
                    await self.session.run_sender()
        except* PeerloomError:
            pass
        finally:
            self.session.socket.inner.close()
            self.muxer.abandon()
            self.ended.set()

    async def close(self):
        self.session.socket.close("closed by the test")
        await self.ended.wait()

    async def open(self, protocol):
        stream = self.muxer.open()
        await stream.write(offer(protocol))
        await confirm(stream, protocol)
        return stream

    async def ping(self):
        stream = await self.open("/ipfs/ping/1.0.0")
        await stream.write(bytes(32))
        assert await stream.read_exactly(32) == bytes(32)
        stream.end(cleanly=True)


async def connect(nursery, transport, target, key=None):
    """`target` has `key` and `addresses()`."""
    key = key or SigningKey.generate(_rng)
    socket = await transport.dial(parse_address(target.addresses()[0]))
    with contextlib.ExitStack() as stack:
        stack.callback(socket.close)
        session = await upgrade(BufferedSocket(socket, Bandwidth(Limits())), Handshaker(key, _rng), target.key)
        stack.pop_all()
    client = RawClient(session, key)
    nursery.start_soon(client.run)
    return client


def request(name, body, size=None):
    return pack_head(FrameKind.REQUEST, len(body) if size is None else size, name) + body


async def refusal(stream):
    head = await read_head(stream)
    assert head.kind == FrameKind.REFUSAL
    return decode(await stream.read_exactly(head.size), Refusal).reason
