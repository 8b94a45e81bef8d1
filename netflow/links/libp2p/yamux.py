"""yamux, which carries many streams over one Noise session.

Each frame's header is checked before its data is read. A frame that breaks the protocol ends the connection, so a
peer can make us hold no more than the windows that it was granted. Nothing here blocks while it changes state.
"""

import struct
from collections.abc import Callable
from typing import NoReturn

from peerloom.netflow.base.errors import MalformedError, UnreachableError
from peerloom.netflow.links.libp2p.noise import SMALL_BYTES, NoiseSession
from peerloom.netflow.links.libp2p.stream import (
    ACK,
    DATA,
    FIRST_WINDOW_BYTES,
    GO_AWAY,
    PING,
    RST,
    SYN,
    WINDOW_UPDATE,
    YamuxStream,
)

PROTOCOL = "/yamux/1.0.0"
PROBE_S = 10.0  # A peer that sends nothing for this long after a ping is gone.
_HEADER = struct.Struct("!BBHII")  # Version, type, flags, stream number and length.
_FRAME_BYTES_MAX = 16 * 2**20  # The largest window of py-libp2p and go-libp2p.
_STREAM_COST_FRAMES = 5  # A new stream costs about as much as five small frames.
_DISCARD_BYTES = 2**16


class Muxer:
    def __init__(self, session: NoiseSession, is_dialer: bool, on_stream: Callable[[YamuxStream], None]) -> None:
        self.session = session
        self.is_closed = False
        self.streams: dict[int, YamuxStream] = {}  # Each stays until its owner ends it.
        self._on_stream = on_stream
        self._next_number = 1 if is_dialer else 2

    async def run(self) -> NoReturn:
        """Dispatch frames until the connection fails."""
        while True:
            await self._dispatch(*_HEADER.unpack(await self.session.read_exactly(_HEADER.size)))

    def abandon(self) -> None:
        """The connection is over: fail every stream."""
        self.is_closed = True
        for stream in list(self.streams.values()):
            stream.is_broken = True
            stream.end()
        self.session.drained.unpark_all()

    def open(self) -> YamuxStream:
        if self.is_closed:
            raise UnreachableError(self.session.socket.reason)
        number = self._next_number
        self._next_number += 2
        self.streams[number] = YamuxStream(self, number)
        self.send_frame(WINDOW_UPDATE, SYN, number, 0)
        return self.streams[number]

    def send_frame(self, kind: int, flags: int, number: int, length: int, data: bytes | memoryview = b"") -> None:
        self.session.send(_HEADER.pack(0, kind, flags, number, length) + data)

    def probe(self) -> None:
        """Ping, and close unless the peer sends something soon."""
        if not self.session.socket.is_expecting and not self.is_closed:
            self.session.socket.expect_bytes(PROBE_S)
            self.send_frame(PING, SYN, 0, 0)

    async def _dispatch(self, version: int, kind: int, flags: int, number: int, length: int) -> None:
        size = length if kind == DATA else 0
        opens = kind <= WINDOW_UPDATE and bool(flags & SYN)
        if size < SMALL_BYTES or opens:
            await self.session.throttle(_STREAM_COST_FRAMES if opens else 1)
        if version != 0 or kind > GO_AWAY or size > _FRAME_BYTES_MAX:
            raise MalformedError("a yamux header is not valid")
        if kind == GO_AWAY:
            raise UnreachableError("the peer closed the connection")
        if kind == PING:
            if flags & SYN:
                self.send_frame(PING, ACK, 0, length)
            return
        stream = self.streams.get(number)
        if opens and (stream is not None or number == 0 or number % 2 == self._next_number % 2):
            raise MalformedError("the peer opened a stream under a number that is not its to use")
        if stream is not None and size and not stream.takes(size):
            stream.end()
            stream = None
        if stream is None and not opens:
            for start in range(0, size, _DISCARD_BYTES):
                await self.session.read_exactly(min(_DISCARD_BYTES, size - start))
            return
        if size > (FIRST_WINDOW_BYTES if stream is None else stream.receive_window):
            raise MalformedError("the peer sent more than its window")
        data = await self.session.read_exactly(size) if size else b""
        if stream is None:
            stream = self.streams[number] = YamuxStream(self, number)
        stream.receive(data, flags, granted=length - size)
        if opens:
            if not flags & RST:
                self.send_frame(WINDOW_UPDATE, ACK, number, 0)
            self._on_stream(stream)
