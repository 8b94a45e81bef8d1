"""libp2p's yamux dispatcher, behind a guard that sees each frame's header first.

The stock dispatcher buffers whatever arrives and accepts any number of streams. The guard ends the connection on a
frame that breaks the protocol, and refuses streams past the limit. Nothing here blocks while it changes state, so
the stock locks, each a trip through the scheduler, are replaced by ones that do nothing.
"""

import contextlib
import struct
from collections.abc import Callable
from typing import Any, NoReturn, cast

import trio
from libp2p.stream_muxer.yamux import yamux as stock

from peerloom.netflow.base.errors import MalformedError, PeerloomError, UnreachableError
from peerloom.netflow.links.libp2p.identity import peer_id
from peerloom.netflow.links.libp2p.noise import SMALL_BYTES, NoiseSession
from peerloom.netflow.links.libp2p.stream import YamuxStream

PROTOCOL = stock.PROTOCOL_ID
PROBE_S = 10.0  # A peer that sends nothing for this long after a ping is gone.
_HEADER = struct.Struct(stock.YAMUX_HEADER_FORMAT)
_NO_LOCK: Any = contextlib.nullcontext()
_STREAM_CHORES = 5  # A new stream costs about as much as five small frames.
_DISCARD_BYTES = 2**16


class _Guard:
    """What the dispatcher takes for its connection, and for its queue of new streams."""

    def __init__(self, muxer: "Muxer") -> None:
        self.read = muxer.next_header
        self.send = muxer.accept


class Muxer(stock.Yamux):
    def __init__(self, channel: NoiseSession, is_dialer: bool, on_stream: Callable[[YamuxStream], None]) -> None:
        guard = cast(Any, _Guard(self))
        super().__init__(guard, peer_id(channel.remote_key), is_dialer)
        self.new_stream_send_channel = guard
        self.streams_lock = _NO_LOCK
        self.channel = channel
        self.is_over = False
        self._on_stream = on_stream
        self._open: dict[int, YamuxStream] = {}
        self._touched: YamuxStream | None = None
        self._failure: PeerloomError = UnreachableError("the connection failed")
        self._dispatching = trio.CancelScope()

    async def run(self) -> NoReturn:
        """Dispatch frames until the connection fails."""
        with self._dispatching:
            await self.handle_incoming()
        raise self._failure

    def abandon(self) -> None:
        """The connection is over: fail every stream."""
        self.is_over = True
        for stream in list(self._open.values()):
            stream.state.reset_received = True
            stream.end()
        self.channel.room.unpark_all()

    def open(self) -> YamuxStream:
        if self.is_over:
            raise UnreachableError(self.channel.line.reason)
        number = self.next_stream_id
        self.next_stream_id += 2
        self.streams[number] = stock.YamuxStream(number, self, True)
        self.stream_buffers[number] = bytearray()
        self.stream_events[number] = trio.Event()
        self.send_frame(stock.TYPE_WINDOW_UPDATE, stock.FLAG_SYN, number, 0)
        return self._adopt(self.streams[number])

    async def accept(self, state: stock.YamuxStream) -> None:
        self._on_stream(self._adopt(state))

    def _adopt(self, state: stock.YamuxStream) -> YamuxStream:
        state.window_lock = _NO_LOCK
        self._open[state.stream_id] = YamuxStream(self, state)
        return self._open[state.stream_id]

    def forget(self, number: int) -> bool:
        if self._open.pop(number, None) is None:
            return False
        del self.streams[number], self.stream_buffers[number], self.stream_events[number]
        return True

    def _finalize_stream_locked(self, stream: stock.YamuxStream, *, fully_closed: bool) -> None:
        """A stream's owner releases it, after reading what is left."""

    def send_frame(self, kind: int, flags: int, number: int, length: int, data: bytes | memoryview = b"") -> None:
        self.channel.send(_HEADER.pack(0, kind, flags, number, length) + data)

    async def _write_frame(self, data: bytes) -> None:
        self.channel.send(data)

    def probe(self) -> None:
        """Ping, and close unless the peer sends something soon."""
        if not self.channel.line.is_expecting and not self.is_over:
            self.channel.line.expect_bytes(PROBE_S)
            self.send_frame(stock.TYPE_PING, stock.FLAG_SYN, 0, 0)

    async def next_header(self, _size: int) -> bytes:
        if self._touched is not None:  # The dispatcher has now applied the frame before.
            self._touched.wake()
            self._touched = None
        try:
            while True:
                header = bytes(await self.channel.read_exactly(_HEADER.size))
                if await self._admit(*_HEADER.unpack(header)):
                    return header
        except PeerloomError as error:
            await self._fail(error)

    async def _admit(self, version: int, kind: int, flags: int, number: int, length: int) -> bool:
        """Check a header. False if the frame was dealt with here."""
        size = length if kind == stock.TYPE_DATA else 0
        opens = kind <= stock.TYPE_WINDOW_UPDATE and bool(flags & stock.FLAG_SYN)
        if size < SMALL_BYTES or opens:
            await self.channel.charge(_STREAM_CHORES if opens else 1)
        if version != 0 or kind > stock.TYPE_GO_AWAY or size > stock.MAX_WINDOW_SIZE:
            raise MalformedError("a yamux header is not valid")
        if kind == stock.TYPE_GO_AWAY:
            raise UnreachableError("the peer closed the connection")
        if kind == stock.TYPE_PING:
            return True
        stream = self._open.get(number)
        if opens and (stream is not None or number == 0 or number % 2 == self.next_stream_id % 2):
            raise MalformedError("the peer opened a stream under a number that is not its to use")
        if stream is not None and size and not stream.takes(size):
            stream.end()
            stream = None
        if stream is None and not opens:
            for start in range(0, size, _DISCARD_BYTES):
                await self.channel.read_exactly(min(_DISCARD_BYTES, size - start))
            return False
        if size > (stock.DEFAULT_WINDOW_SIZE if stream is None else stream.state.recv_window):
            raise MalformedError("the peer sent more than its window")
        if stream is not None and size and not flags:  # Plain data, for which the dispatcher would double the cost.
            stream.receive(await self.channel.read_exactly(size))
            return False
        if stream is not None and flags & stock.FLAG_ACK and flags & stock.FLAG_RST:
            stream.state.reset_received = True  # The dispatcher sees only the ACK.
        self._touched = stream
        return True

    async def _read_data_body(self, length: int) -> bytes:
        try:
            return cast(bytes, await self.channel.read_exactly(length))
        except PeerloomError as error:
            await self._fail(error)

    async def _fail(self, error: PeerloomError) -> NoReturn:
        """Leave the dispatcher by cancellation: on an exception it would wipe what streams have not yet read."""
        self._failure = error
        self._dispatching.cancel()
        await trio.sleep_forever()
