"""A Peer is one process's endpoint in a network. Everything above netflow communicates through it.

With `key` it is a member: it may listen, stays connected to every edge, and gossips. Without, it has a fresh
identity, dials only when asked, and closes connections that it does not use. `vouch` gives such a peer a
member's rights, so that a command can run beside the daemon that holds the member's identity.
"""

import contextlib
import hashlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

import trio

from peerloom.netflow.base.errors import MalformedError, UnreachableError, UsageError
from peerloom.netflow.base.extras import require
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import background, hedge
from peerloom.netflow.charter import Trust
from peerloom.netflow.links.gate import LOOPBACK
from peerloom.netflow.links.libp2p import identify_ping
from peerloom.netflow.links.libp2p.stream import STALL_S
from peerloom.netflow.links.manager import ConnectionManager
from peerloom.netflow.links.sockets.address import Address, parse_address, parse_tcp_address
from peerloom.netflow.links.sockets.tls import Certificate
from peerloom.netflow.links.sockets.transport import Listener
from peerloom.netflow.methods import AnswerT, Caller, EventT, Feed, Method, RequestT, Topic
from peerloom.netflow.overlay.address_book import AddressBook
from peerloom.netflow.overlay.maintenance import OverlayMaintenance
from peerloom.netflow.overlay.sync import SYNC, CharterSync
from peerloom.netflow.rpc import client
from peerloom.netflow.rpc.server import Server
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore

_DEFAULT_LIMITS = Limits()
_NEXT_EDGE_S = 1.0  # How long `refresh_trust` waits for one edge before it also asks the next.


