"""What an edge has learned of the others, and of its own state, from which placement's PlacementView is made."""

import trio

from peerloom.datavault.edge.placement import PlacementView
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.policy import policy_of
from peerloom.netflow.peer import Peer

_SUSPECT_S = 1800.0  # How long an edge's copies do not count after it fails a spot check.
_BACK_OFF_S = 15.0  # How long an edge that failed to take a copy counts as down.


class EdgeStates:
    def __init__(self, peer: Peer, store: EdgeStore) -> None:
        self._peer = peer
        self._store = store
        self._full: set[bytes] = set()
        self._leaving: set[bytes] = set()
        self._suspected: dict[bytes, float] = {}  # Until when.
        self._backing_off: dict[bytes, float] = {}

    def update(self, edge: bytes, *, full: bool, leaving: bool) -> None:
        for group, among in ((self._full, full), (self._leaving, leaving)):
            if among:
                group.add(edge)
            else:
                group.discard(edge)

    def refused(self, edge: bytes, reason: str) -> None:
        """An edge did not take a copy. It counts as full until its journal says otherwise, or as down for a while."""
        if reason == "full":
            self._full.add(edge)
        else:
            self._backing_off[edge] = trio.current_time() + _BACK_OFF_S

    def suspect(self, edge: bytes) -> None:
        self._suspected[edge] = trio.current_time() + _SUSPECT_S

    def view(self) -> PlacementView:
        trust, me, now = self._peer.trust_store.current, self._peer.key, trio.current_time()
        policy = policy_of(trust)
        self.update(me, full=self._store.full, leaving=self._store.leaving)
        down_s = {edge.key: 0.0 if edge.key == me else self._peer.down_for_s(edge.key) for edge in trust.edges}
        in_service = [edge for edge in down_s if down_s[edge] <= policy.repair_grace_s and edge not in self._leaving]
        return PlacementView(
            me,
            policy.copies,
            tuple(in_service),
            frozenset(edge for edge in in_service if down_s[edge] or self._backing_off.get(edge, now) > now),
            frozenset(self._full),
            frozenset(edge for edge, until in self._suspected.items() if until > now),
            min(policy.copies, len(trust.edges)),
        )
