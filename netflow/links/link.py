"""One authenticated connection, from the end of its handshake. Whatever happens on it stays inside it."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

import trio

from peerloom.netflow.charter import Member
from peerloom.netflow.errors import MalformedError, PeerloomError, UntrustedError, first_cause
from peerloom.netflow.hardening.negotiation import choose
from peerloom.netflow.hardening.noise import Channel
from peerloom.netflow.hardening.stream import Stream
from peerloom.netflow.hardening.yamux import Muxer
from peerloom.netflow.limits import MEMBER_STREAMS_MAX, STRANGER_STREAMS_MAX
from peerloom.netflow.links.gate import Claim
from peerloom.netflow.methods import Caller

if TYPE_CHECKING:
    from peerloom.netflow.links.switchboard import Switchboard

logger = logging.getLogger(__name__)

StreamHandler = Callable[["Link", Stream], Awaitable[None]]

MEMBER_QUIET_S = 10.0  # Ping after this long without a byte.
STRANGER_QUIET_S = 20.0
UNUSED_S = 60.0  # A peer that only dials lets go of a connection that it has not used for this long.


class Link:
    def __init__(
        self, board: "Switchboard", channel: Channel, source: str, is_dialer: bool, claim: Claim | None
    ) -> None:
        self.key = channel.remote_key
        self.is_dialer = is_dialer
        self.is_ready = not is_dialer  # The dialer first exchanges charters.
        self.was_unused = False
        self.voucher: bytes | None = None  # The key of the member that this peer acts for.
        self.caller = Caller(None, source, self.key)
        self.claim = claim  # A stranger's place among the connections.
        self.muxer = Muxer(channel, is_dialer, self._on_stream)
        self.close = channel.line.close
        self.requests = board.gate.request_rate(source)
        self.spare_streams: list[Stream] = []
        self.slots = trio.Semaphore((MEMBER_STREAMS_MAX if board.is_member else STRANGER_STREAMS_MAX) // 2)
        self._board = board
        self._served = self._uses = 0
        self._used_at = trio.current_time()

    def set_member(self, member: Member | None) -> None:
        self.caller = Caller(member, self.caller.source, self.key)
        chores = self._board.gate.chore_rate(self.caller.source)
        self.muxer.channel.pace = None if member else lambda count: chores.spend(count, trio.current_time())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._uses += 1
        try:
            yield
        finally:
            self._uses -= 1
            self._used_at = trio.current_time()

    async def run(self) -> None:
        """Returns when the connection is over. The caller is inside the line's scope."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.muxer.channel.run_sender)
                nursery.start_soon(self.muxer.run)
                await self._keep_alive()
        except* PeerloomError as errors:
            self.close(str(first_cause(errors)))
            if errors.subgroup(MalformedError):
                self._board.penalize(self.key, "malformed_connection")

    async def _keep_alive(self) -> None:
        line = self.muxer.channel.line
        while True:
            quiet_s = MEMBER_QUIET_S if self._board.is_member and self.caller.member else STRANGER_QUIET_S
            quiet_s *= 1.0 if self.is_dialer else 1.25  # So that only one end pings.
            now = trio.current_time()
            if not self._board.stays_connected and not self._uses and now - self._used_at >= UNUSED_S:
                self.was_unused = True
                self.close("the connection was not in use")
            if now >= line.received_at + quiet_s:
                self.muxer.probe()
                await trio.sleep(quiet_s)
            else:
                await trio.sleep_until(line.received_at + quiet_s)

    def _on_stream(self, stream: Stream) -> None:
        if self._served >= (STRANGER_STREAMS_MAX if self.caller.member is None else MEMBER_STREAMS_MAX):
            stream.end()
            self._board.penalize(self.key, "too_many_streams")
        else:
            self._served += 1
            # Not a child of this connection: a handler that has begun finishes, even if its caller leaves.
            self._board.nursery.start_soon(self._serve, stream)

    async def _serve(self, stream: Stream) -> None:
        try:
            await self._board.protocols[await choose(stream, self._board.protocols)](self, stream)
            stream.end(cleanly=True)
        except (MalformedError, UntrustedError) as error:
            logger.debug("dropped a stream: %s", error)
            self._board.penalize(self.key, "malformed_stream")
        except PeerloomError as error:
            logger.debug("a stream ended: %s", error)
        except Exception:
            self._board.counters["handler_crashed"] += 1
            logger.exception("a stream handler failed")
        finally:
            self._served -= 1
            stream.end()
