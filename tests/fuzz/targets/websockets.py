"""HTTP and WebSocket bytes: those that an edge receives, and those that a device gets from a server or a proxy."""

import functools

import trio
from wsproto import ConnectionType

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.links.gate import ConnectionGate
from peerloom.netflow.links.libp2p.negotiation import offer
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.links.sockets.proxy import HttpProxy
from peerloom.netflow.links.sockets.websocket import WebSocket, open_websocket
from tests.fuzz.target import TARGETS, Target, target, text
from tests.fuzz.targets.connections import live_edge
from tests.netflow.libp2p.test_hostile_bytes import feed
from tests.netflow.links.test_websockets import REQUEST, frame

ADDRESS = parse_address("ws://edge.test")
FRAMES = (
    frame(0x89, b"ping")
    + frame(0x02, offer("/noise"))
    + frame(0x80, b"\x00\x20" + bytes(range(32)))
    + frame(0x88, b"\x03\xe8")
)


def _to_an_edge(before, seeds, net, _):
    return lambda data: feed(net, "socket", before + data), seeds


_HEADERS = b"X-Forwarded-For: 203.0.113.5\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n"
for _name, _before, _seed in [("request", b"", REQUEST + _HEADERS + FRAMES), ("frames", REQUEST + b"\r\n", FRAMES)]:
    TARGETS[f"websocket_{_name}"] = functools.partial(
        live_edge, prepare=functools.partial(_to_an_edge, _before, [_seed])
    )


class Recorded:
    """A socket whose other end sends `data`, and closes."""

    remote_host = "192.0.2.1"

    def __init__(self, data):
        self._data = data

    async def send_all(self, data):
        pass

    async def receive_some(self, bytes_max):
        taken, self._data = self._data[:bytes_max], self._data[bytes_max:]
        return taken


@target
def websocket_server(_):
    async def read(data):
        socket = await HttpProxy.parse("proxy.test:1").tunnel(Recorded(data), ADDRESS)
        try:
            socket = await open_websocket(socket, ADDRESS)
        except OSError as error:  # A recorded answer cannot match the random key, so go on as if it had.
            if "handshake is not valid" not in str(error):
                raise
        websocket = WebSocket(socket, ConnectionType.CLIENT)
        while await websocket.receive_some(100):
            pass

    tunnel = b"HTTP/1.0 200 Connection established\r\nVia: 1.1 proxy\r\n\r\n"
    answer = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: a\r\n\r\n"
    yield Target(
        functools.partial(trio.run, read),
        [tunnel + answer + b"\x89\x01a\x02\x02hi\x80\x7e\x00\x80" + bytes(128)],
        OSError,
    )


@target
def proxy_url(_):
    yield Target(
        lambda data: HttpProxy.parse(text(data)), [b"http://me:p%40ss@proxy.test:3128/", b"[::1]:80"], UsageError
    )


@target
def forwarded_for(_):
    gate = ConnectionGate(Limits(), b"secret", ["10.0.0.0/8"])
    yield Target(lambda data: gate.source("10.0.0.1", data.decode("latin-1").split(",")), [b"[::1%a]:80,10.0.0.2"], ())
