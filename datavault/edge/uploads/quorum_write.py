"""The rules for replicating one upload: whom to ask next, given who has answered."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from peerloom.datavault.edge.placement import PlacementView, upload_order
from peerloom.datavault.exchange.blob import Blob, BlobKind


@dataclass
class _Progress:
    blob: Blob
    wanted: int
    usable: list[bytes]  # Not asked yet, best first.
    reserve: list[bytes]
    asked: set[bytes] = field(default_factory=set)  # And not answered yet.
    holders: set[bytes] = field(default_factory=set)


class QuorumWrite:
    def __init__(self, blobs: Sequence[Blob], edges: Sequence[bytes], view: PlacementView, quorum: int) -> None:
        self._quorum = quorum
        self._progress = {
            blob.cid: _Progress(
                blob, view.copies if blob.kind == BlobKind.SHARD else len(edges), *upload_order(blob.cid, edges, view)
            )
            for blob in blobs
        }

    @property
    def has_quorum(self) -> bool:
        return all(len(progress.holders) >= self._quorum for progress in self._progress.values())

    @property
    def is_waiting(self) -> bool:
        return any(progress.asked for progress in self._progress.values())

    def next_sends(self, overdue: bool = False) -> dict[bytes, list[Blob]]:
        """The blobs to send now, by edge. When answers are `overdue`, a quorum is sought without them."""
        sends = defaultdict(list)
        for progress in self._progress.values():
            held, asked = len(progress.holders), len(progress.asked)
            for_quorum = self._quorum - held - (0 if overdue else asked)
            count = max(for_quorum, min(progress.wanted - held - asked, len(progress.usable)))
            for _ in range(min(count, len(progress.usable) + len(progress.reserve))):
                edge = (progress.usable or progress.reserve).pop(0)
                progress.asked.add(edge)
                sends[edge].append(progress.blob)
        return sends

    def answered(self, edge: bytes, sent: Sequence[Blob], stored: Collection[bytes]) -> None:
        for blob in sent:
            self._progress[blob.cid].asked.discard(edge)
            if blob.cid in stored:
                self._progress[blob.cid].holders.add(edge)
