"""Which edges should hold a shard: rendezvous hashing (Thaler and Ravishankar, 1998).

Every edge ranks the edges alike for a given CID, so one that joins or leaves moves only its own share.
Where there are no more edges than copies, all hold everything and nothing is ranked.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple


def ranked(cid: bytes, edges: Iterable[bytes]) -> list[bytes]:
    return sorted(edges, key=lambda edge: hashlib.sha256(cid + edge).digest(), reverse=True)


@dataclass(frozen=True)
class PlacementView:
    """The network as one edge sees it."""

    me: bytes
    copies: int
    in_service: tuple[bytes, ...]  # Admitted, not leaving, and not down for longer than the grace period.
    down: frozenset[bytes] = frozenset()  # Their copies still count, and they get no new ones.
    full: frozenset[bytes] = frozenset()  # As with `down`.
    suspected: frozenset[bytes] = frozenset()  # They failed spot checks. They get copies, which do not count.
    target: int = 0  # The copies that a shard should have: `copies`, or all the admitted edges if those are fewer.

    def counted(self, holders: Iterable[bytes]) -> int:
        """How many copies a shard has that this edge holds, along with these others."""
        return len({self.me, *holders}.intersection(self.in_service) - self.suspected)


class Placement(NamedTuple):
    send: list[bytes]  # Edges that should hold the shard, and are not known to.
    ask: list[bytes]  # Full edges that were passed over, and may hold it all the same.
    targets: list[bytes]  # The edges whose copies count, once they all have one.
    ideal: bool  # No edge was passed over, so only a change in the members can alter this plan.


def plan(cid: bytes, holders: Collection[bytes], view: PlacementView) -> Placement:
    """What an edge that holds the shard should do. `holders` are the others that are known to."""
    send, ask, targets, ideal = [], [], [], True
    for edge in ranked(cid, view.in_service) if len(view.in_service) > view.copies else view.in_service:
        holds = edge == view.me or edge in holders
        if not holds and (edge in view.down or edge in view.full):
            ideal = False
            if edge not in view.down:
                ask.append(edge)
            continue
        if not holds:
            send.append(edge)
        if edge not in view.suspected:
            targets.append(edge)
            if len(targets) == view.copies:
                break
    return Placement(send, ask, targets, ideal)


def is_surplus(plan: Placement, view: PlacementView) -> bool:
    """Whether a full set of holders outranks this edge. The best-ranked holders never let go, so some always stay."""
    return view.me in view.in_service and view.me not in plan.targets and not plan.send


def upload_order(cid: bytes, edges: Collection[bytes], view: PlacementView) -> tuple[list[bytes], list[bytes]]:
    """The edges to give a new blob, best first, and those to try only for the sake of a quorum."""
    order = sorted(ranked(cid, edges) if len(edges) > view.copies else edges, key=view.suspected.__contains__)
    usable = [edge for edge in order if edge in view.in_service and edge not in view.down and edge not in view.full]
    return usable, [edge for edge in order if edge not in usable]
