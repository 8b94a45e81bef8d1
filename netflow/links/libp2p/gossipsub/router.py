"""libp2p's GossipSub router, on trio's clock and the node's own randomness, and with a mesh of bounded size."""

import random
from collections.abc import Iterable
from typing import Any

import trio
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11, GossipSub
from libp2p.pubsub.mcache import MessageCache
from libp2p.pubsub.pb import rpc_pb2

PROTOCOL = PROTOCOL_ID_V11
HEARTBEAT_S = 1.0
MESH_MAX = 8  # So also the most copies of a message that one node pushes.
_MESH = 6
_MESH_MIN = 4
_BACK_OFF_S = 10


class _Cache(MessageCache):
    def window(self, topic: str) -> list[bytes]:
        """Leave out the newest messages. They are still on their way, and an offer would cost extra copies."""
        return [
            entry.mid for entries in self.history[1 : self.window_size] for entry in entries if topic in entry.topics
        ]


class Router(GossipSub):
    def __init__(self, rng: random.Random) -> None:
        # The stock protections silently drop honest bursts. `pubsub` has its own rate limits and penalties.
        super().__init__(
            [PROTOCOL],
            _MESH,
            _MESH_MIN,
            MESH_MAX,
            prune_back_off=_BACK_OFF_S,
            adaptive_gossip_enabled=False,
            spam_protection_enabled=False,
            eclipse_protection_enabled=False,
        )
        self.scorer = None
        self.mcache = _Cache(3, 5)
        self._rng = rng
        self._backed_off: dict[tuple[ID, str], float] = {}

    def join_now(self, topic: str) -> None:
        """The stock `join`, for callers that cannot await."""
        assert self.pubsub is not None
        mesh = self.mesh.setdefault(topic, set())
        self.fanout.pop(topic, None)
        if topic in self.pubsub.peer_topics:
            graft = rpc_pb2.RPC(control=rpc_pb2.ControlMessage(graft=[rpc_pb2.ControlGraft(topicID=topic)]))
            for peer in self._get_in_topic_gossipsub_peers_from_minus(topic, _MESH - len(mesh), mesh):
                mesh.add(peer)
                self.send_rpc(peer, graft, priority=True)

    async def beat(self) -> bool:
        """One heartbeat: repair the mesh, and send IHAVE. False if no other is needed until something changes."""
        assert self.pubsub is not None
        grafts, prunes = self.mesh_heartbeat()
        await self._emit_control_msgs(grafts, prunes, self._offers())
        self.mcache.shift()
        self.recent_message_deliveries.clear()  # Only ever appended to.
        subscribers = self.pubsub.peer_topics
        is_thin = any(len(mesh) < min(_MESH_MIN, len(subscribers.get(topic, ()))) for topic, mesh in self.mesh.items())
        return is_thin or bool(self.mcache.msgs)

    def _offers(self) -> dict[ID, dict[str, list[bytes]]]:
        """Unlike the stock method, this includes peers that were just pruned, which need offers most."""
        assert self.pubsub is not None
        offers: dict[ID, dict[str, list[bytes]]] = {}
        for topic, served in (self.fanout | self.mesh).items():
            if ids := self.mcache.window(topic):
                for peer in self.select_from_minus(_MESH, self.pubsub.peer_topics.get(topic, ()), served):
                    offers.setdefault(peer, {})[topic] = ids
        return offers

    async def handle_graft(self, graft_msg: rpc_pb2.ControlGraft, sender_peer_id: ID) -> None:
        mesh = self.mesh.get(graft_msg.topicID, set())
        is_full = len(mesh) >= MESH_MAX and sender_peer_id not in mesh
        # An early graft does not lengthen the wait, as it does in stock: two peers could keep each other out for ever.
        if is_full or self._check_back_off(sender_peer_id, graft_msg.topicID):
            await self.emit_prune(graft_msg.topicID, sender_peer_id, False, False)
        else:
            await super().handle_graft(graft_msg, sender_peer_id)

    async def handle_prune(self, prune_msg: rpc_pb2.ControlPrune, sender_peer_id: ID) -> None:
        """Unlike the stock method, this dials no peer that the message suggests."""
        if prune_msg.topicID in self.mesh:
            self.mesh[prune_msg.topicID].discard(sender_peer_id)
            self._backed_off[sender_peer_id, prune_msg.topicID] = trio.current_time() + _BACK_OFF_S

    def _check_back_off(self, peer: ID, topic: str) -> bool:
        return self._backed_off.get((peer, topic), 0.0) > trio.current_time()

    def _allow(self, *_: object) -> bool:
        return True

    _check_iwant_rate_limit = _check_ihave_rate_limit = _check_graft_flood_protection = _allow  # type: ignore[assignment]
    _check_spam_protection = _check_equivocation = _allow  # type: ignore[assignment]

    def select_from_minus(self, num_to_select: int, pool: Iterable[Any], minus: Iterable[Any]) -> list[Any]:  # type: ignore[override]
        candidates = sorted(set(pool).difference(minus), key=ID.to_bytes)
        return self._rng.sample(candidates, max(0, min(num_to_select, len(candidates))))

    def _get_peers_to_send(
        self, topic_ids: Iterable[str], msg_forwarder: ID, origin: ID, msg_id: bytes | None = None
    ) -> Iterable[ID]:
        return sorted(super()._get_peers_to_send(topic_ids, msg_forwarder, origin, msg_id), key=ID.to_bytes)
