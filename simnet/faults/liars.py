"""Admitted edges that misbehave. Each replaces some of a real edge's handlers, and leaves the rest of it running."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

import trio
from msgspec.structs import replace

from peerloom.datavault.exchange import methods as vault
from peerloom.datavault.exchange.receipts import sign_receipt
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.wire import decode
from peerloom.netflow.blobs import serve_blobs
from peerloom.netflow.methods import Caller
from peerloom.netflow.signing import SigningKey, unverified_payload
from peerloom.node.releases import protocol as releases
from peerloom.node.releases.format import Release, sign
from peerloom.simnet.faults.accidents import only
from peerloom.simnet.world.edge import SimEdge
from peerloom.simnet.world.host import Host
from peerloom.simnet.world.network import Network

Misbehaviour = Callable[[SimEdge], Awaitable[None]]


@contextlib.asynccontextmanager
async def lying(misbehave: Misbehaviour, net: Network, host: Host, amount: float | None) -> AsyncIterator[None]:
    """The edge misbehaves, also after restarts. When the fault ends, it restarts as an honest one."""
    edge = only(SimEdge, host)

    async def begin() -> None:
        await misbehave(edge)

    edge.on_start.append(begin)
    edge.start_soon(begin)
    edge.machine.reset()  # Feeds that are open belong to the honest handler.
    try:
        yield
    finally:
        edge.on_start.remove(begin)
        if not net.site.nursery.cancel_scope.cancel_called:
            net.site.nursery.start_soon(edge.restart)


async def wrong_bytes(edge: SimEdge) -> None:
    def spoilt(cid: bytes) -> bytes:
        blob = edge.node.edge_vault.store.blobs.get(cid)
        data = bytearray(blob.data if blob else edge.rng.randbytes(600))
        data[edge.rng.randrange(len(data))] ^= 1
        return bytes(data)

    async def get(caller: Caller, request: vault.Cids) -> vault.Blobs:
        return vault.Blobs(tuple(map(spoilt, request.cids[:16])))

    async def blob(caller: Caller, cid: bytes) -> bytes:
        return spoilt(cid)

    async def payload(caller: Caller, wanted: releases.PayloadRequest) -> releases.Payload:
        return releases.Payload(spoilt(wanted.cid))

    edge.peer.serve(vault.GET, get)
    edge.peer.serve(releases.PAYLOAD, payload)
    serve_blobs(edge.peer, blob)


async def discard(edge: SimEdge) -> None:
    """It signs for every copy, claims to hold whatever it is offered, and stores nothing."""
    peer = edge.peer

    def receipts(blobs: Iterable[bytes]) -> vault.Receipts:
        assert peer.signing_key
        signed = sign_receipt(peer.signing_key, peer.trust_store.current, list(map(cid_of, blobs)))
        return vault.Receipts((signed, signed))  # Twice, in the hope of passing for a quorum.

    async def put(caller: Caller, request: vault.Put) -> vault.Receipts:
        return receipts(request.blobs)

    async def copy(caller: Caller, request: vault.Copy) -> vault.Receipts:
        return replace(answer := receipts(data for _, data in request.blobs), signed=answer.signed[:1])

    async def offer(caller: Caller, request: vault.BlobOffer) -> vault.OfferReplies:
        return vault.OfferReplies((vault.OfferReply.HELD,) * len(request.cids))

    peer.serve(vault.PUT, put)
    peer.serve(vault.COPY, copy)
    peer.serve(vault.OFFER, offer)


def _serve_updates(edge: SimEdge, news: Sequence[releases.ReleaseUpdate]) -> None:
    async def follow(
        caller: Caller, request: releases.Following, send: Callable[[releases.ReleaseUpdate], Awaitable[None]]
    ) -> None:
        for each in news:
            await send(each)
        await trio.sleep_forever()

    async def pull(caller: Caller, held: releases.Held) -> releases.ReleaseUpdates:
        return releases.ReleaseUpdates(tuple(news))

    edge.peer.serve_feed(releases.FOLLOW, follow)
    edge.peer.serve(releases.PULL, pull)


async def _current_updates(edge: SimEdge) -> tuple[releases.ReleaseUpdate, ...]:
    return (await edge.peer.call(edge.peer.key, releases.PULL, releases.Held())).news


async def replay(edge: SimEdge) -> None:
    """It offers today's releases for ever, whatever its followers hold, and hangs up now and then to do so anew."""
    _serve_updates(edge, await _current_updates(edge))
    while True:
        await trio.sleep(15)
        edge.machine.reset()


async def withhold(edge: SimEdge) -> None:
    _serve_updates(edge, [releases.ReleaseUpdate(edge.peer.trust_store.current.order)])


async def forge(edge: SimEdge) -> None:
    """It offers higher-numbered releases under a key of its own."""
    key, trust = SigningKey.generate(edge.rng), edge.peer.trust_store.current
    genuine = [
        decode(unverified_payload(news.release), Release) for news in await _current_updates(edge) if news.release
    ]
    forged = [sign(replace(release, number=release.number + 1000), key, trust.network) for release in genuine]
    _serve_updates(edge, [releases.ReleaseUpdate(trust.order, envelope) for envelope in forged])
