"""What stands between streams and the GossipSub router: framing, subscriptions, signatures and duplicates.

It takes the place of libp2p's Pubsub, and the router reads the attributes that it shares with that class.
A message reaches the router only once it is known to be signed by a member and to decode.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, cast

import trio
from google.protobuf.message import DecodeError
from libp2p.peer.id import ID
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.rpc_queue import RpcQueue
from libp2p.pubsub.validators import PUBSUB_SIGNING_PREFIX, signature_validator
from libp2p.utils.varint import encode_varint_prefixed

from peerloom.netflow.base.errors import MalformedError, UntrustedError
from peerloom.netflow.base.rate_limits import TokenBucket
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import Signal
from peerloom.netflow.links.libp2p.gossipsub.identity import peer_id, private_key
from peerloom.netflow.links.libp2p.gossipsub.router import HEARTBEAT_S, PROTOCOL, Router
from peerloom.netflow.links.libp2p.identity import key_of
from peerloom.netflow.links.libp2p.negotiation import confirm, offer, read_varint
from peerloom.netflow.links.libp2p.stream import YamuxStream
from peerloom.netflow.links.sockets.buffered import throttle
from peerloom.netflow.methods import GOSSIP_BYTES_MAX, NAME_BYTES_MAX
from peerloom.netflow.signing import SigningKey

_RPC_BYTES_MAX = 2 * GOSSIP_BYTES_MAX
_QUEUE_MAX = 128  # For each neighbour.
_SEEN_MAX = 2**15  # Message ids. A replay older than these is delivered again, so handlers must be idempotent.
_TOPICS_MAX = 64
_ENTRIES_PER_S = 500  # Messages, offers and requests that one neighbour may send. Past it, we read more slowly.


class _Seen(dict[bytes, None]):
    has = dict.__contains__

    def add(self, message_id: bytes) -> None:
        if len(self) >= _SEEN_MAX:
            for old in list(itertools.islice(self, _SEEN_MAX // 4)):
                del self[old]
        self[message_id] = None


class _Queue(RpcQueue):
    def __init__(self, counters: Counter[str]) -> None:
        super().__init__(_QUEUE_MAX, _RPC_BYTES_MAX)
        self._counters = counters

    def push(self, rpc: rpc_pb2.RPC, priority: bool = False) -> bool:
        if not (pushed := super().push(rpc, priority)):
            self._counters["gossip_queue_full"] += 1
        return pushed


def _subscriptions(topics: Iterable[str]) -> rpc_pb2.RPC:
    return rpc_pb2.RPC(subscriptions=[rpc_pb2.RPC.SubOpts(subscribe=True, topicid=topic) for topic in topics])


class Pubsub:
    def __init__(
        self, key: SigningKey, seams: Seams, counters: Counter[str], admit: Callable[[bytes, str, bytes], bool]
    ) -> None:
        """`admit(author, topic, data)` delivers a new signed message, and says whether to pass it on."""
        self.peer_queues: dict[ID, RpcQueue] = {}
        self.peers = self.peer_queues
        self.peer_topics: dict[str, set[ID]] = {}
        self.seen_messages = _Seen()
        self._id = peer_id(key.public)
        self._signer = private_key(key)
        self._counters = counters
        self._admit = admit
        self._number = seams.rng.getrandbits(62)  # Not the time, which repeats after a quick restart.
        self._readers: dict[ID, YamuxStream] = {}
        self._changed = Signal()
        self._router = Router(seams.rng)
        self._router.attach(cast(Any, self))

    @staticmethod
    def get_message_id(message: rpc_pb2.Message) -> bytes:
        return message.from_id + message.seqno

    def mesh_sizes(self) -> dict[str, int]:
        return {topic: len(mesh) for topic, mesh in self._router.mesh.items()}

    def join(self, topic: str) -> None:
        for queue in self.peer_queues.values():
            queue.push(_subscriptions([topic]), priority=True)
        self._router.join_now(topic)
        self._changed.fire()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            if await self._router.beat():
                self._changed.fire()
            await trio.sleep(HEARTBEAT_S)

    async def publish(self, topic: str, data: bytes) -> None:
        self._number += 1
        message = rpc_pb2.Message(
            from_id=self._id.to_bytes(), data=data, seqno=self._number.to_bytes(8), topicIDs=[topic]
        )
        message.signature = self._signer.sign(PUBSUB_SIGNING_PREFIX.encode() + message.SerializeToString())
        await self._forward(self._id, message)

    async def _forward(self, forwarder: ID, message: rpc_pb2.Message) -> None:
        self.seen_messages.add(self.get_message_id(message))
        await self._router.publish(forwarder, message)
        self._router._pending_messages.clear()  # Copies for peers that may subscribe later. Those pull instead.
        self._changed.fire()

    async def send_to(self, key: bytes, stream: YamuxStream) -> None:
        """Send gossip to `key` until the stream fails. One call at a time for each key."""
        neighbour = peer_id(key)
        queue = self.peer_queues[neighbour] = _Queue(self._counters)
        try:
            self._router.add_peer(neighbour, PROTOCOL)
            hello = encode_varint_prefixed(_subscriptions(self._router.mesh).SerializeToString())
            await stream.write(offer(PROTOCOL) + hello)
            for topic in list(self._router.mesh):
                if neighbour in self.peer_topics.get(topic, ()):
                    await self._router.on_peer_subscribed(neighbour, topic)
            await confirm(stream, PROTOCOL)
            with trio.CancelScope() as stream.on_reset:
                stream.wake()
                while rpc := await queue.pop():
                    await stream.write(encode_varint_prefixed(rpc.SerializeToString()))
        finally:
            del self.peer_queues[neighbour]
            self._router.remove_peer(neighbour)
            self._changed.fire()

    async def receive_from(self, key: bytes, stream: YamuxStream) -> None:
        """Raises MalformedError or UntrustedError for something that no honest neighbour passes on."""
        neighbour = peer_id(key)
        self._readers[neighbour] = stream
        rate_limit = TokenBucket(_ENTRIES_PER_S, 4 * _ENTRIES_PER_S)
        try:
            while await stream.wait_for_bytes():
                try:
                    rpc = rpc_pb2.RPC.FromString(
                        bytes(await stream.read_exactly(await read_varint(stream, _RPC_BYTES_MAX)))
                    )
                except DecodeError:
                    raise MalformedError("a gossip frame is not valid protobuf") from None
                control = rpc.control
                wanted = sum(len(request.messageIDs) for request in control.iwant)
                entries = len(rpc.publish) + len(control.ihave) + len(control.graft) + len(control.prune) + wanted
                await throttle(rate_limit, 1 + entries)
                await self._handle(neighbour, rpc)
                if stream.unread:
                    await trio.lowlevel.checkpoint()  # Let the queues drain during a burst.
        finally:
            if self._readers.get(neighbour) is stream:  # Otherwise it has subscribed again, on a newer stream.
                del self._readers[neighbour]
                for topic in list(self.peer_topics):
                    self._unsubscribe(neighbour, topic)

    async def _handle(self, neighbour: ID, rpc: rpc_pb2.RPC) -> None:
        control = rpc.control
        topics = [entry.topicid for entry in rpc.subscriptions]
        topics += [entry.topicID for entries in (control.ihave, control.graft, control.prune) for entry in entries]
        # Protobuf hands over bytes where a string is not UTF-8.
        if not all(isinstance(topic, str) and len(topic) <= NAME_BYTES_MAX for topic in topics):
            raise MalformedError("a gossip topic is not a short text")
        for entry in rpc.subscriptions:
            if not entry.subscribe:
                self._unsubscribe(neighbour, entry.topicid)
                continue
            if sum(neighbour in subscribers for subscribers in self.peer_topics.values()) >= _TOPICS_MAX:
                raise MalformedError(f"a neighbour subscribed to more than {_TOPICS_MAX} topics")
            self.peer_topics.setdefault(entry.topicid, set()).add(neighbour)
            await self._router.on_peer_subscribed(neighbour, entry.topicid)
        for message in rpc.publish:
            await self._take(neighbour, message)
        if rpc.HasField("control"):
            control.ClearField("idontwant")  # Not part of this protocol version.
            await self._router.handle_rpc(rpc, neighbour)
        if topics:
            self._changed.fire()

    def _unsubscribe(self, neighbour: ID, topic: str) -> None:
        self._router.mesh.get(topic, set()).discard(neighbour)
        self.peer_topics.get(topic, set()).discard(neighbour)
        if not self.peer_topics.get(topic):
            self.peer_topics.pop(topic, None)

    async def _take(self, neighbour: ID, message: rpc_pb2.Message) -> None:
        # After a restart, our own earlier messages are not among those seen.
        if self.seen_messages.has(self.get_message_id(message)) or message.from_id == self._id.to_bytes():
            return
        author = key_of(message.from_id)
        if len(message.seqno) != 8 or len(message.topicIDs) != 1 or len(message.data) > GOSSIP_BYTES_MAX:
            raise MalformedError("a gossip message breaks its limits")
        if message.topicIDs[0] not in self._router.mesh:
            return
        # A copy without `key` and unknown fields, which the signature does not cover.
        clean = rpc_pb2.Message(
            from_id=message.from_id,
            data=message.data,
            seqno=message.seqno,
            topicIDs=message.topicIDs,
            signature=message.signature,
        )
        if not signature_validator(clean):
            raise UntrustedError("a gossip message has a bad signature")
        if self._admit(author, clean.topicIDs[0], clean.data):
            await self._forward(neighbour, clean)
