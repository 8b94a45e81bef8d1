"""One authenticated connection, from the end of its handshake. An error on it ends no other connection."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

import trio

from peerloom.netflow.base.errors import MalformedError, PeerloomError, UntrustedError, first_cause
from peerloom.netflow.base.limits import MEMBER_STREAMS_MAX, NON_MEMBER_STREAMS_MAX
from peerloom.netflow.charter import Member
from peerloom.netflow.links.gate import Reservation
from peerloom.netflow.links.libp2p.negotiation import choose
from peerloom.netflow.links.libp2p.noise import NoiseSession
from peerloom.netflow.links.libp2p.stream import YamuxStream
from peerloom.netflow.links.libp2p.yamux import Muxer
from peerloom.netflow.methods import Caller

if TYPE_CHECKING:
    from peerloom.netflow.links.manager import ConnectionManager

logger = logging.getLogger(__name__)

StreamHandler = Callable[["Connection", YamuxStream], Awaitable[None]]

MEMBER_IDLE_S = 10.0  # Ping after this long without a byte.
NON_MEMBER_IDLE_S = 20.0
UNUSED_S = 60.0  # A peer that only dials lets go of a connection that it has not used for this long.


class Connection:
    def __init__(
        self,
        manager: "ConnectionManager",
        session: NoiseSession,
        source: str,
        is_dialer: bool,
        reservation: Reservation | None,
    ) -> None:
        self.key = session.remote_key
        self.is_dialer = is_dialer
        self.is_ready = not is_dialer  # The dialer first exchanges charters.
        self.was_unused = False  # Whether we closed it for being idle, which is no failure of the peer.
        self.voucher: bytes | None = None  # The key of the member that this peer acts for.
        self.caller = Caller(None, source, self.key)
        self.reservation = reservation  # Counts a non-member against the connection limits.
        self.muxer = Muxer(session, is_dialer, self._on_stream)
        self.close = session.socket.close
        self.requests = manager.gate.request_rate(source)
        self.idle_streams: list[YamuxStream] = []
        self.slots = trio.Semaphore((MEMBER_STREAMS_MAX if manager.is_member else NON_MEMBER_STREAMS_MAX) // 2)
        self._manager = manager
        self._served = self._uses = 0
        self._used_at = trio.current_time()

    def set_member(self, member: Member | None) -> None:
        self.caller = Caller(member, self.caller.source, self.key)
        frames = self._manager.gate.small_frame_rate(self.caller.source)
        self.muxer.session.delay_s = None if member else lambda count: frames.spend(count, trio.current_time())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._uses += 1
        try:
            yield
        finally:
            self._uses -= 1
            self._used_at = trio.current_time()

    async def run(self) -> None:
        """Returns when the connection is over. The caller is inside the socket's cancel scope."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.muxer.session.run_sender)
                nursery.start_soon(self.muxer.run)
                await self._keep_alive()
        except* PeerloomError as errors:
            self.close(str(first_cause(errors)))
            if errors.subgroup(MalformedError):
                self._manager.penalize(self.key, "malformed_connection")

    async def _keep_alive(self) -> None:
        socket = self.muxer.session.socket
        while True:
            idle_s = MEMBER_IDLE_S if self._manager.is_member and self.caller.member else NON_MEMBER_IDLE_S
            idle_s *= 1.0 if self.is_dialer else 1.25  # So that only one end pings.
            now = trio.current_time()
            if not self._manager.stays_connected and not self._uses and now - self._used_at >= UNUSED_S:
                self.was_unused = True
                self.close("the connection was not in use")
            if now >= socket.received_at + idle_s:
                self.muxer.probe()
                await trio.sleep(idle_s)
            else:
                await trio.sleep_until(socket.received_at + idle_s)

    def _on_stream(self, stream: YamuxStream) -> None:
        if self._served >= (NON_MEMBER_STREAMS_MAX if self.caller.member is None else MEMBER_STREAMS_MAX):
            stream.end()
            self._manager.penalize(self.key, "too_many_streams")
        else:
            self._served += 1
            # Not a child of this connection: a handler that has begun finishes, even if its caller leaves.
            self._manager.nursery.start_soon(self._serve, stream)

    async def _serve(self, stream: YamuxStream) -> None:
        try:
            await self._manager.protocols[await choose(stream, self._manager.protocols)](self, stream)
            stream.end(cleanly=True)
        except (MalformedError, UntrustedError) as error:
            logger.debug("dropped a stream: %s", error)
            self._manager.penalize(self.key, "malformed_stream")
        except PeerloomError as error:
            logger.debug("a stream ended: %s", error)
        except Exception:
            self._manager.counters["handler_crashed"] += 1
            logger.exception("a stream handler failed")
        finally:
            self._served -= 1
            stream.end()
