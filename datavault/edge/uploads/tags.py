"""Finds out what this edge, or every edge, knows of some erasure tags. Nothing is kept of the question."""

from collections.abc import Sequence

import trio

from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.tags import TAGS, TagQuery, TagState, TagStates
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.peer import Peer

_PATIENCE_S = 5.0  # A guess: several round trips, behind a write that is being synced.
_DOWN_PATIENCE_S = 0.5  # For an edge that was out of reach when it was last tried.


class TagLookup:
    def __init__(self, peer: Peer, store: EdgeStore) -> None:
        self._peer = peer
        self._store = store

    async def answer(self, query: TagQuery) -> TagStates:
        answers = [await self._peer.seams.offload(self._here, query.tags)]

        async def ask(edge: bytes) -> None:
            with trio.move_on_after(_DOWN_PATIENCE_S if self._peer.down_for_s(edge) else _PATIENCE_S):
                try:
                    states = (await self._peer.call(edge, TAGS, TagQuery(query.tags))).states
                except PeerloomError:
                    return
                if len(states) == len(query.tags):
                    answers.append(states)

        if query.everywhere:
            async with trio.open_nursery() as nursery:
                for edge in self._peer.edges():
                    nursery.start_soon(ask, edge)
        return TagStates(bytes(map(max, zip(*answers, strict=True))), len(answers))

    async def count_unknown(self, tags: Sequence[bytes]) -> int:
        """How many of these no edge knows."""
        for everywhere in (False, True):
            if tags:
                answer = await self.answer(TagQuery(tuple(tags), everywhere))
                tags = [tag for tag, state in zip(tags, answer.states, strict=True) if state == TagState.UNKNOWN]
        return len(tags)

    def _here(self, tags: Sequence[bytes]) -> bytes:
        store = self._store
        with store.reading():
            used = store.known_tags(tags)
            claimed = store.rows_among("SELECT tag FROM claims WHERE tag IN (%s)", tags)
            erased = store.erased(list(used)) | {tag for (tag,) in claimed}
        states = dict.fromkeys(used, TagState.USED) | dict.fromkeys(erased, TagState.ERASED)
        return bytes(states.get(tag, TagState.UNKNOWN) for tag in tags)
