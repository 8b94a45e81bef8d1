"""Handing an edge's shards over before it leaves. It deletes nothing, so stopping half way is safe."""

import trio

from peerloom.datavault.edge.repair import Repair
from peerloom.datavault.edge.replicas import ShardCopies
from peerloom.datavault.edge.states import EdgeStates
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.edge.uploads.replication import ReplicationQueue
from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.peer import Peer

_TRIES = 8
_RETRY_S = 3.0  # All the tries together outlast the back-off from an edge, and another edge's offer to send.


async def drain_edge(
    peer: Peer, store: EdgeStore, edge_states: EdgeStates, replication: ReplicationQueue, repair: Repair
) -> int:
    """Returns the number of shards here, once other edges have proved enough copies of each."""

    async def hand_out(shards: list[ShardCopies], tries: int) -> int:
        """Copy shards to other edges. Returns how many still have too few copies there.

        An edge that is down does not lower the number of copies wanted.
        """
        for attempt in range(tries):
            await trio.sleep(_RETRY_S if attempt > 1 else 0)
            await repair.place(shards)
            view = edge_states.view()
            wanted = max(1, min(2, len(peer.edges())), min(view.copies, len(view.in_service)))
            proven = await repair.proven(shards, view)
            lacking = [shard.id for shard in shards if proven[shard.cid] < wanted]
            if not (shards := await peer.seams.offload(store.replicas.by_id, lacking)):
                break
        return len(shards)

    store.leaving = True
    try:
        await replication.deliver(peer.key, [])  # What was being stored is in the index after this.
        last_id = total = short = 0
        while shards := await peer.seams.offload(store.replicas.after, last_id):
            last_id, total = shards[-1].id, total + len(shards)
            short += await hand_out(shards, 2 if short else _TRIES)
        if short:
            raise UnreachableError(
                f"{short} of {total} shards could not be given enough copies, since too few other edges are up "
                "and have room; this edge stays in service"
            )
    except BaseException:
        store.leaving = False
        raise
    return total
