"""The Keeper joins an edge's store to the network, and runs its chores."""

from collections import Counter
from pathlib import Path
from typing import Any

import trio

from peerloom.datavault.chores import repeat
from peerloom.datavault.exchange.methods import ANNOUNCEMENTS, Cursor, Page
from peerloom.datavault.exchange.puller import Puller
from peerloom.datavault.keeper.check import EdgeCheckReport, check_edge
from peerloom.datavault.keeper.clones import CloneDetector
from peerloom.datavault.keeper.drain import Drain
from peerloom.datavault.keeper.inventory import Inventory
from peerloom.datavault.keeper.lending import Lending
from peerloom.datavault.keeper.neighbours import Neighbours
from peerloom.datavault.keeper.repair import Repair
from peerloom.datavault.keeper.uploads.couriers import Couriers
from peerloom.datavault.keeper.uploads.intake import Intake
from peerloom.datavault.policy import policy_of
from peerloom.datavault.store import scrub
from peerloom.datavault.store.blob import Kind
from peerloom.netflow.peer import Peer
from peerloom.netflow.waking import Signal

EVERYWHERE = (Kind.CHUNK, Kind.RECORD, Kind.ORDER, Kind.TOKEN)
_TICK_S = 5.0  # Time alone can end a grace period, and another process can find damage.
_SPOT_CHECK_S = 15.0
_COUNTED_PER_S = 50_000  # Counting copies reads every unsettled shard, so it is done less often when there are many.
_EDGES_PER_INTERVAL = 4  # Larger networks announce less often, since every edge reads every announcement.


class Keeper:
    def __init__(self, folder: Path, peer: Peer, *, quota_bytes: int | None = None) -> None:
        self.inventory = Inventory(folder, peer.trust, peer.seams, quota_bytes)
        self._peer = peer
        self._offload = peer.seams.offload
        self._news = Signal()
        self._announced: tuple[Cursor, bool, bool] = (self.inventory.head(), False, False)
        self._copies: Counter[int] = Counter()  # The shards that are not settled, by their number of copies.
        self._next_count_at = 0.0
        self._clones = CloneDetector()
        self._neighbours = Neighbours(peer, self.inventory)
        self._couriers = Couriers(peer, self.inventory, self._neighbours, self._news.fire)
        self.puller = Puller(peer, self.inventory, EVERYWHERE)
        self.puller.on_page = self._heard
        self.repair = Repair(peer, self.inventory, self._neighbours, self._couriers, self.puller)
        self._drain = Drain(peer, self.inventory, self._neighbours, self._couriers, self.repair)
        Intake(peer, self._couriers, self._neighbours)
        Lending(peer, self.inventory, self._clones, self._news.fire)

    async def run(self, task_status: Any = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self._couriers.run)
            nursery.start_soon(self.puller.follow)
            for chore in (self._announce, self._repair, self._spot_check, self._tidy, self._scrub):
                nursery.start_soon(repeat, chore, self._peer.counters)
            task_status.started()

    def status(self) -> dict[str, Any]:
        inventory, totals = self.inventory, self.inventory.totals
        trust = self._peer.trust.trust
        target = self._neighbours.view().target
        return {
            "shards": totals.counts.get(Kind.SHARD, 0),
            "shard_bytes": totals.sizes.get(Kind.SHARD, 0),
            "artifact_bytes": totals.sizes.get(Kind.CHUNK, 0),
            "records": totals.counts.get(Kind.RECORD, 0),
            "erased": totals.counts.get(Kind.TOKEN, 0),
            "used_bytes": inventory.used_bytes,
            "quota_bytes": inventory.quota_bytes,
            "full": inventory.full,
            "leaving": inventory.leaving,
            "copies_target": target,
            "copies_fewest": min([target, *self._copies]),
            "short": sum(count for copies, count in self._copies.items() if copies < target),
            "unsettled": self._copies.total(),
            "cloned": [edge.name for edge in trust.edges if self._clones.is_cloned(edge.key)],
            "damaged": totals.damaged,
            "damage_found": inventory.damage_found,
            "queued_bytes": sum(self._couriers.queued_bytes.values()),
        }

    def close(self) -> None:
        self.inventory.close()

    async def check(self) -> EdgeCheckReport:
        return await check_edge(self.inventory, self._peer, self._peer.key)

    async def drain(self) -> int:
        """Take no more shards, and return their count once other edges have proved copies of them all.

        Call it while `run` runs. If some shard cannot be placed, it raises and the edge stays in service.
        """
        return await self._drain.run()

    def _heard(self, edge: bytes, page: Page) -> None:
        self._neighbours.heard(edge, full=page.full, leaving=page.leaving)
        if page.reader_cloned:
            self._clones.report(self._peer.key)

    def _announce_s(self) -> float:
        trust = self._peer.trust.trust
        return policy_of(trust).announce_s * max(1, len(trust.edges) / _EDGES_PER_INTERVAL)

    async def _announce(self) -> None:
        await self._news.wait(_TICK_S)
        await trio.sleep(self._announce_s())

        def news() -> tuple[Page, Cursor]:
            self.inventory.room_bytes()
            self.inventory.publish()
            return self.inventory.page(self._announced[0]), self.inventory.head()

        page, head = await self._offload(news)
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
            view, copies = self._neighbours.view(), Counter[int]()
            for holders, count in await self._offload(self.inventory.unsettled, announced):
                copies[view.counted(holders)] += count
            self._copies, self._next_count_at = copies, trio.current_time() + copies.total() / _COUNTED_PER_S

    async def _spot_check(self) -> None:
        await trio.sleep(_SPOT_CHECK_S)
        await self.repair.examiner.spot_check()

    async def _tidy(self) -> None:
        await scrub.tidy(self.inventory, self.puller, waste=0.01 if self.inventory.full else 0.25)

    async def _scrub(self) -> None:
        await scrub.scrub(self.inventory)
