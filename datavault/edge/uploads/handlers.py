"""Taking uploads and questions about tags from anyone, and copies from other edges.

A caller's address is used only to rate-limit it, and is passed on to nothing else.
"""

import functools
from collections.abc import Iterable

import trio

from peerloom.datavault.edge.states import EdgeStates
from peerloom.datavault.edge.uploads.quorum_write import QuorumWrite
from peerloom.datavault.edge.uploads.rate_limit import UploadRateLimiter
from peerloom.datavault.edge.uploads.replication import Delivery, ReplicationQueue
from peerloom.datavault.edge.uploads.tags import answer_tag_query, count_unknown_tags
from peerloom.datavault.exchange.admission import admit
from peerloom.datavault.exchange.blob import Blob, BlobKind
from peerloom.datavault.exchange.methods import COPY, PUT, TAGS, Copy, Put, Receipts, TagQuery, TagStates
from peerloom.datavault.policy import quorum_of
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.errors import MalformedError, RefusedError, UntrustedError
from peerloom.netflow.methods import Caller
from peerloom.netflow.peer import Peer

_LINGER_S = 0.5  # For the last copies, once there is a quorum. They go on travelling after the answer.
_OVERDUE_S = 3.0  # Then further edges are asked. A guess: several round trips and a sync.
_OVERDUE_BYTES_PER_S = 10**6
_GIVE_UP_S = 45.0


class UploadHandlers:
    def __init__(self, peer: Peer, replication: ReplicationQueue, edge_states: EdgeStates) -> None:
        self._peer = peer
        self._replication = replication
        self._edge_states = edge_states
        self._limiter = UploadRateLimiter()
        self._store = replication.store
        peer.serve(TAGS, self._look_up)
        peer.serve(PUT, self._put)
        peer.serve(COPY, self._copy)

    async def _put(self, caller: Caller, put: Put) -> Receipts:
        try:
            if put.kind not in (BlobKind.SHARD, BlobKind.TOKEN) and not caller.may("studio"):
                raise RefusedError("forbidden", f"only the studio may store a {put.kind.name.lower()}")
            if caller.member is None:
                await self._charge(caller, put)
        except RefusedError as error:
            self._peer.counters[f"upload_{error.reason}"] += 1
            raise
        return await self._replicate(self._admit(caller, [(put.kind, data) for data in put.blobs]))

    async def _charge(self, caller: Caller, put: Put) -> None:
        now = trio.current_time()
        if put.kind != BlobKind.TOKEN:
            self._limiter.charge(caller, put, self._peer.trust_store.current, self._peer.seams.now(), now)
            return
        self._limiter.charge_tags(caller, "token", len(put.blobs), now)
        # A token that matches a shard was paid for with that shard's upload.
        if unmatched := await count_unknown_tags(self._peer, self._store, list(map(erasure_tag, put.blobs))):
            self._limiter.charge_claims(caller, unmatched, trio.current_time())

    async def _look_up(self, caller: Caller, query: TagQuery) -> TagStates:
        if caller.member is None:
            self._limiter.charge_tags(caller, "query", len(query.tags), trio.current_time())
        return await answer_tag_query(self._peer, self._store, query)

    async def _copy(self, caller: Caller, copy: Copy) -> Receipts:
        if caller.member is None or caller.member.role != "edge":
            raise RefusedError("forbidden", "only an edge may pass on copies")
        delivery = await self._replication.deliver(self._peer.key, self._admit(caller, copy.blobs, lenient=True))
        return Receipts((delivery.receipt,) if delivery.receipt else (), delivery.problem)

    def _admit(self, caller: Caller, items: Iterable[tuple[BlobKind, bytes]], lenient: bool = False) -> list[Blob]:
        """When `lenient`, a blob signed with a key that is not current here is left out, and the rest go on."""
        blobs = []
        for kind, data in items:
            try:
                blobs.append(admit(kind, data, self._peer.trust_store.current))
            except UntrustedError as error:
                self._peer.counters["untrusted_vault_blob"] += 1
                if not lenient:
                    raise RefusedError("untrusted", str(error)) from error
            except MalformedError as error:
                self._peer.counters["malformed_upload"] += 1
                self._peer.penalize(caller, "bad_upload")
                raise RefusedError("malformed", str(error)) from error
        return blobs

    async def _replicate(self, blobs: list[Blob]) -> Receipts:
        trust = self._peer.trust_store.current
        write = QuorumWrite(blobs, [edge.key for edge in trust.edges], self._edge_states.view(), quorum_of(trust))
        upload = _Upload(write, self._replication)
        await upload.run(_OVERDUE_S + sum(len(blob.data) for blob in blobs) / _OVERDUE_BYTES_PER_S)
        if write.has_quorum:
            self._peer.counters[f"{blobs[0].kind.name.lower()}s_acknowledged"] += len(blobs)
            return Receipts(tuple(upload.receipts))
        self._peer.counters["upload_without_quorum"] += 1
        return Receipts(tuple(upload.receipts), upload.problem)


class _Upload:
    """Drives a QuorumWrite from the replication queue's callbacks, so that the caller's task wakes once."""

    def __init__(self, write: QuorumWrite, replication: ReplicationQueue) -> None:
        self.receipts: dict[bytes, None] = {}
        self.problem = ""
        self._write = write
        self._replication = replication
        self._answered = trio.Event()
        self._round = trio.CancelScope()

    async def run(self, overdue_s: float) -> None:
        give_up = trio.current_time() + _GIVE_UP_S
        overdue = False
        while not self._answered.is_set() and not self._write.has_quorum and trio.current_time() < give_up:
            with trio.move_on_at(min(give_up, trio.current_time() + overdue_s)) as self._round:
                self._advance(overdue)
                await self._answered.wait()
            overdue = True

    def _advance(self, overdue: bool = False) -> None:
        for edge, sent in self._write.next_sends(overdue).items():
            self._replication.send(edge, sent, functools.partial(self._delivered, sent))
        if not self._write.is_waiting:
            self._answered.set()
        elif self._write.has_quorum:
            self._round.deadline = min(self._round.deadline, trio.current_time() + _LINGER_S)

    def _delivered(self, sent: list[Blob], delivery: Delivery) -> None:
        self._write.answered(delivery.edge, sent, delivery.cids)
        self.problem = delivery.problem or self.problem
        if delivery.receipt:
            self.receipts[delivery.receipt] = None
        self._advance()
