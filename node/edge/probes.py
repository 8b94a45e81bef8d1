"""What an edge tells others about itself, for `doctor` and the dashboard."""

from collections.abc import Callable
from typing import Annotated

import trio
from msgspec import Meta

from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError
from peerloom.netflow.base.tasks import gather
from peerloom.netflow.base.wire import Count, Label, Message
from peerloom.netflow.methods import AnswerT, Caller, Empty, Method
from peerloom.netflow.peer import Peer

_DIAL_BACK_S = 10.0


class Clock(Message):
    now: Annotated[float, Meta(ge=-1e12, le=1e12)]  # Seconds since 1970.


class EdgeSummary(Message):
    shards: Count
    unsettled: Count
    damaged: Count
    used_bytes: Count
    quota_bytes: Count | None
    free_bytes: Count
    full: bool
    followers: Count
    linked: Annotated[tuple[Label, ...], Meta(max_length=1024)]  # Members, by name.
    short: Count = 0  # Shards with fewer copies than the target.
    copies_fewest: Count = 0
    copies_target: Count = 0
    cloned: Annotated[tuple[Label, ...], Meta(max_length=1024)] = ()  # Edges whose key two daemons use.


CLOCK = Method("edge/clock/1", Empty, Clock)
SUMMARY = Method("edge/summary/1", Empty, EdgeSummary, access="member")
DIAL_BACK = Method("edge/dial-back/1", Empty, Empty, access="member")  # Refused as "undialable" if that fails.


async def _ask(peer: Peer, edge: bytes, method: Method[Empty, AnswerT], wait_s: float) -> AnswerT:
    with trio.move_on_after(wait_s):
        return await peer.call(edge, method, Empty())
    raise UnreachableError(f"no answer within {wait_s:g} s")


async def dial_afresh(peer: Peer, edge: bytes) -> None:
    """Reach an edge as a new player would, rather than over a connection that the edge made itself."""
    async with Peer(peer.trust_store, peer.seams).running() as stranger:
        await _ask(stranger, edge, CLOCK, _DIAL_BACK_S)


def serve_probes(peer: Peer, summary: Callable[[], EdgeSummary]) -> None:
    one_at_a_time = trio.Lock()

    async def tell_time(caller: Caller, request: Empty) -> Clock:
        return Clock(peer.seams.now())

    async def summarize(caller: Caller, request: Empty) -> EdgeSummary:
        return summary()

    async def dial_back(caller: Caller, request: Empty) -> Empty:
        assert caller.member
        async with one_at_a_time:
            try:
                await dial_afresh(peer, caller.member.key)
            except PeerloomError as error:
                raise RefusedError("undialable", str(error)) from error
        return Empty()

    peer.serve(CLOCK, tell_time)
    peer.serve(SUMMARY, summarize)
    peer.serve(DIAL_BACK, dial_back)


async def ask_each(peer: Peer, method: Method[Empty, AnswerT], wait_s: float) -> dict[str, AnswerT | PeerloomError]:
    """Every edge's answer, or why there is none, by name."""
    edges = peer.trust_store.current.edges
    answers = await gather(lambda edge: _ask(peer, edge.key, method, wait_s), edges, len(edges))
    return dict(zip((edge.name for edge in edges), answers, strict=True))
