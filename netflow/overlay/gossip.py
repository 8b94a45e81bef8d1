"""Typed topics over GossipSub, among edges and trainers. Nobody else may read, write or be an author."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import trio

from peerloom.netflow.base.errors import MalformedError, PeerloomError, UsageError
from peerloom.netflow.base.rate_limits import Backoff, TokenBucket
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import repeat
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Member
from peerloom.netflow.links.connection import Connection
from peerloom.netflow.links.libp2p.gossipsub.pubsub import Pubsub
from peerloom.netflow.links.libp2p.gossipsub.router import PROTOCOL
from peerloom.netflow.links.libp2p.stream import YamuxStream
from peerloom.netflow.links.manager import ConnectionManager
from peerloom.netflow.links.sockets.buffered import throttle
from peerloom.netflow.methods import GOSSIP_BYTES_MAX, EventT, Topic
from peerloom.netflow.signing import SigningKey

logger = logging.getLogger(__name__)

_MESSAGES_PER_S = 50  # What one author publishes. Others drop what goes beyond twice this.
_BURST = 50
_INBOX_MAX = 256  # For each topic. Beyond it, the oldest message is dropped.


def _gossips(member: Member | None) -> bool:
    return member is not None and member.role in ("edge", "trainer")


@dataclass
class _Subscription:
    topic: Topic[Any]
    handlers: list[Callable[[bytes, Any], Awaitable[None]]] = field(default_factory=list)
    inbox: deque[tuple[bytes, Any]] = field(default_factory=deque)
    is_draining: bool = False


class Gossip:
    def __init__(self, key: SigningKey, manager: ConnectionManager, seams: Seams) -> None:
        self.pubsub = Pubsub(key, seams, manager.counters, self._admit)
        self._manager = manager
        self._rng = seams.rng
        self._subscriptions: dict[str, _Subscription] = {}
        self._publish_rate = TokenBucket(_MESSAGES_PER_S, _BURST)
        self._authors: dict[bytes, TokenBucket] = {}
        self._senders: dict[bytes, tuple[Connection | None, trio.CancelScope]] = {}
        manager.protocols[PROTOCOL] = self._receive
        manager.on_change.append(self._on_change)

    def subscribe(self, topic: Topic[EventT], handler: Callable[[bytes, EventT], Awaitable[None]]) -> None:
        self._subscriptions.setdefault(topic.name, _Subscription(topic)).handlers.append(handler)
        self.pubsub.join(topic.name)

    async def publish(self, topic: Topic[EventT], message: EventT) -> None:
        data = encode(message)
        if len(data) > GOSSIP_BYTES_MAX:
            raise UsageError(f"a message on {topic.name} has {len(data)} bytes, and the limit is {GOSSIP_BYTES_MAX}")
        await throttle(self._publish_rate, 1)
        await self.pubsub.publish(topic.name, data)
        await trio.lowlevel.checkpoint()

    def _on_change(self, key: bytes) -> None:
        if key not in self._senders:
            self._senders[key] = None, trio.CancelScope()
            self._manager.nursery.start_soon(self._send, key)
        elif self._senders[key][0] is not self._manager.best_connection(key):
            self._senders[key][1].cancel()

    async def _send(self, key: bytes) -> None:
        """Keep one stream open to a member, on its best connection."""
        backoff = Backoff(0.5, 30.0)

        def best() -> Connection | None:
            connection = self._manager.best_connection(key)
            return connection if connection is not None and _gossips(connection.caller.member) else None

        async def send() -> bool:
            assert connection is not None
            stream = connection.muxer.open()
            try:
                await self.pubsub.send_to(key, stream)
            finally:
                stream.end()
            return False

        while (connection := best()) is not None:
            with trio.CancelScope() as scope:
                self._senders[key] = connection, scope
                await repeat(send, backoff, self._rng, until=lambda: best() is not connection)
        del self._senders[key]

    async def _receive(self, connection: Connection, stream: YamuxStream) -> None:
        if connection.voucher is None and _gossips(connection.caller.member):
            await self.pubsub.receive_from(connection.key, stream)
        else:
            self._manager.counters["gossip_forbidden"] += 1
            stream.end()

    def _admit(self, author: bytes, topic: str, data: bytes) -> bool:
        """Whether to deliver and forward a message. Its relayer is never penalized: its charter may differ."""
        if not _gossips(self._manager.trust_store.current.member(author)):
            self._manager.counters["gossip_unknown_author"] += 1
            return False
        rate_limit = self._authors.setdefault(author, TokenBucket(2 * _MESSAGES_PER_S, 4 * _BURST))
        if not rate_limit.take(1, trio.current_time()):
            self._manager.counters["gossip_too_fast"] += 1
            return False
        subscription = self._subscriptions[topic]
        try:
            subscription.inbox.append((author, decode(data, subscription.topic.message)))
        except MalformedError:
            self._manager.penalize(author, "gossip_malformed")
            return False
        if len(subscription.inbox) > _INBOX_MAX:
            subscription.inbox.popleft()
            self._manager.counters["gossip_inbox_full"] += 1
        if not subscription.is_draining:
            subscription.is_draining = True
            self._manager.nursery.start_soon(self._drain, subscription)
        return True

    async def _drain(self, subscription: _Subscription) -> None:
        """Handlers see a topic's messages one at a time, in order of arrival."""
        while subscription.inbox:
            author, message = subscription.inbox.popleft()
            for handler in subscription.handlers:
                try:
                    await handler(author, message)
                except* PeerloomError as errors:
                    self._manager.counters["gossip_refused"] += 1
                    logger.debug("a message on %s was refused: %s", subscription.topic.name, errors.exceptions[0])
                except* Exception:
                    self._manager.counters["handler_crashed"] += 1
                    logger.exception("the handler of %s failed", subscription.topic.name)
        subscription.is_draining = False
