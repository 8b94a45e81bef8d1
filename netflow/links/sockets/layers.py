"""What the sockets that wrap another socket have in common."""

import errno

from peerloom.netflow.links.sockets.transport import Socket

RECEIVE_BYTES = 2**16
HEAD_BYTES_MAX = 2**14  # Of an HTTP request or response, up to its empty line.
_HEAD_READS_MAX = 1024  # Each read has a cost, however little it brings.


def protocol_error(detail: str) -> OSError:
    return OSError(errno.EPROTO, detail)


class Layer:
    """A socket on top of `inner`. As it stands it changes nothing, except that `unread` is received first."""

    def __init__(self, inner: Socket, unread: bytes = b"") -> None:
        self.inner = inner
        self.remote_host = inner.remote_host
        self._unread = unread

    @property
    def sent_bytes(self) -> int:
        return self.inner.sent_bytes

    async def send_all(self, data: bytes | memoryview) -> None:
        await self.inner.send_all(data)

    async def receive_some(self, bytes_max: int) -> bytes:
        taken, self._unread = self._unread[:bytes_max], self._unread[bytes_max:]
        return taken or await self.inner.receive_some(bytes_max)

    def close(self) -> None:
        self.inner.close()


async def read_http_head(socket: Socket) -> tuple[bytes, Socket]:
    """The start line and headers of an HTTP message, and a socket that goes on from just after them."""
    received = b""
    for _ in range(_HEAD_READS_MAX):
        if not (chunk := await socket.receive_some(HEAD_BYTES_MAX - len(received))):
            raise protocol_error("the connection closed before the HTTP headers ended")
        received += chunk
        head, end, rest = received.partition(b"\r\n\r\n")
        if end:
            return head + end, Layer(socket, rest) if rest else socket
        if len(received) >= HEAD_BYTES_MAX:
            raise protocol_error(f"the HTTP headers are longer than {HEAD_BYTES_MAX} bytes")
    raise protocol_error("the HTTP headers came in too many pieces")


def http_status(head: bytes) -> int:
    version, _, rest = head.partition(b" ")
    if not version.startswith(b"HTTP/1.") or not rest[:3].isdigit():
        raise protocol_error("the answer is not HTTP")
    return int(rest[:3])
