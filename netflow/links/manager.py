"""Every connection of one peer: accepting, dialling on demand, and telling members from non-members."""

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
    first_exchange: Callable[[Connection], Awaitable[object]]  # A dialer runs it before it sends anything else.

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
        self.scores = PeerScores()
        self.protocols: dict[str, StreamHandler] = {}
        self.on_change: list[Callable[[bytes], None]] = []  # A member's best connection came, went or was replaced.
        # For each key, at most one dialled and one accepted connection, the newest last.
        self.connections: dict[bytes, list[Connection]] = {}
        self.is_running = False
        self._acts_as = acts_as
        self._handshaker = Handshaker(key, seams.rng)
        self.dialer = Dialer(seams, self._handshaker, self.bandwidth)
        self._certificate = certificate
        self._dials: dict[bytes, _Dial] = {}

    @property
    def is_member(self) -> bool:
        return self.trust_store.current.member(self._acts_as) is not None

    def best_connection(self, key: bytes) -> Connection | None:
        return next((connection for connection in reversed(self.connections.get(key, ())) if connection.is_ready), None)

    async def connect(self, key: bytes) -> Connection:
        """A connection to a member. Callers that come during a dial share it."""
        if (connection := self.best_connection(key)) is not None and connection.caller.member is not None:
            return connection
        await trio.lowlevel.checkpoint()
        member = self.trust_store.current.member(key)
        if member is None or key == self.key:
            raise UnreachableError(f"{key.hex()[:12]} is not another member of this network")
        if not self.is_running:
            raise UnreachableError(f"cannot reach {member.name}: this peer is not running")
        if key not in self._dials and self.best_connection(key) is None:
            self._dials[key] = _Dial()
            self.nursery.start_soon(self._dial, key, self._dials[key])
        attempt = self._dials.get(key)
        if attempt is not None:
            await attempt.done.wait()
        if (connection := self.best_connection(key)) is None:
            raise UnreachableError(f"cannot reach {member.name}: {(attempt or _Dial()).failure}")
        return connection

    async def _dial(self, key: bytes, attempt: _Dial) -> None:
        try:
            if self.scores.is_banned(key, trio.current_time()):
                raise UnreachableError("it misbehaved, and is shut out for a minute")
            session = await self.dialer.dial(key, self.addresses_of(key))
            connection = Connection(self, session, self.gate.source(session.socket.inner.remote_host), True, None)
            self._register(connection)
            self.nursery.start_soon(self._drive, connection)
            try:
                await self.first_exchange(connection)
            except PeerloomError as error:
                connection.close(str(error))
                raise
            if connection.muxer.is_closed:
                raise UnreachableError(session.socket.reason)
            connection.is_ready = True
            self._announce(connection)
        except PeerloomError as error:
            attempt.failure = str(error)
            self.counters["dial_failed"] += 1
            if self.best_connection(key) is None:
                self.scores.note_failure(key, trio.current_time())
        finally:
            del self._dials[key]
            attempt.done.set()

    async def accept_all(self, listener: Listener) -> None:
        async def accept() -> None:
            self.nursery.start_soon(self._answer, await listener.accept())

        await repeat(accept, _ACCEPT_RETRY_S, catch=OSError, on_error=lambda _: self.counters.update(["accept_failed"]))

    async def _answer(self, raw: Socket) -> None:
        socket = BufferedSocket(raw, self.bandwidth)
        source = self.gate.source(raw.remote_host)
        handshake = trio.CancelScope()  # The socket's own scope is entered only once, by `_drive`.
        reservation = connection = None

        def evict() -> None:
            self.counters["connection_evicted"] += 1
            socket.close("the connection made way for another")

        try:
            with handshake, trio.fail_after(UPGRADE_S):
                if (reservation := self._admit(source, handshake.cancel)) is None:
                    return
                first = await socket.peek()
                if first == _TLS_HANDSHAKE or bytes([first]).isupper():
                    source = await self._accept_websocket(socket, first == _TLS_HANDSHAKE, lambda: connection)
                if source != reservation.source:  # A trusted proxy has named the caller, whose own limits now apply.
                    self.gate.connections.release(reservation)
                    if (reservation := self._admit(source, handshake.cancel)) is None:
                        return
                session = await upgrade(socket, self._handshaker, None)
                reservation.evict = evict
                if self.scores.is_banned(session.remote_key, trio.current_time()):
                    self.counters["connection_banned"] += 1
                elif not handshake.cancel_called:
                    connection = Connection(self, session, source, False, reservation)
            if connection is not None:
                self._register(connection)
                await self._drive(connection)
        except (PeerloomError, OSError, trio.TooSlowError):
            self.counters["handshake_failed"] += 1
        finally:
            self.gate.connections.release(reservation)
            raw.close()

    async def _accept_websocket(
        self, socket: BufferedSocket, uses_tls: bool, opened: Callable[[], Connection | None]
    ) -> str:
        """Put a WebSocket under `socket`, and return the caller's source."""
        from peerloom.netflow.links.sockets.websocket import accept_websocket  # Devices never need this.

        inner: Socket = Layer(socket.inner, socket.take_unread())
        if uses_tls:
            if self._certificate is None:
                raise protocol_error("this peer has no TLS certificate")
            inner = TlsSocket(inner, self._certificate.context())
        websocket, forwarded = await accept_websocket(inner)
        if forwarded and not self.gate.is_trusted_proxy(inner.remote_host):
            self.counters["forwarded_untrusted"] += 1
        source = self.gate.source(inner.remote_host, forwarded)
        rate = self.gate.small_frame_rate(source)

        def small_frame_delay_s() -> float:
            is_member = (connection := opened()) is not None and connection.caller.member is not None
            return 0.0 if is_member else rate.spend(1, trio.current_time())

        socket.inner, websocket.small_frame_delay_s = websocket, small_frame_delay_s
        return source

    def _admit(self, source: str, evict: Callable[[], None]) -> Reservation | None:
        now = trio.current_time()
        if not self.gate.may_connect(source, now):
            self.counters["connection_too_fast"] += 1
            return None
        if (reservation := self.gate.connections.reserve(source, 1, now, evict)) is None:
            self.counters["connection_limit"] += 1
        return reservation

    def _register(self, connection: Connection) -> None:
        connections = self.connections.setdefault(connection.key, [])
        for older in list(connections):
            if older.is_dialer == connection.is_dialer:
                older.close("a newer connection replaced it")
            else:
                older.muxer.probe()  # Both ends dialled at once, or the peer restarted and this one is dead.
        connections.append(connection)
        connection.set_member(None)
        self.classify(connection)

    async def _drive(self, connection: Connection) -> None:
        socket = connection.muxer.session.socket
        try:
            with socket.scope:
                await connection.run()
        except Exception:
            self.counters["handler_crashed"] += 1
            logger.exception("a connection failed")
        finally:
            socket.inner.close()
            connection.muxer.abandon()
            was_best = self.best_connection(connection.key) is connection
            self.connections[connection.key].remove(connection)
            if not self.connections[connection.key]:
                del self.connections[connection.key]
            if was_best and self.is_running and (member := self._own_member(connection)) is not None:
                if self.best_connection(connection.key) is None and not connection.was_unused:
                    logger.info("lost %s: %s", member.name, socket.reason)
                    self.scores.note_failure(connection.key, trio.current_time())
                self._notify(connection.key)

    def classify(self, connection: Connection) -> None:
        """Give a connection the rights that the current charter grants its peer."""
        before, member = connection.caller.member, self.trust_store.current.member(connection.voucher or connection.key)
        if before is not None and (member is None or member.role != before.role):
            connection.close("the peer is no longer admitted")  # Closing also ends the feeds that it follows.
            connection.set_member(None)
            self._notify(connection.key)
        elif member is not None:
            connection.set_member(member)
            self.gate.connections.release(connection.reservation)
            if before is None and connection.is_ready:
                self._announce(connection)

    def classify_all(self) -> None:
        for connection in [connection for connections in self.connections.values() for connection in connections]:
            self.classify(connection)

    @staticmethod
    def _own_member(connection: Connection) -> Member | None:
        return connection.caller.member if connection.voucher is None else None

    def _announce(self, connection: Connection) -> None:
        if self._own_member(connection) is not None:
            self.scores.note_alive(connection.key)
            self._notify(connection.key)

    def _notify(self, key: bytes) -> None:
        for listener in self.on_change:
            listener(key)

    def penalize(self, key: bytes, reason: str) -> None:
        self.counters[reason] += 1
        now = trio.current_time()
        was_banned = self.scores.is_banned(key, now)
        if self.scores.add_fault(key, now) and not was_banned:
            self.counters["peer_dropped"] += 1
            if (member := self.trust_store.current.member(key)) is not None:
                logger.warning("dropped %s, which keeps misbehaving (%s)", member.name, reason)
            for connection in self.connections.get(key, ()):
                connection.close("it misbehaved")
