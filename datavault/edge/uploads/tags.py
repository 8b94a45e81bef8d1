"""Finds out what this edge, or every edge, knows of some erasure tags. Nothing is kept of the question."""

from collections.abc import Sequence

import trio

from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.methods import TAGS, TagQuery, TagState, TagStates
from peerloom.netflow.base.tasks import gather
from peerloom.netflow.peer import Peer

_TIMEOUT_S = 5.0  # A guess: several round trips, behind a write that is being synced.
_DOWN_TIMEOUT_S = 0.5  # For an edge that was out of reach when it was last tried.


async def answer_tag_query(peer: Peer, store: EdgeStore, query: TagQuery) -> TagStates:
    answers = [await peer.seams.offload(_states_here, store, query.tags)]

    async def ask(edge: bytes) -> None:
        with trio.move_on_after(_DOWN_TIMEOUT_S if peer.down_for_s(edge) else _TIMEOUT_S):
            states = (await peer.call(edge, TAGS, TagQuery(query.tags))).states
            if len(states) == len(query.tags):
                answers.append(states)

    if query.everywhere:
        edges = peer.edges()
        await gather(ask, edges, width=len(edges))  # An edge that fails is only left out of the count.
    return TagStates(bytes(map(max, zip(*answers, strict=True))), len(answers))


async def count_unknown_tags(peer: Peer, store: EdgeStore, tags: Sequence[bytes]) -> int:
    """How many of these no edge knows. The other edges are asked only about those that this one does not."""
    for everywhere in (False, True):
        if tags:
            answer = await answer_tag_query(peer, store, TagQuery(tuple(tags), everywhere))
            tags = [tag for tag, state in zip(tags, answer.states, strict=True) if state == TagState.UNKNOWN]
    return len(tags)


def _states_here(store: EdgeStore, tags: Sequence[bytes]) -> bytes:
    with store.index.reading():
        used = store.known_tags(tags)
        erased = store.tombstones.erased(list(used)) | {token.tag for token in store.journal.claimed(tags)}
    states = dict.fromkeys(used, TagState.USED) | dict.fromkeys(erased, TagState.ERASED)
    return bytes(states.get(tag, TagState.UNKNOWN) for tag in tags)
