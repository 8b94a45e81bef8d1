"""Every connection of one peer: accepting, dialling on demand, and telling members from strangers."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import trio

from peerloom.netflow.base.errors import PeerloomError, UnreachableError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import repeat
from peerloom.netflow.charter import Member
from peerloom.netflow.links.connection import Connection, StreamHandler
from peerloom.netflow.links.dialer import Dialer
from peerloom.netflow.links.gate import ConnectionGate, Reservation
from peerloom.netflow.links.libp2p.handshake import Handshaker
from peerloom.netflow.links.libp2p.upgrade import UPGRADE_S, upgrade
from peerloom.netflow.links.scores import PeerScores
from peerloom.netflow.links.sockets.buffered import Bandwidth, BufferedSocket
from peerloom.netflow.links.sockets.layers import Layer, protocol_error
from peerloom.netflow.links.sockets.tls import Certificate, TlsSocket
from peerloom.netflow.links.sockets.transport import Listener, Socket
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore

logger = logging.getLogger(__name__)

_ACCEPT_RETRY_S = 0.1  # After the system ran out of descriptors or memory.
_TLS_HANDSHAKE = 0x16  # The first byte of TLS. That of HTTP is a capital letter, and that of libp2p is 0x13.


@dataclass
class _Dial:
    done: trio.Event = field(default_factory=trio.Event)
    failure: str = "the connection closed at once"


class ConnectionManager:
    nursery: trio.Nursery  # Set by the peer while it runs.
    addresses_of: Callable[[bytes], Sequence[str]]
    greet: Callable[[Connection], Awaitable[object]]  # The dialer's first exchange, before anything else is sent.

    def __init__(
        self,
        key: SigningKey,
        acts_as: bytes,
        stays_connected: bool,
        trust_store: TrustStore,
        seams: Seams,
        limits: Limits,
        certificate: Certificate | None,
        trusted_proxies: Sequence[str],
    ) -> None:
        self.key = key.public
        self.stays_connected = stays_connected
        self.trust_store = trust_store
        self.counters: Counter[str] = Counter()
        self.gate = ConnectionGate(limits, seams.rng.randbytes(16), trusted_proxies)
        self.bandwidth = Bandwidth(limits)
        self.standing = PeerScores()
        self.protocols: dict[str, StreamHandler] = {}
        self.on_change: list[Callable[[bytes], None]] = []  # A member's best link came, went or was replaced.
        self.links: dict[
            bytes, list[Connection]
        ] = {}  # At most one dialled and one accepted for a key, the newest last.
        self.is_running = False
        self._acts_as = acts_as
        self._handshaker = Handshaker(key, seams.rng)
        self.dialer = Dialer(seams, self._handshaker, self.bandwidth)
        self._certificate = certificate
        self._dials: dict[bytes, _Dial] = {}

    @property
    def is_member(self) -> bool:
        return self.trust_store.current.member(self._acts_as) is not None

    def best_link(self, key: bytes) -> Connection | None:
        return next((link for link in reversed(self.links.get(key, ())) if link.is_ready), None)

    async def link_to(self, key: bytes) -> Connection:
        """A connection to a member. Callers that come during a dial share it."""
        if (link := self.best_link(key)) is not None and link.caller.member is not None:
            return link
        await trio.lowlevel.checkpoint()
        member = self.trust_store.current.member(key)
        if member is None or key == self.key:
            raise UnreachableError(f"{key.hex()[:12]} is not another member of this network")
        if not self.is_running:
            raise UnreachableError(f"cannot reach {member.name}: this peer is not running")
        if key not in self._dials and self.best_link(key) is None:
            self._dials[key] = _Dial()
            self.nursery.start_soon(self._dial, key, self._dials[key])
        attempt = self._dials.get(key)
        if attempt is not None:
            await attempt.done.wait()
        if (link := self.best_link(key)) is None:
            raise UnreachableError(f"cannot reach {member.name}: {(attempt or _Dial()).failure}")
        return link

    async def _dial(self, key: bytes, attempt: _Dial) -> None:
        try:
            if self.standing.is_banned(key, trio.current_time()):
                raise UnreachableError("it misbehaved, and is shut out for a minute")
            channel = await self.dialer.dial(key, self.addresses_of(key))
            link = Connection(self, channel, self.gate.source(channel.line.socket.remote_host), True, None)
            self._register(link)
            self.nursery.start_soon(self._drive, link)
            try:
                await self.greet(link)
            except PeerloomError as error:
                link.close(str(error))
                raise
            if link.muxer.is_over:
                raise UnreachableError(channel.line.reason)
            link.is_ready = True
            self._announce(link)
        except PeerloomError as error:
            attempt.failure = str(error)
            self.counters["dial_failed"] += 1
            if self.best_link(key) is None:
                self.standing.note_failure(key, trio.current_time())
        finally:
            del self._dials[key]
            attempt.done.set()

    async def accept_all(self, listener: Listener) -> None:
        async def accept() -> None:
            self.nursery.start_soon(self._answer, await listener.accept())

        await repeat(accept, _ACCEPT_RETRY_S, catch=OSError, on_error=lambda _: self.counters.update(["accept_failed"]))

    async def _answer(self, socket: Socket) -> None:
        line = BufferedSocket(socket, self.bandwidth)
        source = self.gate.source(socket.remote_host)
        claim = link = None
        try:
            if (claim := self._let_in(source, line)) is None:
                return
            # The line's own scope is entered once, by `_drive`, so eviction cancels this one until then.
            with trio.CancelScope() as handshake, trio.fail_after(UPGRADE_S):
                evict, claim.evict = claim.evict, handshake.cancel
                first = await line.peek()
                if first == _TLS_HANDSHAKE or bytes([first]).isupper():
                    source = await self._accept_websocket(line, first == _TLS_HANDSHAKE, lambda: link)
                if source != claim.source:  # A trusted proxy has named the caller, whose own limits now apply.
                    self.gate.connections.release(claim)
                    if (claim := self._let_in(source, line)) is None:
                        return
                    claim.evict = handshake.cancel
                channel = await upgrade(line, self._handshaker, None)
                claim.evict = evict
                if self.standing.is_banned(channel.remote_key, trio.current_time()):
                    self.counters["connection_banned"] += 1
                elif not handshake.cancel_called:
                    link = Connection(self, channel, source, False, claim)
            if link is not None:
                self._register(link)
                await self._drive(link)
        except (PeerloomError, OSError, trio.TooSlowError):
            self.counters["handshake_failed"] += 1
        finally:
            self.gate.connections.release(claim)
            socket.close()

    async def _accept_websocket(
        self, line: BufferedSocket, uses_tls: bool, connection: Callable[[], Connection | None]
    ) -> str:
        """Put a WebSocket under `line`, and return the caller's source."""
        from peerloom.netflow.links.sockets.websocket import accept_websocket  # Devices never need this.

        socket: Socket = Layer(line.socket, line.take_unread())
        if uses_tls:
            if self._certificate is None:
                raise protocol_error("this peer has no TLS certificate")
            socket = TlsSocket(socket, self._certificate.context())
        websocket, forwarded = await accept_websocket(socket)
        if forwarded and not self.gate.is_trusted_proxy(socket.remote_host):
            self.counters["forwarded_untrusted"] += 1
        source = self.gate.source(socket.remote_host, forwarded)
        rate = self.gate.chore_rate(source)

        def small_frame_delay_s() -> float:
            is_member = (opened := connection()) is not None and opened.caller.member is not None
            return 0.0 if is_member else rate.spend(1, trio.current_time())

        line.socket, websocket.small_frame_delay_s = websocket, small_frame_delay_s
        return source

    def _let_in(self, source: str, line: BufferedSocket) -> Reservation | None:
        def evict() -> None:
            self.counters["connection_evicted"] += 1
            line.close("the connection made way for another")

        now = trio.current_time()
        if not self.gate.may_connect(source, now):
            self.counters["connection_too_fast"] += 1
            return None
        if (claim := self.gate.connections.claim(source, 1, now, evict)) is None:
            self.counters["connection_limit"] += 1
        return claim

    def _register(self, link: Connection) -> None:
        links = self.links.setdefault(link.key, [])
        for older in list(links):
            if older.is_dialer == link.is_dialer:
                older.close("a newer connection replaced it")
            else:
                older.muxer.probe()  # Both ends dialled at once, or the peer restarted and this one is dead.
        links.append(link)
        link.set_member(None)
        self.classify(link)

    async def _drive(self, link: Connection) -> None:
        line = link.muxer.channel.line
        try:
            with line.scope:
                await link.run()
        except Exception:
            self.counters["handler_crashed"] += 1
            logger.exception("a connection failed")
        finally:
            line.socket.close()
            link.muxer.abandon()
            was_best = self.best_link(link.key) is link
            self.links[link.key].remove(link)
            if not self.links[link.key]:
                del self.links[link.key]
            if was_best and self.is_running and (member := self._own_member(link)) is not None:
                if self.best_link(link.key) is None and not link.was_unused:
                    logger.info("lost %s: %s", member.name, line.reason)
                    self.standing.note_failure(link.key, trio.current_time())
                self._notify(link.key)

    def classify(self, link: Connection) -> None:
        """Bring a link's rights into line with the charter."""
        before, member = link.caller.member, self.trust_store.current.member(link.voucher or link.key)
        if before is not None and (member is None or member.role != before.role):
            link.close("the peer is no longer admitted")  # Closing also ends the feeds that it follows.
            link.set_member(None)
            self._notify(link.key)
        elif member is not None:
            link.set_member(member)
            self.gate.connections.release(link.claim)
            if before is None and link.is_ready:
                self._announce(link)

    def classify_all(self) -> None:
        for link in [link for links in self.links.values() for link in links]:
            self.classify(link)

    @staticmethod
    def _own_member(link: Connection) -> Member | None:
        return link.caller.member if link.voucher is None else None

    def _announce(self, link: Connection) -> None:
        if self._own_member(link) is not None:
            self.standing.note_alive(link.key)
            self._notify(link.key)

    def _notify(self, key: bytes) -> None:
        for listener in self.on_change:
            listener(key)

    def penalize(self, key: bytes, reason: str) -> None:
        self.counters[reason] += 1
        now = trio.current_time()
        was_banned = self.standing.is_banned(key, now)
        if self.standing.add_fault(key, now) and not was_banned:
            self.counters["peer_dropped"] += 1
            if (member := self.trust_store.current.member(key)) is not None:
                logger.warning("dropped %s, which keeps misbehaving (%s)", member.name, reason)
            for link in self.links.get(key, ()):
                link.close("it misbehaved")
