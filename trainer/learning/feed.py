"""Where lessons come from: fresh samples through the buffers, and when those run dry, passes over the dataset.

Its snapshot holds the buffers, the held-out rows and the place in the catalog together, so after a crash each sample
is either drawn, held, or still to be read.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.errors import MalformedError, UnreachableError
from peerloom.trainer.buffers import Buffers, Pace, Phase
from peerloom.trainer.learning.replay import Replay
from peerloom.trainer.learning.team import Team
from peerloom.trainer.tasks.balance import Lesson, balanced_lesson
from peerloom.trainer.tasks.examples import KEY, SOURCE, Array, Examples, joined, source_of
from peerloom.trainer.tasks.held_out import HeldOut, held_out_of
from peerloom.trainer.tasks.reading import Reader

log = logging.getLogger(__name__)

INTAKE_BYTES = 2**20  # Small shards are gathered up to this,
INTAKE_SHARDS = 64  # or this.
SHORT_LISTED = 32


class Feed:
    def __init__(
        self, examples: Examples, catalog: Catalog, folder: Path, team: Team, seed: int, clock: Callable[[], float]
    ) -> None:
        spec = examples.spec
        self._examples, self._catalog, self._team, self._clock = examples, catalog, team, clock
        self._reader = Reader(examples, catalog)
        memory = spec.buffers.memory_mb * 2**20
        keys = math.prod(examples.key_shape)
        self.buffers = Buffers(folder, examples.dtype, keys, spec.buffers.capacity, memory_bytes=memory, seed=seed)
        self.pace = Pace(spec.buffers.capacity, spec.buffers.wait_s)
        self.replay = Replay(examples.dtype, memory, self._reread, seed)
        self._removed_seq = max((seq for seq, _ in catalog.removed()), default=0)
        self._pinned = (
            {cid for _, cid in Reader(examples, catalog, spec.benchmark).listing()} if spec.benchmark else set()
        )
        self.held_out = held_out_of(spec, catalog) if spec.benchmark and team.leads else HeldOut(examples)
        self._queue: deque[tuple[int, bytes]] = deque()
        self._seq = self._last_source = 0
        self.samples = 0  # Read for training, ever.
        self.is_replaying = self.busy = False

    def follow(self) -> bool:
        """Look for new shards, and drop the samples of those that have left. Returns whether any has."""
        if not self._queue:  # First, so that a shard that leaves and comes back is not dropped after it is read.
            self._queue.extend(self._reader.listing(self._seq))
        removed = self._catalog.removed(self._removed_seq)
        if removed:
            self._removed_seq = removed[-1][0]
            sources = np.array([source_of(cid) for _, cid in removed])
            for holder in (self.buffers, self.replay, self.held_out):
                holder.erase(sources)
        return bool(removed)

    def next(self, *, passes: bool) -> Lesson | None:
        """A lesson, if there is one now. Otherwise `busy` says whether asking again at once may bring one."""
        buffers, size = self.buffers, self._examples.spec.training.batch_size
        self.is_replaying = False
        if self._queue and (len(buffers) < size or self.pace.wants_more(buffers.levels, buffers.arrived)):
            self._take_in()
        self.busy = bool(self._queue)
        phase = self.pace.advance(buffers.levels, self._clock())
        if phase is Phase.FULL or (phase is Phase.SHORT and len(buffers) >= size):
            rows = buffers.draw(min(size, len(buffers) // 2 if phase is Phase.FULL else size))[0]
            return balanced_lesson(self._examples, rows, buffers.arrived, buffers.kept)
        if phase is Phase.FILLING or self.busy or not passes:
            return None
        self.is_replaying = True
        again = self.replay.draw(size)
        self.busy = self.replay.loading
        if again is None and not self.busy and not self._pinned and self._team.size == 1 and len(self.held_out.rows):
            again = self.held_out.rows[np.arange(size) * 7919 % len(self.held_out.rows)]  # They are all there is.
        return None if again is None else Lesson(again)

    def status(self) -> dict[str, Any]:
        buffers, name = self.buffers, self._examples.key_name
        lowest = np.argsort(buffers.arrived, kind="stable")
        short = [key for key in lowest.tolist() if buffers.levels[key] < buffers.capacity][:SHORT_LISTED]
        return {
            "phase": str(self.pace.phase),
            "capacity": buffers.capacity,
            "levels": {name(key): int(buffers.levels[key]) for key in sorted(lowest[: 4 * SHORT_LISTED].tolist())},
            "short": {
                name(key): int(buffers.capacity - buffers.levels[key])
                for key in short
                if self.pace.phase is not Phase.FULL
            },
            "held": len(buffers),
            "drawn": buffers.drawn,
            "thinned": buffers.thinned,
            "unread_shards": len(self._queue),
        }

    def snapshot(self) -> dict[str, Array]:
        place = np.array([self._seq, self._last_source, self._removed_seq, self.samples], np.int64)
        held_out = self.held_out.rows[:0] if self._pinned else self.held_out.rows
        return self.buffers.snapshot() | {
            "place": place,
            "phase": np.array(str(self.pace.phase)),
            "held_out": held_out.view(np.uint8),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        """Raises MalformedError if the buffers' files are damaged, or the catalog is not the one that was read."""
        self._seq, self._last_source, self._removed_seq, self.samples = state["place"].tolist()
        read = [(seq, cid) for seq, cid in self._reader.listing() if seq <= self._seq]
        left = {source_of(cid) for _, cid in self._catalog.removed()}
        if (
            self._seq
            and self._last_source not in left
            and [(seq, source_of(cid)) for seq, cid in read[-1:]] != [(self._seq, self._last_source)]
        ):
            raise MalformedError("the index of the datasets has been rebuilt")
        self.buffers.restore(state)
        self.pace.phase = Phase(str(state["phase"]))
        self.held_out.add(state["held_out"].view(self._examples.dtype))
        for seq, cid in read:
            if self._is_ours(cid):
                self.replay.enlist(seq, source_of(cid), read=True)

    def _is_ours(self, cid: bytes) -> bool:
        return cid not in self._pinned and source_of(cid) % self._team.size == self._team.rank

    def _reread(self, seq: int) -> Iterator[Array]:
        return (rows.compress(~self._examples.is_held_out(rows)) for rows in self._reader.read(seq))

    def _take_in(self) -> None:
        parts: list[Array] = []
        for _ in range(min(INTAKE_SHARDS, len(self._queue))):
            self._seq, cid = self._queue.popleft()
            self._last_source = source_of(cid)
            for rows in self._training_rows(self._seq, cid):
                parts.append(rows)
                if sum(part.nbytes for part in parts) >= 8 * INTAKE_BYTES:
                    self._hold(parts)
            if sum(part.nbytes for part in parts) >= INTAKE_BYTES or (parts == [] and self._is_ours(cid)):
                break
        self._hold(parts)

    def _training_rows(self, seq: int, cid: bytes) -> Iterator[Array]:
        """Each rank trains on its share of the shards. The first also takes held-out rows from all of them."""
        is_ours, judges, unreadable = self._is_ours(cid), self._team.leads and not self._pinned, False
        try:
            for rows in self._reader.read(seq) if is_ours or judges else ():
                held = self._examples.is_held_out(rows)
                if judges:
                    self.held_out.add(rows.compress(held))
                if is_ours:
                    yield rows.compress(~held)
        except UnreachableError as error:
            log.warning("a shard cannot be read now, and is left to the next pass: %s", error)
            unreadable = True
        if is_ours:
            self.replay.enlist(seq, source_of(cid), read=unreadable)

    def _hold(self, parts: list[Array]) -> None:
        rows = joined(parts, self._examples.dtype)
        parts.clear()
        self.pace.note(np.bincount(rows[KEY], minlength=len(self.buffers.levels)), self._clock())
        self.buffers.add(rows, rows[KEY], rows[SOURCE])
        self.replay.add(rows)
        self.samples += len(rows)