class Peer:
    def __init__(
        self,
        trust_store: TrustStore,
        seams: Seams,
        *,
        key: SigningKey | None = None,
        vouch: SigningKey | None = None,
        listen: Sequence[str] = (),
        announce: Sequence[str] = (),
        limits: Limits = _DEFAULT_LIMITS,
        certificate: Certificate | None = None,
        trusted_proxies: Sequence[str] = (),
    ) -> None:
        if key is None and (listen or announce):
            raise UsageError("only a member of the network can listen")
        self._listen = [parse_tcp_address(address) for address in listen]
        self._announce = [parse_address(address) for address in announce]
        if unusable := [address for address in self._announce if address.is_wildcard or not address.port]:
            raise UsageError(f"others cannot dial {unusable[0]}: announce this machine's own address and port")
        identity = key or SigningKey.generate(seams.rng)
        self.trust_store = trust_store
        self.seams = seams
        self.key = identity.public
        self.on_connect: list[Callable[[bytes], None]] = []  # A member has connected, or connected again.
        self.extra_addresses: dict[bytes, Sequence[str]] = {}  # Where else to try a member, such as one that moved.
        self.signing_key = key
        self._bound: list[Address] = []
        acts_as = (vouch or identity).public
        self._manager = manager = ConnectionManager(
            identity, acts_as, key is not None, trust_store, seams, limits, certificate, trusted_proxies
        )
        self.counters = manager.counters
        self._server = Server(manager)
        self.holding = self._server.holding
        self._address_book = AddressBook(trust_store, seams)
        self._sync = CharterSync(manager, self._address_book, vouch, lambda: self._maintenance.note_change())
        self._maintenance: OverlayMaintenance = OverlayMaintenance(manager, self._sync, seams)
        self._gossip = None
        if key is not None:
            require("libp2p")  # Only members gossip, and a device does without this library.
            from peerloom.netflow.overlay.gossip import Gossip

            self._gossip = Gossip(key, manager, seams)
        manager.addresses_of = lambda key: [*self.extra_addresses.get(key, ()), *self._address_book.addresses(key)]
        manager.first_exchange = self._sync.run_with
        manager.on_change.append(self._on_change)
        manager.protocols[identify_ping.PING_PROTOCOL] = lambda _, stream: identify_ping.answer_pings(stream)
        manager.protocols[identify_ping.IDENTIFY_PROTOCOL] = lambda _, stream: identify_ping.answer_identify(
            stream, self.key, [str(at) for at in self._announce or self._bound if at.scheme == "tcp"], manager.protocols
        )
        self.serve(SYNC, self._sync.answer)

    async def run(self, *, task_status: Any = trio.TASK_STATUS_IGNORED) -> None:
        """Runs until cancelled, and has started once it listens."""
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(contextlib.closing(await self._bind(at))) for at in self._listen]
            self._bound = [address for listener in listeners for address in listener.addresses]
            if self.signing_key is not None and listeners:
                addresses = self._announce or self._address_book.to_advertise(self.key, self._bound)
                self._address_book.publish(self.signing_key, addresses)
            self.trust_store.listeners.append(self._on_trust)
            stack.callback(self.trust_store.listeners.remove, self._on_trust)
            async with trio.open_nursery() as self._manager.nursery:
                self._manager.is_running = True
                try:
                    for listener in listeners:
                        self._manager.nursery.start_soon(self._manager.accept_all, listener)
                    self._manager.nursery.start_soon(self._maintenance.run)
                    if self._gossip is not None:
                        self._manager.nursery.start_soon(self._gossip.pubsub.run)
                    task_status.started()
                    await trio.sleep_forever()
                finally:
                    self._manager.is_running = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Peer"]:
        """Run for the length of a block. An error is raised as itself, and not in an ExceptionGroup."""
        async with background() as nursery:
            await nursery.start(self.run)
            yield self

    async def _bind(self, address: Address) -> Listener:
        try:
            return await self._manager.dialer.transport.listen(address)
        except OSError as error:
            raise UsageError(f"cannot listen on {address}: {error.strerror or error}") from error

    def _on_trust(self) -> None:
        self._manager.classify_all()
        self._maintenance.note_change()

    def _on_change(self, key: bytes) -> None:
        if self.is_connected(key):
            for listener in list(self.on_connect):
                listener(key)

    def addresses(self) -> list[str]:
        """Where others should dial this peer."""
        return [str(address) for address in self._announce or self._bound]

    def serve(
        self, method: Method[RequestT, AnswerT], handler: Callable[[Caller, RequestT], Awaitable[AnswerT]]
    ) -> None:
        """The handler raises RefusedError to decline. A later handler for one name replaces the earlier."""
        self._server.add(method, handler)

    def serve_feed(
        self,
        feed: Feed[RequestT, EventT],
        handler: Callable[[Caller, RequestT, Callable[[EventT], Awaitable[None]]], Awaitable[None]],
    ) -> None:
        """The handler is cancelled when its follower leaves or stops reading."""
        self._server.add(feed, handler)

    async def call(self, key: bytes, method: Method[RequestT, AnswerT], request: RequestT) -> AnswerT:
        """Raises UnreachableError, RefusedError or MalformedError. After the first, the handler may have run."""
        if key == self.key:
            return await self._server.call_locally(self._own_caller(), method, request)
        with self._penalizing(key):
            return await client.call(await self._manager.connect(key), method, request)

    async def follow(
        self, key: bytes, feed: Feed[RequestT, EventT], request: RequestT, on_event: Callable[[EventT], Awaitable[None]]
    ) -> None:
        """Never returns: the end of the feed is an UnreachableError."""
        await self.read_feed(key, feed, request, on_event, math.inf)
        raise UnreachableError(f"the peer ended the feed {feed.name}")

    async def read_feed(
        self,
        key: bytes,
        feed: Feed[RequestT, EventT],
        request: RequestT,
        on_event: Callable[[EventT], Awaitable[None]],
        within_s: float = STALL_S,
    ) -> None:
        """Like `follow`, but returns when the feed's handler has. Each event must begin `within_s`."""
        if key == self.key:
            return await self._server.follow_locally(self._own_caller(), feed, request, on_event)
        with self._penalizing(key):
            await client.follow(await self._manager.connect(key), feed, request, on_event, within_s)

    def _own_caller(self) -> Caller:
        """The caller when a peer calls itself, as an edge does that also records samples."""
        return Caller(self.trust_store.current.member(self.key), LOOPBACK, self.key)

    @contextlib.contextmanager
    def _penalizing(self, key: bytes) -> Iterator[None]:
        try:
            yield
        except client.BadAnswerError as error:
            self.penalize(key, "answer_malformed")
            raise MalformedError(str(error)) from error

    def subscribe(self, topic: Topic[EventT], handler: Callable[[bytes, EventT], Awaitable[None]]) -> None:
        """The handler gets the author's key and the message, and never this peer's own. Only members hear any."""
        if self._gossip is not None:
            self._gossip.subscribe(topic, handler)

    async def gossip(self, topic: Topic[EventT], message: EventT) -> None:
        """Waits if this peer is publishing too fast. Does nothing on a peer without `key`."""
        await (trio.lowlevel.checkpoint() if self._gossip is None else self._gossip.publish(topic, message))

    def edges(self) -> list[bytes]:
        """The other edges, best first: by score, then those connected, then in an order that varies between peers."""
        now, rank = trio.current_time(), self._manager.scores.rank
        keys = [edge.key for edge in self.trust_store.current.edges if edge.key != self.key]
        return sorted(
            keys, key=lambda key: (rank(key, now), not self.is_connected(key), hashlib.sha256(self.key + key).digest())
        )

    def is_connected(self, key: bytes) -> bool:
        connection = self._manager.best_connection(key)
        return connection is not None and connection.caller.member is not None

    def down_for_s(self, key: bytes) -> float:
        """How long a member has been out of reach. 0.0 if it is connected, or has not been tried lately."""
        return self._manager.scores.down_for_s(key, trio.current_time())

    async def refresh_trust(self) -> None:
        """Exchange charters with two edges, if two answer promptly: one alone could be hiding its own revocation."""

        async def ask(key: bytes) -> None:
            was_connected = self.is_connected(key)
            connection = await self._manager.connect(key)  # A new connection begins with this very exchange.
            if was_connected or not connection.is_dialer:
                await self._sync.run_with(connection)

        answered, errors = await hedge(ask, self.edges(), _NEXT_EDGE_S, wanted=2, at_once=2, linger_s=_NEXT_EDGE_S)
        if not answered and (errors or not self._listen):
            raise UnreachableError(f"no edge answered ({errors[0]})" if errors else "the network has no edge to ask")

    async def try_address(self, key: bytes, address: str) -> None:
        """Raises UnreachableError unless the member answers there. It then drops this peer's earlier connection."""
        (await self._manager.dialer.dial(key, [address])).socket.inner.close()

    async def exchange_charters(self, key: bytes) -> Trust:
        """Sync with a member, and return its charter. That differs from ours only if two share one number."""
        with self._penalizing(key):
            connection = await self._manager.connect(key)
            theirs = await self._sync.read_charter(connection)
            if theirs.order < self.trust_store.current.order:
                await self._sync.run_with(connection)
                theirs = await self._sync.read_charter(connection)
        return theirs

    def penalize(self, who: Caller | bytes, reason: str) -> None:
        """Count a fault under `reason`. One puts an edge last in `edges`, and ten ban a peer for a minute."""
        self._manager.penalize(who.key if isinstance(who, Caller) else who, reason)

    def status(self) -> dict[str, Any]:
        manager, now = self._manager, trio.current_time()
        connections = [connection for connections in manager.connections.values() for connection in connections]
        return {
            "key": self.key.hex(),
            "addresses": self.addresses(),
            "listening": [str(address) for address in self._bound],
            "charter": list(self.trust_store.current.order),
            "connections": len(connections),
            "strangers": sum(connection.caller.member is None for connection in connections),
            "streams": sum(len(connection.muxer.streams) for connection in connections),
            "tasks": len(manager.nursery.child_tasks) if manager.is_running else 0,
            "held_bytes": manager.gate.held_bytes.total,
            "sent_bytes": manager.bandwidth.sent_bytes,
            "received_bytes": manager.bandwidth.received_bytes,
            "mesh": {} if self._gossip is None else self._gossip.pubsub.mesh_sizes(),
            "members": [
                {
                    "name": member.name,
                    "role": member.role,
                    "key": member.key.hex(),
                    "addresses": self._address_book.addresses(member.key),
                    "connected": self.is_connected(member.key),
                    "down_for_s": round(self.down_for_s(member.key), 1),
                    "faults": round(manager.scores.faults(member.key, now), 1),
                }
                for member in self.trust_store.current.charter.members
                if member.key != self.key
            ],
            "counters": dict(self.counters),
        }
