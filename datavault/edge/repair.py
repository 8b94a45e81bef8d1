"""Bringing each shard to the edges that placement names.

Every holder looks after its own shards, and looks only at those that are due: new, or with changed holders. An edge
lets go of a copy only when a full set of better-ranked edges has just proved theirs.

Another edge is recorded as a holder only when its journal has been read past the shard. If that edge is later restored
to a time before it had the shard, the cursor no longer fits its journal, and the record is dropped.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

from peerloom.datavault.edge.placement import Placement, PlacementView, is_surplus, plan
from peerloom.datavault.edge.proofs import ProofVerifier
from peerloom.datavault.edge.replicas import RepairState, ShardCopies
from peerloom.datavault.edge.states import EdgeStates
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.edge.uploads.replication import ReplicationQueue
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.methods import OFFER, BlobOffer, OfferReply
from peerloom.datavault.store.journal_reader import JournalReader
from peerloom.netflow.base.errors import PeerloomError, RefusedError
from peerloom.netflow.base.tasks import gather
from peerloom.netflow.base.wire import encode
from peerloom.netflow.peer import Peer

_EDGES_AT_ONCE = 8


class Repair:
    def __init__(
        self,
        peer: Peer,
        store: EdgeStore,
        edge_states: EdgeStates,
        replication: ReplicationQueue,
        journal_reader: JournalReader,
    ) -> None:
        self._journal_reader = journal_reader
        self.verifier = ProofVerifier(peer, store, edge_states)
        self._peer = peer
        self._store = store
        self._edge_states = edge_states
        self._replication = replication
        self._offload = peer.seams.offload
        self._view: PlacementView | None = None

    async def notice_changes(self) -> None:
        """Make due whatever a change in the network may have unsettled."""
        view = self._edge_states.view()
        if view == self._view:
            return
        membership = hashlib.sha256(encode([view.target, sorted(view.in_service), sorted(view.suspected)])).digest()
        await self._offload(self._store.replicas.reconsider, membership)
        self._view = view

    async def round(self, announced_by: int) -> None:
        """Look at the due shards up to this place in the journal."""
        last = 0
        while shards := await self._offload(self._store.replicas.due, last, announced_by):
            last = shards[-1].id
            await self.notice_changes()
            await self.place(shards)
            await self._conclude(shards)

    async def place(self, shards: Sequence[ShardCopies]) -> None:
        """Copy shards to where they are lacking. Their `holders` are updated in place."""
        if (view := self._edge_states.view()).full:
            jobs = _by_edge(shards, view, lambda plan: plan.ask)
            await gather(lambda job: self._offer(*job, sending=False), jobs, _EDGES_AT_ONCE)
        jobs = _by_edge(shards, self._edge_states.view(), lambda plan: plan.send)
        await gather(lambda job: self._offer(*job, sending=True), jobs, _EDGES_AT_ONCE)

    async def proven(self, shards: Sequence[ShardCopies], view: PlacementView) -> dict[bytes, int]:
        """For each CID, how many of the other edges that should keep it prove that they do."""
        counts = dict.fromkeys((shard.cid for shard in shards), 0)
        jobs = _by_edge(shards, view, lambda plan: [edge for edge in plan.targets if edge not in view.down])
        for result in await gather(lambda job: self.verifier.examine(*job), jobs, _EDGES_AT_ONCE):
            for cid in () if isinstance(result, PeerloomError) else result:
                counts[cid] += 1
        return counts

    async def _offer(self, edge: bytes, shards: Sequence[ShardCopies], sending: bool) -> None:
        try:
            answer = await self._peer.call(edge, OFFER, BlobOffer(tuple(shard.cid for shard in shards), sending))
        except PeerloomError as error:
            self._edge_states.refused(edge, error.reason if isinstance(error, RefusedError) else "")
            return
        replies = list(zip(shards, answer.replies, strict=False))
        if OfferReply.FULL in answer.replies:
            self._edge_states.refused(edge, "full")
        if held := [shard for shard, reply in replies if reply == OfferReply.HELD]:
            await self._journal_reader.read(edge)
            await self._offload(self._store.replicas.note_holder, edge, [shard.cid for shard in held], True)
        for shard in held:
            shard.holders.append(edge)
        wanted = [shard for shard, reply in replies if reply == OfferReply.WANTED and sending]
        for batch in batches(wanted, lambda shard: shard.size):
            blobs = await self._offload(self._store.blobs.get_many, [shard.cid for shard in batch])
            delivery = await self._replication.deliver(edge, blobs)
            copied = [shard for shard in batch if shard.cid in delivery.cids]
            self._peer.counters["shards_copied"] += len(copied)
            for shard in copied:  # The store learns it from that edge's journal, and the shard is due till then.
                shard.holders.append(edge)
            if len(copied) < len(blobs):
                return

    async def _conclude(self, shards: Sequence[ShardCopies]) -> None:
        await self.notice_changes()
        view = self._view
        assert view is not None
        states, surplus = {}, []
        for shard in shards:
            found = plan(shard.cid, shard.holders, view)
            if is_surplus(found, view):
                if view.down.isdisjoint(found.targets):
                    surplus.append(shard)
                else:
                    states[shard.id] = RepairState.WAITING
            elif not found.send:
                in_place = found.ideal and len(found.targets) >= view.target
                states[shard.id] = RepairState.SETTLED if in_place else RepairState.WAITING
        await self._offload(self._store.replicas.set_states, states, {shard.id: shard.holders for shard in shards})
        spare = [cid for cid, count in (await self.proven(surplus, view)).items() if count >= view.copies]
        if spare:
            await self._offload(self._store.hand_over, spare)
            self._peer.counters["shards_handed_over"] += len(spare)


def _by_edge(
    shards: Sequence[ShardCopies], view: PlacementView, pick: Callable[[Placement], list[bytes]]
) -> list[tuple[bytes, list[ShardCopies]]]:
    jobs = defaultdict(list)
    for shard in shards:
        for edge in pick(plan(shard.cid, shard.holders, view)):
            jobs[edge].append(shard)
    return list(jobs.items())
