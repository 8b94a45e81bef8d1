"""WebSockets as a byte stream, as libp2p uses them: binary messages, whose boundaries mean nothing.

A frame is passed on as its bytes arrive, so the length that it declares costs no memory. No extension is agreed, so
nothing is decompressed. The caller sets the deadline for a handshake.
"""

from collections.abc import Callable, Iterator

import trio
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import Connection
from wsproto.utilities import ProtocolError

from peerloom.netflow.links.sockets.address import Address
from peerloom.netflow.links.sockets.layers import RECEIVE_BYTES, Layer, http_status, protocol_error, read_http_head
from peerloom.netflow.links.sockets.transport import Socket

_MESSAGE_BYTES = 2**17  # The most that we send in one message. Some proxies refuse large ones.
_SMALL_BYTES = 256
_EXPLANATION = b"This is a Peerloom edge. It answers WebSocket requests only.\n"
_REFUSAL = (
    b"HTTP/1.1 426 Upgrade Required\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    b"Connection: upgrade, close\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s"
) % (len(_EXPLANATION), _EXPLANATION)


class WebSocket(Layer):
    def __init__(self, inner: Socket, side: ConnectionType) -> None:
        super().__init__(inner)
        self.small_frame_delay_s: Callable[[], float] = lambda: 0.0  # Called for each, to slow a flood of them.
        self._connection = Connection(side)
        self._events: Iterator[events.Event] = iter(())
        self._sending = trio.StrictFIFOLock()  # The receiving task sends too, to answer pings.

    async def send_all(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _MESSAGE_BYTES):
            await self._send(events.BytesMessage(bytes(data[start : start + _MESSAGE_BYTES])))

    async def _send(self, event: events.Event) -> None:
        async with self._sending:
            try:
                frame = self._connection.send(event)
            except ProtocolError:
                raise protocol_error("the WebSocket is closed") from None
            await self.inner.send_all(frame)

    async def receive_some(self, bytes_max: int) -> bytes:
        while not self._unread:
            match next(self._events, None):
                case None:
                    if not (chunk := await self.inner.receive_some(min(bytes_max, RECEIVE_BYTES))):
                        return b""
                    self._connection.receive_data(chunk)
                    self._events = self._connection.events()
                    continue
                case events.BytesMessage(data=data):
                    self._unread = bytes(data)
                case events.Ping() as ping:
                    await self._send(ping.response())
                case events.CloseConnection() as close:  # Also how wsproto reports a frame that is not valid.
                    await self._send(close.response())
                    raise protocol_error(f"the WebSocket was closed with code {int(close.code)}")
                case events.TextMessage():
                    raise protocol_error("the WebSocket carried text")
            if len(self._unread) < _SMALL_BYTES:
                await trio.sleep(self.small_frame_delay_s())
        return await super().receive_some(bytes_max)


async def accept_websocket(socket: Socket) -> tuple[WebSocket, list[str]]:
    """Answer a request for any path, from any origin. Also returns the entries of X-Forwarded-For, unchecked."""
    head, socket = await read_http_head(socket)
    handshake = WSConnection(ConnectionType.SERVER)
    try:
        handshake.receive_data(head)
        if not isinstance(request := next(handshake.events(), None), events.Request):
            raise ValueError("the request is incomplete")
        answer = handshake.send(events.AcceptConnection())
    except (ProtocolError, ValueError) as error:  # wsproto lets out the UnicodeError of a header that is not ASCII.
        await socket.send_all(_REFUSAL)
        raise protocol_error("the request is not for a WebSocket") from error
    await socket.send_all(answer)
    values = [value.decode("latin-1") for name, value in request.extra_headers if name == b"x-forwarded-for"]
    return WebSocket(socket, ConnectionType.SERVER), [entry.strip() for value in values for entry in value.split(",")]


async def open_websocket(socket: Socket, address: Address) -> WebSocket:
    handshake = WSConnection(ConnectionType.CLIENT)
    host = address.authority.removesuffix(":443" if address.scheme == "wss" else ":80")
    await socket.send_all(handshake.send(events.Request(host, f"/{address.path}")))
    head, socket = await read_http_head(socket)
    if (status := http_status(head)) != 101:
        raise protocol_error(f"the server answered a WebSocket request with HTTP status {status}")
    try:
        handshake.receive_data(head)
    except (ProtocolError, ValueError) as error:
        raise protocol_error("the server's WebSocket handshake is not valid") from error
    return WebSocket(socket, ConnectionType.CLIENT)
