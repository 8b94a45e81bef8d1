"""Pushes the mirror's outbox to the edges, and pulls their journals and shards into it."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from peerloom.datavault.client import deliver
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import OFFER, PAGE_ITEMS_MAX, BlobOffer, OfferReply
from peerloom.datavault.mirror.mirror import Mirror, MirrorFullError
from peerloom.datavault.policy import quorum_of
from peerloom.datavault.store.index import StorageError
from peerloom.datavault.store.journal_reader import JournalReader
from peerloom.netflow.base.errors import PeerloomError, UnreachableError
from peerloom.netflow.base.tasks import gather, gather_all

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

METADATA = (BlobKind.TOKEN, BlobKind.RECORD, BlobKind.ORDER)  # Sent in this order, so a manifest precedes its order.
_UPLOADS_AT_ONCE = 4

logger = logging.getLogger(__name__)


class MirrorSync:
    def __init__(self, peer: "Peer", mirror: Mirror, *, replaced_keys: bool = False) -> None:
        self.journal_reader = JournalReader(peer, mirror, (*METADATA, BlobKind.SHARD), replaced_keys=replaced_keys)
        self._peer = peer
        self._mirror = mirror
        self._offload = peer.seams.offload

    async def push(self, kinds: Sequence[BlobKind]) -> None:
        """Give the edges what was made here. It stays in the outbox until a quorum has it."""
        if not self._peer.edges():
            return
        await self._offload(self._mirror.sign_again)
        for kind in kinds:
            while rows := await self._offload(self._mirror.outbox.oldest, kind):
                jobs = [(kind, [cid for cid, _ in run]) for run in batches(rows, lambda row: row[1])]
                for wave in batches(jobs, count=_UPLOADS_AT_ONCE):
                    await gather_all(lambda job: self._send(*job), wave)

    async def pull(self) -> None:
        """Fetch all that was acknowledged, or raise. Any quorum must include an edge whose journal was read.

        Shards that the disk has no room for are left for later.
        """
        trust, edges = self._peer.trust_store.current, self._peer.edges()
        failures: dict[bytes, PeerloomError] = {}
        pages = await gather(lambda edge: self.journal_reader.ask(edge, flush=True), edges)
        for edge, page in zip(edges, pages, strict=True):
            try:
                if isinstance(page, PeerloomError):
                    raise page
                await self.journal_reader.read(edge, page, flush=True)
            except StorageError:
                raise
            except PeerloomError as error:
                failures[edge] = error
        if len(failures) >= quorum_of(trust) or not await self._fetch_awaited():
            names = [member.name for member in trust.edges if member.key in failures]
            raise UnreachableError(
                f"cannot be sure of holding every acknowledged shard: no usable answer from "
                f"{', '.join(names) or 'an edge'} ({next(iter(failures.values()), 'it went away')}). "
                "Start the edges that are down, or revoke those that are gone for good"
            )
        await self._offload(self._mirror.confirm_orders)

    async def audit(self) -> int:
        """Queue again whatever is here and on no edge, and return the count. Repair then makes the other copies."""
        mirror, last_id, count = self._mirror, 0, 0
        edges = self._peer.edges()
        while edges and (stored := await self._offload(mirror.blobs.after, last_id, PAGE_ITEMS_MAX)):
            last_id = stored[-1].id
            cids = tuple(blob.cid for blob in stored if blob.kind != BlobKind.NOTE)
            held, edges = await self._holders(edges, cids)
            if not edges:
                raise UnreachableError("no edge answers")
            retired = await self._offload(mirror.tombstones.ordered_out, cids)
            absent = [cid for cid in cids if not held[cid] and cid not in retired]
            await self._offload(mirror.outbox.add, absent)
            count += len(absent)
        await self._offload(mirror.index.set_setting, "audit", False)
        return count

    async def _holders(self, edges: list[bytes], cids: tuple[bytes, ...]) -> tuple[Counter[bytes], list[bytes]]:
        """How many edges hold each blob, and the edges that answered."""
        held: Counter[bytes] = Counter()
        answered = []
        answers = await gather(lambda edge: self._peer.call(edge, OFFER, BlobOffer(cids, sending=False)), edges)
        for edge, answer in zip(edges, answers, strict=True):
            if not isinstance(answer, PeerloomError):
                answered.append(edge)
                held.update(cid for cid, reply in zip(cids, answer.replies, strict=False) if reply == OfferReply.HELD)
        return held, answered

    async def _send(self, kind: BlobKind, cids: list[bytes]) -> None:
        blobs = await self._offload(self._mirror.blobs.get_many, cids)
        await deliver(self._peer, kind, [blob.data for blob in blobs])
        await self._offload(self._mirror.outbox.remove, cids)

    async def _fetch_awaited(self) -> bool:
        """Fetch shards that left an edge before they were seen here. False if one may be out of reach."""
        mirror, missing = self._mirror, self._mirror.blobs.missing
        if await self._offload(mirror.is_full):
            return True
        sought = await self._offload(missing.awaited)
        try:
            everyone_answered = await self.journal_reader.fetch_missing()
        except MirrorFullError:
            return True
        if set(sought).isdisjoint(await self._offload(missing.awaited)):
            return True
        if everyone_answered:
            lost = await self._offload(missing.forget_awaited, sought)
            self._peer.counters["shards_on_no_edge"] += lost
            logger.warning("%d shards that an edge once held are on no edge now", lost)
        return everyone_answered
