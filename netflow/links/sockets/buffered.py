"""A socket with a read buffer, bandwidth caps and an idle deadline."""

import math
from abc import ABC, abstractmethod

import trio

from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.rate_limits import TokenBucket
from peerloom.netflow.links.sockets.transport import Socket

_RECEIVE_BYTES = 2**18
_CAPPED_BYTES = 2**14  # Under a cap, connections take turns in pieces this small.
_NOTHING = memoryview(b"")


class Buffered(ABC):
    """Exact reads from a source of chunks, however small these are."""

    _unread = _NOTHING

    @abstractmethod
    async def _next_chunk(self) -> bytes: ...

    async def read_exactly(self, size: int) -> memoryview:
        if size and not self._unread:
            self._unread = _NOTHING  # An idle connection must not keep its last chunk alive.
            self._unread = memoryview(await self._next_chunk())
        taken, self._unread = self._unread[:size], self._unread[size:]
        if len(taken) == size:
            return taken
        gathered = bytearray(taken)
        while (missing := size - len(gathered)) > 0:
            chunk = memoryview(await self._next_chunk())
            gathered += chunk[:missing]
            self._unread = chunk[missing:]
        return memoryview(gathered)


class Bandwidth:
    """The caps and byte counts that all of a peer's connections share."""

    def __init__(self, limits: Limits) -> None:
        self.sent_bytes = self.received_bytes = 0
        self.upload, self.download = (
            None if rate is None else TokenBucket(rate, max(rate / 4, _CAPPED_BYTES))
            for rate in (limits.upload_bytes_per_s, limits.download_bytes_per_s)
        )


async def throttle(bucket: TokenBucket, amount: float) -> None:
    """Spend tokens, and sleep until the bucket has refilled enough to cover them."""
    if wait_s := bucket.borrow(amount, trio.current_time()):
        await trio.sleep(wait_s)


class BufferedSocket(Buffered):
    def __init__(self, inner: Socket, bandwidth: Bandwidth) -> None:
        self.inner = inner
        self.scope = trio.CancelScope()  # The connection's tasks run inside it, so cancelling it closes them.
        self.reason = "the peer fell silent"  # Why it ended. `close` replaces this, and a timeout does not.
        self.received_at = trio.current_time()
        self.is_expecting = False
        self._bandwidth = bandwidth

    def close(self, reason: str) -> None:
        if not self.scope.cancel_called:
            self.reason = reason
            self.scope.cancel()

    def expect_bytes(self, within_s: float) -> None:
        """Close unless something arrives in time."""
        self.is_expecting = True
        self.scope.deadline = trio.current_time() + within_s

    async def peek(self) -> int:
        """The next byte, which stays unread."""
        self._unread = self._unread or memoryview(await self._next_chunk())
        return self._unread[0]

    def take_unread(self) -> bytes:
        """Empty the buffer, for a layer that is to come between this and the socket."""
        unread, self._unread = self._unread, _NOTHING
        return bytes(unread)

    async def _next_chunk(self) -> bytes:
        cap = self._bandwidth.download
        try:
            chunk = await self.inner.receive_some(_RECEIVE_BYTES if cap is None else _CAPPED_BYTES)
        except OSError as error:
            raise UnreachableError(f"the connection broke: {error.strerror}") from error
        if not chunk:
            raise UnreachableError("the peer closed the connection")
        self.received_at = trio.current_time()
        if self.is_expecting:
            self.is_expecting = False
            self.scope.deadline = math.inf
        self._bandwidth.received_bytes += len(chunk)
        if cap is not None:
            await throttle(cap, len(chunk))
        return chunk

    async def write(self, data: bytes) -> None:
        cap = self._bandwidth.upload
        step = len(data) if cap is None else _CAPPED_BYTES
        try:
            for start in range(0, len(data), step):
                piece = memoryview(data)[start : start + step]
                if cap is not None:
                    await throttle(cap, len(piece))
                self._bandwidth.sent_bytes += len(piece)
                await self.inner.send_all(piece)
        except OSError as error:
            raise UnreachableError(f"the connection broke: {error.strerror}") from error
