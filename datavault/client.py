"""Handing blobs to the network. They go to one edge, which passes them on and brings back the holders' receipts."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from peerloom.datavault.exchange.admission import TOKEN_BYTES
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.exchange.methods import PUT, TAGS, TICKET_BYTES_MAX, Put, TagQuery, TagStates
from peerloom.datavault.exchange.receipts import verify_receipt
from peerloom.datavault.policy import quorum_of
from peerloom.datavault.shard import read_header
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import (
    MalformedError,
    PeerloomError,
    RefusedError,
    UnreachableError,
    UntrustedError,
    UsageError,
)

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

_ANSWERS_MAX = 4  # Each edge tries all the others, so asking more of them adds load and seldom helps.


async def upload(peer: "Peer", shard: bytes, ticket: bytes | None = None) -> None:
    """Return once a quorum of edges holds the shard. Sending one twice does no harm.

    Raises UnreachableError, or RefusedError with the reason "full", "busy" or "ticket". Keep the shard then.
    """
    read_header(shard)
    await deliver(peer, BlobKind.SHARD, [shard], ticket)


async def upload_many(peer: "Peer", shards: Iterable[bytes], ticket: bytes | None = None) -> None:
    """As `upload`, in far fewer messages when the shards are small."""
    await deliver(peer, BlobKind.SHARD, shards, ticket)


async def erase(peer: "Peer", tokens: Iterable[bytes]) -> None:
    """Return once a quorum of edges has taken each token, and will pass it to the rest."""
    tokens = list(tokens)
    if any(len(token) != TOKEN_BYTES for token in tokens):
        raise UsageError(f"an erasure token has {TOKEN_BYTES} bytes")
    await deliver(peer, BlobKind.TOKEN, tokens)


async def look_up_tags(peer: "Peer", tags: Sequence[bytes], everywhere: bool) -> TagStates:
    """What one edge knows of these erasure tags or, if `everywhere`, what all know that it can reach.

    Edges from before this question existed are taken to know none.
    """
    failure: PeerloomError = UnreachableError("the network has no edges")
    best, answers, outdated = None, 0, False
    for edge in edges_for(peer):
        try:
            answer = await peer.call(edge, TAGS, TagQuery(tuple(tags), everywhere))
        except RefusedError as error:
            if error.reason == "busy":
                raise
            failure, outdated = error, outdated or error.reason == "unknown"
        except PeerloomError as error:
            failure = UnreachableError(f"no edge answered: {error}")
        else:
            if len(answer.states) == len(tags):
                answers += 1
                best = answer if best is None or answer.edges > best.edges else best
        if best and (not everywhere or answers == _ANSWERS_MAX or best.edges >= quorum_of(peer.trust_store.current)):
            break  # Only an edge that is cut off from the rest is worth a second opinion.
    if best is None and not outdated:
        raise failure
    return best or TagStates(bytes(len(tags)), len(peer.trust_store.current.edges))


def covers_every_quorum(peer: "Peer", edges: float) -> bool:
    """Whether this many edges include a holder of each blob that was acknowledged."""
    return len(peer.trust_store.current.edges) - edges < quorum_of(peer.trust_store.current)


async def deliver(peer: "Peer", kind: BlobKind, blobs: Iterable[bytes], ticket: bytes | None = None) -> None:
    if ticket and len(ticket) > TICKET_BYTES_MAX:
        raise RefusedError("ticket", f"a ticket has at most {TICKET_BYTES_MAX} bytes")
    for batch in batches(blobs, len):
        await _deliver_batch(peer, kind, batch, ticket or b"")


def edges_for(peer: "Peer") -> list[bytes]:
    """The edges to ask, best first. An edge asks itself before the others."""
    member = peer.trust_store.current.member(peer.key)
    return [peer.key, *peer.edges()] if member and member.role == "edge" else peer.edges()


async def _deliver_batch(peer: "Peer", kind: BlobKind, blobs: Sequence[bytes], ticket: bytes) -> None:
    pending = {cid_of(blob): blob for blob in blobs}
    holders: dict[bytes, set[bytes]] = {cid: set() for cid in pending}
    failure: PeerloomError = UnreachableError("the network has no edges")
    answers = 0
    for edge in edges_for(peer):
        try:
            answer = await peer.call(edge, PUT, Put(kind, tuple(pending.values()), ticket))
        except RefusedError as error:
            failure = error
        except PeerloomError as error:
            failure = failure if answers else UnreachableError(f"no edge took the {kind.name.lower()}: {error}")
            continue
        else:
            await _credit(peer, answer.signed, holders)
            quorum = quorum_of(peer.trust_store.current)
            pending = {cid: blob for cid, blob in pending.items() if len(holders[cid]) < quorum}
            if not pending:
                return
            detail = f"fewer than {quorum} edges could store the {kind.name.lower()}"
            failure = RefusedError(answer.problem, detail) if answer.problem else UnreachableError(detail)
        answers += 1
        if answers == _ANSWERS_MAX:
            break
    raise failure


async def _credit(peer: "Peer", receipts: Sequence[bytes], holders: dict[bytes, set[bytes]]) -> None:
    """Verify receipts until each blob has its quorum."""
    refreshed = False
    for signed in receipts:
        try:
            try:
                receipt = verify_receipt(signed, peer.trust_store.current)
            except UntrustedError:
                if refreshed:
                    raise
                refreshed = True  # It may come from an edge that has just joined.
                with suppress(UnreachableError):
                    await peer.refresh_trust()
                receipt = verify_receipt(signed, peer.trust_store.current)
        except (MalformedError, UntrustedError):
            peer.counters["bad_receipt"] += 1
            continue
        for cid in holders.keys() & receipt.cids:
            holders[cid].add(receipt.edge)
        if min(map(len, holders.values())) >= quorum_of(peer.trust_store.current):
            return
