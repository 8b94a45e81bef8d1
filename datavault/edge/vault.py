"""The EdgeVault joins an edge's store to the network, and runs its background tasks."""

from collections import Counter
from pathlib import Path
from typing import Any

import trio

from peerloom.datavault.edge.check import EdgeCheckReport, check_edge
from peerloom.datavault.edge.clones import CloneDetector
from peerloom.datavault.edge.drain import drain_edge
from peerloom.datavault.edge.reads import ReadHandlers
from peerloom.datavault.edge.repair import Repair
from peerloom.datavault.edge.states import EdgeStates
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.edge.uploads.handlers import UploadHandlers
from peerloom.datavault.edge.uploads.replication import ReplicationQueue
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import ANNOUNCEMENTS, Cursor, JournalPage
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store import scrub
from peerloom.datavault.store.background import keep_running
from peerloom.datavault.store.journal_reader import JournalReader
from peerloom.netflow.base.tasks import Signal
from peerloom.netflow.peer import Peer

EVERYWHERE = (BlobKind.CHUNK, BlobKind.RECORD, BlobKind.ORDER, BlobKind.TOKEN)
_TICK_S = 5.0  # Time alone can end a grace period, and another process can find damage.
_SPOT_CHECK_S = 15.0
_COUNTED_PER_S = 50_000  # Counting copies reads every unsettled shard, so it is done less often when there are many.
_EDGES_PER_INTERVAL = 4  # Larger networks announce less often, since every edge reads every announcement.


class EdgeVault:
    def __init__(self, folder: Path, peer: Peer, *, quota_bytes: int | None = None) -> None:
        self.store = EdgeStore(folder, peer.trust_store, peer.seams, quota_bytes)
        self._peer = peer
        self._offload = peer.seams.offload
        self._changed = Signal()
        self._announced: tuple[Cursor, bool, bool] = (self.store.journal.head(), False, False)
        self._copies: Counter[int] = Counter()  # The shards that are not settled, by their number of copies.
        self._next_count_at = 0.0
        self._clones = CloneDetector()
        self._edge_states = EdgeStates(peer, self.store)
        self._replication = ReplicationQueue(peer, self.store, self._edge_states, self._changed.fire)
        self.journal_reader = JournalReader(peer, self.store, EVERYWHERE)
        self.journal_reader.on_page = self._on_page
        self.repair = Repair(peer, self.store, self._edge_states, self._replication, self.journal_reader)
        UploadHandlers(peer, self._replication, self._edge_states)
        ReadHandlers(peer, self.store, self._clones, self._changed.fire)

    async def run(self, task_status: Any = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self._replication.run)
            nursery.start_soon(self.journal_reader.follow)
            for step in (self._announce, self._repair, self._spot_check, self._maintain, self._scrub):
                nursery.start_soon(keep_running, step, self._peer.counters)
            task_status.started()

    def status(self) -> dict[str, Any]:
        store, totals = self.store, self.store.blobs.totals
        trust = self._peer.trust_store.current
        target = self._edge_states.view().target
        return {
            "shards": totals.counts.get(BlobKind.SHARD, 0),
            "shard_bytes": totals.sizes.get(BlobKind.SHARD, 0),
            "artifact_bytes": totals.sizes.get(BlobKind.CHUNK, 0),
            "records": totals.counts.get(BlobKind.RECORD, 0),
            "erased": totals.counts.get(BlobKind.TOKEN, 0),
            "used_bytes": store.used_bytes,
            "quota_bytes": store.quota_bytes,
            "full": store.full,
            "leaving": store.leaving,
            "copies_target": target,
            "copies_fewest": min([target, *self._copies]),
            "short": sum(count for copies, count in self._copies.items() if copies < target),
            "unsettled": self._copies.total(),
            "cloned": [edge.name for edge in trust.edges if self._clones.is_cloned(edge.key)],
            "damaged": totals.damaged,
            "damage_found": store.blobs.damage_found,
            "queued_bytes": sum(self._replication.queued_bytes.values()),
        }

    def close(self) -> None:
        self.store.close()

    async def check(self) -> EdgeCheckReport:
        return await check_edge(self.store, self._peer, self._peer.key)

    async def drain(self) -> int:
        """Take no more shards, and return their count once other edges have proved copies of them all.

        Call it while `run` runs. If some shard cannot be placed, it raises and the edge stays in service.
        """
        return await drain_edge(self._peer, self.store, self._edge_states, self._replication, self.repair)

    def _on_page(self, edge: bytes, page: JournalPage) -> None:
        self._edge_states.update(edge, full=page.full, leaving=page.leaving)
        if page.reader_cloned:
            self._clones.report(self._peer.key)

    def _announce_s(self) -> float:
        trust = self._peer.trust_store.current
        return policy_of(trust).announce_s * max(1, len(trust.edges) / _EDGES_PER_INTERVAL)

    async def _announce(self) -> None:
        await self._changed.wait(_TICK_S)
        await trio.sleep(self._announce_s())

        def publish() -> tuple[JournalPage, Cursor]:
            self.store.room_bytes()
            self.store.journal.publish()
            return self.store.page(self._announced[0]), self.store.journal.head()

        page, head = await self._offload(publish)
        state = (head if page.more else page.cursor, page.full, page.leaving)
        if state != self._announced:
            self._announced = state
            await self._peer.gossip(ANNOUNCEMENTS, page)

    async def _repair(self) -> None:
        # By the end of the wait, the other holders of a shard announced before it have announced theirs.
        announced = self._announced[0].seq
        await trio.sleep(2 * self._announce_s())
        await self.repair.notice_changes()
        await self.repair.round(announced)
        if trio.current_time() >= self._next_count_at:
            view, copies = self._edge_states.view(), Counter[int]()
            for holders, count in await self._offload(self.store.replicas.unsettled, announced):
                copies[view.counted(holders)] += count
            self._copies, self._next_count_at = copies, trio.current_time() + copies.total() / _COUNTED_PER_S

    async def _spot_check(self) -> None:
        await trio.sleep(_SPOT_CHECK_S)
        await self.repair.verifier.spot_check()

    async def _maintain(self) -> None:
        await scrub.compact_and_refetch(self.store, self.journal_reader, waste=0.01 if self.store.full else 0.25)

    async def _scrub(self) -> None:
        await scrub.scrub(self.store)
