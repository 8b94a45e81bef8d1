"""One end of an in-memory connection. It needs no task: each segment carries its arrival time, and readers sleep."""

import errno
import math
from collections import deque
from typing import TYPE_CHECKING

import trio

if TYPE_CHECKING:
    from peerloom.simnet.transport.internet import Machine

_SEGMENT_BYTES = 2**16  # Connections take turns on an uplink in pieces of this size,
_SEGMENT_S = 0.5  # or smaller ones on a slow path, which would otherwise seem silent between them.
_PACKET_BYTES = 1460
_BUFFER_BYTES = 2**21  # Sent and not yet read, as the kernels at both ends would hold.
_END = b""


class MemorySocket:
    remote: "MemorySocket"

    def __init__(self, machine: "Machine", remote_host: str) -> None:
        self.machine = machine
        self.remote_host = remote_host
        self.sent_bytes = 0
        self._arriving: deque[tuple[float, bytes, bool]] = deque()  # Time, bytes, and whether past the downlink.
        self._held: list[bytes] = []  # Ours, stopped by a partition.
        self._unread_bytes = 0  # Ours, that the other end has yet to read.
        self._last_arrival = 0.0
        self._is_closed = False
        self._fails_at = math.inf
        self._alarm: trio.CancelScope | None = None  # The sleep of a waiting reader.
        self._writer = trio.lowlevel.ParkingLot()
        machine.sockets[self] = None

    @classmethod
    def pair(cls, dialer: "Machine", listener: "Machine") -> tuple["MemorySocket", "MemorySocket"]:
        ours, theirs = cls(dialer, listener.host), cls(listener, dialer.host)
        ours.remote, theirs.remote = theirs, ours
        return ours, theirs

    async def send_all(self, data: bytes | memoryview) -> None:
        machine, target = self.machine, self.remote.machine
        step = int(max(_PACKET_BYTES, min(_SEGMENT_BYTES, _SEGMENT_S * min(machine.bytes_per_s, target.bytes_per_s))))
        for start in range(0, len(data), step):
            if start and machine.uplink_free_at > trio.current_time():
                await trio.sleep_until(machine.uplink_free_at)
            while self._unread_bytes >= _BUFFER_BYTES and self._fails_at == math.inf:
                await self._writer.park()
            self._check()
            segment = bytes(data[start : start + step])
            self._unread_bytes += len(segment)
            self.sent_bytes += len(segment)
            machine.sent_bytes += len(segment)
            machine.internet.traffic[machine.name, target.name] += len(segment)
            for tap in machine.internet.taps:
                tap(machine, target, segment)
            self._transmit(segment)
        if len(data) >= step:
            await trio.sleep_until(machine.uplink_free_at)
        else:
            await trio.lowlevel.checkpoint_if_cancelled()

    def _transmit(self, segment: bytes) -> None:
        machine, remote = self.machine, self.remote
        internet, now = machine.internet, trio.current_time()
        if self._held or internet.is_cut(machine, remote.machine):
            self._held.append(segment)
            return
        machine.uplink_free_at = max(machine.uplink_free_at, now) + len(segment) / machine.bytes_per_s
        arrival = machine.uplink_free_at + internet.delay_s(machine, remote.machine)
        if remote._is_closed:
            if segment and not internet.is_cut(remote.machine, machine):
                self.fail(arrival + internet.delay_s(remote.machine, machine))
            return
        remote._last_arrival = max(remote._last_arrival, arrival)  # Jitter does not reorder.
        remote._arriving.append((remote._last_arrival, segment, False))
        remote._wake_at(remote._arriving[0][0])

    def _wake_at(self, when: float) -> None:
        if self._alarm is not None and when < self._alarm.deadline:
            self._alarm.deadline = when

    async def receive_some(self, bytes_max: int) -> bytes:
        machine, has_waited = self.machine, False
        while True:
            self._check()
            when, segment, is_through = self._arriving[0] if self._arriving else (math.inf, _END, True)
            if when <= trio.current_time() and not is_through:
                # The downlink carried it while the uplink did, so only what is slower or busier adds time.
                busy_s = len(segment) / machine.bytes_per_s
                start = when - len(segment) / self.remote.machine.bytes_per_s
                machine.downlink_free_at = max(machine.downlink_free_at, start) + busy_s
                when = max(when, machine.downlink_free_at)
                self._arriving[0] = when, segment, True
            if when <= trio.current_time() and has_waited:
                break
            with trio.CancelScope(deadline=min(when, self._fails_at)) as self._alarm:
                await trio.sleep_forever()
            self._alarm, has_waited = None, True
        if segment == _END:
            return _END
        size = min(bytes_max, machine.segment_bytes or bytes_max, len(segment))
        if size < len(segment):
            self._arriving[0] = when, segment[size:], True
        else:
            self._arriving.popleft()
        machine.received_bytes += size
        self.remote._unread_bytes -= size
        self.remote._writer.unpark_all()
        return segment[:size]

    def _check(self) -> None:
        if trio.current_time() >= self._fails_at:
            raise OSError(errno.ECONNRESET, "Connection reset by peer")

    def resend(self) -> None:
        held, self._held = self._held, []
        for segment in held:
            self._transmit(segment)
        if self._is_closed and not self._held:
            self.machine.sockets.pop(self, None)

    def fail(self, when: float = 0.0) -> None:
        self._fails_at = min(self._fails_at, when)
        self._wake_at(when)
        self._writer.unpark_all()

    def close(self) -> None:
        if not self._is_closed:
            has_unread = self._arriving and self._arriving[0][1]
            if has_unread and not self.machine.internet.is_cut(self.machine, self.remote.machine):
                self.remote._unread_bytes = 0  # Its writer goes on, and is answered by a reset.
                self.remote._writer.unpark_all()
            self._transmit(_END)
            self._shut()
            if not self._held or self.remote._is_closed:  # Else it stays listed, to send the rest after healing.
                self.machine.sockets.pop(self, None)

    def vanish(self) -> None:
        """Close without a word."""
        self._held.clear()
        self._shut()
        self.machine.sockets.pop(self, None)

    def _shut(self) -> None:
        self._is_closed = True
        self._arriving.clear()
        self.fail()
