"""Sending blobs to an edge, this one included.

Whatever queues up for an edge while one delivery is under way shares the next: one message, one sync, one signature.
So does whatever has reached this machine by the time that a delivery starts. No timer holds a delivery back.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import trio

from peerloom.datavault.edge.states import EdgeStates
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.blob import Blob, BlobKind
from peerloom.datavault.exchange.methods import BATCH_BLOBS_MAX, BATCH_BYTES, COPY, Copy
from peerloom.datavault.exchange.receipts import sign_receipt, verify_receipt
from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError, UntrustedError
from peerloom.netflow.peer import Peer

QUEUE_BYTES_MAX = 128 * 2**20  # For each edge. Queues share their blobs.
_QUEUED_BLOB_BYTES = 1024  # Besides its size.
_LOCAL_BATCH_BYTES = 32 * 2**20
_GATHER_TURNS = 10  # Of the event loop. A request takes a few to get from its socket to a queue.
_SENDERS_MAX = 3  # To another edge, so that its disk and the link work at once.

logger = logging.getLogger(__name__)


class Delivery(NamedTuple):
    edge: bytes
    receipt: bytes = b""
    cids: frozenset[bytes] = frozenset()  # Those on the receipt.
    problem: str = ""  # Why others are not. Empty when the edge was not reached.


class _Request(NamedTuple):
    blobs: Sequence[Blob]
    size: int
    done: Callable[[Delivery], None]


class ReplicationQueue:
    def __init__(self, peer: Peer, store: EdgeStore, edge_states: EdgeStates, on_stored: Callable[[], None]) -> None:
        self.queued_bytes: Counter[bytes] = Counter()
        self._peer = peer
        self.store = store
        self._edge_states = edge_states
        self._on_stored = on_stored
        self._queues: dict[bytes, deque[_Request]] = defaultdict(deque)
        self._senders: Counter[bytes] = Counter()
        self._nursery: trio.Nursery | None = None
        self._stopped = False

    async def run(self, task_status: Any = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                for edge in self._queues:
                    self._start_sender(edge)
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._stopped = True
                for edge, queue in self._queues.items():
                    while queue:
                        self._finish([queue.popleft()], Delivery(edge))

    def send(self, edge: bytes, blobs: Sequence[Blob], done: Callable[[Delivery], None]) -> None:
        """Queue one message's worth of blobs. `done` is always called, once."""
        size = sum(len(blob.data) + _QUEUED_BLOB_BYTES for blob in blobs)
        if self._stopped or self.queued_bytes[edge] + size > QUEUE_BYTES_MAX:
            self._peer.counters["copy_queue_full"] += 1
            done(Delivery(edge, problem="busy"))
            return
        self._queues[edge].append(_Request(blobs, size, done))
        self.queued_bytes[edge] += size
        self._start_sender(edge)

    async def deliver(self, edge: bytes, blobs: Sequence[Blob]) -> Delivery:
        sender, receiver = trio.open_memory_channel[Delivery](1)
        self.send(edge, blobs, sender.send_nowait)
        return await receiver.receive()

    def _start_sender(self, edge: bytes) -> None:
        wanted = 1 if edge == self._peer.key else min(_SENDERS_MAX, 1 + self.queued_bytes[edge] // BATCH_BYTES)
        if self._nursery is not None and self._senders[edge] < wanted:
            self._senders[edge] += 1
            self._nursery.start_soon(self._send_queued, edge)

    async def _send_queued(self, edge: bytes) -> None:
        queue, local = self._queues[edge], edge == self._peer.key
        try:
            while queue:
                for _ in range(_GATHER_TURNS):
                    await trio.lowlevel.checkpoint()
                if not queue:
                    break  # Another sender took it.
                requests = _next_requests(queue, _LOCAL_BATCH_BYTES if local else BATCH_BYTES)
                blobs = [blob for request in requests for blob in request.blobs]
                delivery = Delivery(edge)
                try:
                    delivery = await (self._store(blobs) if local else self._forward(edge, blobs))
                finally:
                    self._finish(requests, delivery)
        finally:
            self._senders[edge] -= 1

    def _finish(self, requests: Sequence[_Request], delivery: Delivery) -> None:
        for request in requests:
            self.queued_bytes[delivery.edge] -= request.size
            request.done(delivery)

    async def _store(self, blobs: Sequence[Blob]) -> Delivery:
        me, key = self._peer.key, self._peer.signing_key
        assert key is not None
        if self.store.leaving:
            return Delivery(me, problem="leaving")
        try:
            cids = await self._peer.seams.offload(self.store.accept, blobs)
        except StorageError as error:
            logger.warning("%s", error)
            self._peer.counters["vault_disk_errors"] += 1
            return Delivery(me, problem="full")
        self._on_stored()
        if self.store.tombstones.kept_out:
            self._peer.counters["shards_kept_out"] = self.store.tombstones.kept_out
        if refused := len(blobs) - len(cids):
            self._peer.counters["refused_full"] += refused
        receipt = sign_receipt(key, self._peer.trust_store.current, cids) if cids else b""
        return Delivery(me, receipt, frozenset(cids), "full" if refused else "")

    async def _forward(self, edge: bytes, blobs: Sequence[Blob]) -> Delivery:
        delivery = Delivery(edge)
        try:
            answer = await self._peer.call(edge, COPY, Copy(tuple((blob.kind, blob.data) for blob in blobs)))
            delivery = Delivery(edge, problem=answer.problem)
            for signed in answer.signed[:1]:
                receipt = verify_receipt(signed, self._peer.trust_store.current)
                if receipt.edge != edge:
                    raise UntrustedError("the receipt is another edge's")
                delivery = Delivery(edge, signed, frozenset(receipt.cids), answer.problem)
        except RefusedError as error:
            delivery = Delivery(edge, problem=error.reason)
        except (MalformedError, UntrustedError):
            self._peer.penalize(edge, "bad_receipt")
        except UnreachableError:
            pass
        if any(blob.kind == BlobKind.SHARD and blob.cid not in delivery.cids for blob in blobs):
            self._edge_states.refused(edge, delivery.problem)
        return delivery


def _next_requests(queue: deque[_Request], size_max: int) -> list[_Request]:
    requests = [queue.popleft()]
    count, size = len(requests[0].blobs), requests[0].size
    while queue and count + len(queue[0].blobs) <= BATCH_BLOBS_MAX and size + queue[0].size <= size_max:
        requests.append(queue.popleft())
        count, size = count + len(requests[-1].blobs), size + requests[-1].size
    return requests
