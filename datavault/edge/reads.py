"""Answering other members' questions about what this edge holds. Anyone may fetch a chunk; the rest is for members."""

from collections.abc import Callable, Sequence

import trio
from msgspec.structs import replace

from peerloom.datavault.edge.clones import CloneDetector
from peerloom.datavault.edge.proofs import prove
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import (
    GET,
    JOURNAL,
    OFFER,
    PROVE,
    BlobOffer,
    Blobs,
    Challenge,
    Cids,
    JournalPage,
    OfferReplies,
    OfferReply,
    Proofs,
    ReadJournal,
)
from peerloom.datavault.store.blobs import size_of
from peerloom.netflow.base.errors import RefusedError
from peerloom.netflow.blobs import serve_blobs
from peerloom.netflow.methods import Caller
from peerloom.netflow.peer import Peer

_PROMISE_S = 10.0  # After one edge is told to send a blob, others that offer it are told to wait this long.
_PROMISES_MAX = 50_000


class ReadHandlers:
    def __init__(self, peer: Peer, store: EdgeStore, clones: CloneDetector, on_flush: Callable[[], None]) -> None:
        self._clones = clones
        self._peer = peer
        self._store = store
        self._on_flush = on_flush
        self._offload = peer.seams.offload
        self._promised: set[bytes] = set()
        self._promised_until = 0.0
        serve_blobs(peer, self._blob)
        peer.serve(JOURNAL, self._journal)
        peer.serve(GET, self._get)
        peer.serve(OFFER, self._offer)
        peer.serve(PROVE, self._prove)

    async def _blob(self, caller: Caller, cid: bytes) -> bytes | None:
        def read() -> bytes | None:
            stored = self._store.blobs.find(cid)
            blob = stored and (caller.member or stored.kind == BlobKind.CHUNK) and self._store.blobs.load(stored)
            return blob.data if blob else None

        return await self._offload(read)

    async def _journal(self, caller: Caller, request: ReadJournal) -> JournalPage:
        if request.flush and caller.may("studio"):
            await self._offload(self._store.journal.publish)
            self._on_flush()
        page = await self._offload(self._store.page, request.after)
        if caller.member and caller.member.role == "edge" and caller.member.key != self._peer.key:
            self._store.journal.read_up_to[caller.member.key] = page.after
            if caller.key == caller.member.key:  # Not a command that runs beside that edge's daemon.
                page = replace(page, reader_cloned=self._clones.heard_from(caller.key, request.process))
        return page

    async def _get(self, caller: Caller, request: Cids) -> Blobs:
        def read() -> Blobs:
            first = next(batches(self._store.blobs.find_each(request.cids), size_of), [])
            return Blobs(tuple(blob.data if blob else b"" for blob in self._store.blobs.load_each(first)))

        return await self._offload(read)

    async def _offer(self, caller: Caller, offer: BlobOffer) -> OfferReplies:
        def look(cids: Sequence[bytes]) -> tuple[set[bytes], set[bytes]]:
            self._store.room_bytes()
            unpublished = self._store.journal.unpublished(cids) if offer.sending else set()
            return self._store.blobs.among(cids) - unpublished, self._store.tombstones.ordered_out(cids) | unpublished

        self._refuse_if_leaving()
        held, later = await self._offload(look, offer.cids)
        if trio.current_time() > self._promised_until or len(self._promised) > _PROMISES_MAX:
            self._promised.clear()
            self._promised_until = trio.current_time() + _PROMISE_S
        replies = []
        for cid in offer.cids:
            if cid in held:
                replies.append(OfferReply.HELD)
            elif self._store.full and cid not in later:
                replies.append(OfferReply.FULL)
            elif cid in later or (offer.sending and cid in self._promised):
                replies.append(OfferReply.LATER)
            else:
                replies.append(OfferReply.WANTED)
                if offer.sending:
                    self._promised.add(cid)
        return OfferReplies(tuple(replies))

    async def _prove(self, caller: Caller, challenge: Challenge) -> Proofs:
        self._refuse_if_leaving()
        return Proofs(tuple(await self._offload(prove, self._store, challenge, self._peer.key)))

    def _refuse_if_leaving(self) -> None:
        if self._store.leaving:
            raise RefusedError("leaving", "do not count on this edge's copies")
