"""One yamux stream, read and written without polling.

A reader widens the flow-control window only for what it is about to read, which bounds what a peer can make us hold.
Bytes that arrived stay readable after a reset or a lost connection; a read that cannot finish raises.
"""

import math
from typing import TYPE_CHECKING

import trio

from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.links.libp2p.noise import MESSAGE_BYTES_MAX, SMALL_BYTES

if TYPE_CHECKING:
    from peerloom.netflow.links.libp2p.yamux import Muxer

DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)  # The types of frame,
SYN, ACK, FIN, RST = 1, 2, 4, 8  # and their flags.
FIRST_WINDOW_BYTES = 2**18
STALL_S = 30.0  # A transfer may pause for this long,
BYTES_PER_S_MIN = 2048  # and must average this rate once as much time has passed.
_PROBE_AFTER_S = 3.0  # After waiting this long for expected bytes, we ping the peer.
_BLOCKED_UNREAD_MAX = 2**14  # Room for a refusal. A peer may send no more while it blocks our write.
_DATA_BYTES_MAX = MESSAGE_BYTES_MAX - 12  # With its header, a frame fills one Noise message.


class _TransferDeadline:
    """The deadline of a transfer, which each byte that arrives or leaves extends."""

    def __init__(self) -> None:
        self._start = trio.current_time()
        self._moved = 0
        self._deadline = self._start + STALL_S

    def deadline(self, moved: int) -> float:
        if moved > self._moved:
            self._moved = moved
            self._deadline = min(trio.current_time(), self._start + moved / BYTES_PER_S_MIN) + STALL_S
        return self._deadline


class YamuxStream:
    def __init__(self, muxer: "Muxer", number: int) -> None:
        self.muxer = muxer
        self.number = number
        self.unread = bytearray()
        self.window = FIRST_WINDOW_BYTES  # What the peer may send ahead of our reading.
        self.send_window = self.receive_window = FIRST_WINDOW_BYTES  # What is left of each side's grants.
        self.is_broken = False  # It was reset or released, or its connection is over.
        self.expects_nothing = False  # While set, any data that arrives resets the stream.
        self.on_reset: trio.CancelScope | None = None
        self._wanted = 0
        self._is_blocked = self._peer_closed = False
        self._waiting = trio.lowlevel.ParkingLot()

    @property
    def is_finished(self) -> bool:
        """The peer will send no more."""
        return self._peer_closed or self.is_broken

    def takes(self, size: int) -> bool:
        return not self.expects_nothing and not (self._is_blocked and len(self.unread) + size > _BLOCKED_UNREAD_MAX)

    def receive(self, data: bytes | memoryview, flags: int, granted: int) -> None:
        """Apply one frame from the peer."""
        self.unread += data
        self.receive_window -= len(data)
        self.send_window += granted
        self._peer_closed |= bool(flags & FIN)
        self.is_broken |= bool(flags & RST)
        self.wake()

    def wake(self) -> None:
        if len(self.unread) >= self._wanted or self.is_finished:
            self._waiting.unpark_all()
        if self.is_broken and self.on_reset is not None:
            self.on_reset.cancel()

    def grant(self, size: int) -> None:
        """Let the peer send until `size` bytes are unread, and keep at least half the usual window open."""
        allowed = self.receive_window + len(self.unread)
        if allowed < max(size, self.window // 2) and not self.is_finished:
            more = max(size, self.window) - allowed
            self.receive_window += more
            self.muxer.send_frame(WINDOW_UPDATE, 0, self.number, more)

    async def wait_for_bytes(self, within_s: float = math.inf) -> bool:
        """False if the stream ended first."""
        deadline = trio.current_time() + within_s
        self.grant(1)
        self._wanted = 1
        while not self.unread and not self.is_finished:
            await self._wait(self._waiting, deadline)
        return bool(self.unread)

    async def read_exactly(self, size: int) -> memoryview:
        if len(self.unread) < size:
            self.grant(size)
            self._wanted = size
            pace = _TransferDeadline()
            while len(self.unread) < size:
                if self.is_finished:
                    raise self.failure()
                await self._wait(self._waiting, pace.deadline(len(self.unread)))
        if size > len(self.unread) // 2:  # Hand over the buffer itself, and copy the smaller part.
            taken = self.unread
            self.unread = taken[size:]
            return memoryview(taken)[:size]
        taken = self.unread[:size]
        del self.unread[:size]
        return memoryview(taken)

    async def write(self, data: bytes, *, until_finished: bool = False) -> None:
        """With `until_finished`, stop early if the peer ends its side, as it does after a refusal."""
        rest = memoryview(data)
        pace = _TransferDeadline()
        session = self.muxer.session
        sent_before = session.socket.inner.sent_bytes
        while rest and not (until_finished and self.is_finished):
            if self.is_broken:
                raise self.failure()
            if not self.send_window or session.is_full:
                # Other streams may fill a slow uplink, so all bytes sent count as progress. Rounding omits pings.
                sent = (session.socket.inner.sent_bytes - sent_before) // SMALL_BYTES * SMALL_BYTES
                await self._wait_to_write(pace.deadline(sent))
                continue
            size = min(len(rest), self.send_window, _DATA_BYTES_MAX)
            self.send_window -= size
            self.muxer.send_frame(DATA, 0, self.number, size, rest[:size])
            rest = rest[size:]

    async def _wait_to_write(self, deadline: float) -> None:
        if len(self.unread) > _BLOCKED_UNREAD_MAX:
            raise UnreachableError("the peer sends and does not read")
        session = self.muxer.session
        self._wanted, self._is_blocked = 0, True
        try:
            await self._wait(session.drained if session.is_full else self._waiting, deadline)
        finally:
            self._is_blocked = False

    async def _wait(self, lot: trio.lowlevel.ParkingLot, deadline: float) -> None:
        """Wait until woken, or for a few seconds, so that the caller can see how far a transfer has come."""
        if deadline == math.inf:
            await lot.park()
            return
        now = trio.current_time()
        if now >= deadline:
            raise UnreachableError("the peer missed a deadline")
        with trio.move_on_at(min(deadline, now + _PROBE_AFTER_S)):
            await lot.park()
            return
        self.muxer.probe()

    def failure(self) -> UnreachableError:
        muxer = self.muxer
        return UnreachableError(muxer.session.socket.reason if muxer.is_closed else "the peer ended the stream")

    def end(self, *, cleanly: bool = False) -> None:
        """Release the stream. Unless `cleanly`, the peer sees a reset. Later calls do nothing."""
        if self.muxer.streams.get(self.number) is self:
            del self.muxer.streams[self.number]
            if not self.is_broken:
                self.muxer.send_frame(WINDOW_UPDATE, FIN if cleanly else RST, self.number, 0)
        self.is_broken = True
        self.wake()
