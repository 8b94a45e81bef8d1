"""Makes batches of examples: fresh ones through the buffers, and when those run dry, epochs over the dataset.

Its snapshot holds the buffers, the held-out rows and the place in the catalog together, so after a crash each sample
is either trained on, held, or still to be read.
"""

import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import MalformedError
from peerloom.trainer.data.balance import TrainingBatch, balanced_batch
from peerloom.trainer.data.buffers import BalancedBuffers, Pace, Phase
from peerloom.trainer.data.cursor import ShardCursor
from peerloom.trainer.data.examples import KEY, SOURCE, Array, Examples, joined, source_of
from peerloom.trainer.data.held_out import HeldOut, held_out_of
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.data.reading import ExampleReader
from peerloom.trainer.data.sequence_buffers import SequenceBuffers, with_joint_sources
from peerloom.trainer.data.sequence_shuffle import shuffle_buffer_of
from peerloom.trainer.data.sequences import BATCH_SEQUENCES_MIN, dealt

log = logging.getLogger(__name__)

READ_BYTES = 2**21  # Read at once, unless the buffers would lack room for it.
BATCHES_AT_ONCE = 16  # Drawing them takes little longer than drawing one.
AHEAD_SHARE = 0.02  # Of the buffers' rows, at most, and never more than READ_BYTES.
SHORT_LISTED = 32
STAND_IN_ROWS = 1024  # Of training, on which a model is evaluated until an episode is held out.


class BatchLoader(Loader):
    def __init__(
        self,
        examples: Examples,
        catalog: Catalog,
        folder: Path,
        rank: int,
        ranks: int,
        seed: int,
        clock: Callable[[], float],
    ) -> None:
        spec = examples.spec
        self._examples, self._catalog, self._clock = examples, catalog, clock
        self._rank, self._ranks = rank, ranks
        self._reader = ExampleReader(examples, catalog)
        memory = spec.buffers.memory_mb * 2**20
        keys = math.prod(examples.key_shape)
        layout, self._length = (folder, examples.dtype, keys, spec.buffers.capacity), examples.sequence_length
        self.buffers = (
            SequenceBuffers(*layout, self._length, memory_bytes=memory, seed=seed)
            if self._length
            else BalancedBuffers(*layout, memory_bytes=memory, seed=seed)
        )
        self.pace = Pace(self.buffers.capacity, spec.buffers.wait_s)
        self.shuffle_buffer = shuffle_buffer_of(examples, memory, self._reader.read_training, seed)
        self._removed_seq = max((seq for seq, _ in catalog.removed()), default=0)
        self._pinned = self._reader.pinned()
        self.held_out = held_out_of(examples, catalog) if spec.benchmark and rank == 0 else HeldOut(examples)
        self._judges = rank == 0 and not self._pinned
        self._cursor = ShardCursor(self._reader, lambda cid: self._judges or self._is_ours(cid), self._enlist)
        self._ahead: list[TrainingBatch] = []  # Drawn, and not yet trained on.
        self._last_rows = np.zeros(2, examples.dtype)
        self._illegal = 0  # Samples read whose action their own mask forbids. The loss and the scores leave them out.

    @property
    def held_out_samples(self) -> int:
        return len(self.held_out)

    @property
    def held_out_changes(self) -> int:
        return self.held_out.changes

    @property
    def is_filling(self) -> bool:
        return self.pace.phase is Phase.FILLING

    @property
    def batch_samples(self) -> int:
        """About how many samples a batch has. With long sequences, that is more than `batch_size`."""
        fewest = round(BATCH_SEQUENCES_MIN * self.buffers.samples_each) if self._length else 0
        return max(self._examples.spec.training.batch_size, fewest)

    @property
    def evaluation_rows(self) -> Array:
        """The held-out rows or, until an episode is held out, some of those that the model trains on."""
        if len(self.held_out.rows):
            return self.held_out.rows
        others = self.shuffle_buffer.rows if len(self.shuffle_buffer.rows) else self._last_rows
        return self._examples.thinned(others, STAND_IN_ROWS)

    def follow(self) -> bool:
        self._cursor.look_for_more()  # First, or a shard that leaves and comes back could be dropped once read.
        removed = self._catalog.removed(self._removed_seq)
        if removed:
            self._removed_seq = removed[-1][0]
            sources = np.array([source_of(cid) for _, cid in removed])
            for holder in (self._cursor, self.buffers, self.shuffle_buffer, self.held_out):
                holder.erase(sources)
            ahead = self._rows_ahead()
            self._plan(ahead.compress(~np.isin(ahead[SOURCE], sources)))
            self._last_rows = np.zeros(2, self._examples.dtype)
        return bool(removed)

    def holders(self) -> dict[str, Array]:
        return {
            "cursor": self._cursor.sources(),
            "buffers": self.buffers.sources(),
            "shuffle_buffer": self.shuffle_buffer.rows[SOURCE],
            "held_out": self.held_out.rows[SOURCE],
            "ahead": self._rows_ahead()[SOURCE],
            "last_batch": self._last_rows[SOURCE],
        }

    def saved_holders(self, snapshot: Mapping[str, Array]) -> dict[str, Array]:
        """The sources of the rows in a snapshot, and of those in the buffers' files that it names."""
        rows = [snapshot[name].view(self._examples.dtype)[SOURCE] for name in ("held_out", "ahead")]
        sources = np.concatenate([*rows, snapshot["places"]["source"], snapshot["file_sources"]])
        return {"checkpoint": with_joint_sources(sources, snapshot["joint_sources"]) if self._length else sources}

    def next(self, *, may_repeat: bool) -> TrainingBatch | None:
        if batch := self._draw(may_repeat):
            self._last_rows = batch.rows
        return batch

    def filler(self) -> TrainingBatch:
        return TrainingBatch(self._last_rows)

    def _draw(self, may_repeat: bool) -> TrainingBatch | None:
        self.is_repeating = False
        if self._ahead:
            return self._ahead.pop()
        buffers, batch_size = self.buffers, self._examples.spec.training.batch_size
        size = round(self.batch_samples / buffers.samples_each)  # In the buffers' unit, which may be a sequence.
        if self._cursor and (len(buffers) < size or self.pace.wants_more(buffers.levels, buffers.arrived)):
            self._read_on()
            size = round(self.batch_samples / buffers.samples_each)
        self.busy = bool(self._cursor)
        phase = self.pace.advance(buffers.levels, self._clock())
        if phase is Phase.FULL or (phase is Phase.SHORT and len(buffers) >= size):
            ahead = min(AHEAD_SHARE * len(buffers), READ_BYTES / buffers.dtype.itemsize)
            size *= max(1, min(int(ahead / size), BATCHES_AT_ONCE))
            self._plan(buffers.draw(min(size, len(buffers) // 2) if phase is Phase.FULL else size)[0])
            return self._ahead.pop()
        if phase is Phase.FILLING or self.busy or not may_repeat:
            return None
        self.is_repeating = True
        again = self.shuffle_buffer.draw(batch_size)
        self.busy = self.shuffle_buffer.loading
        is_alone = not (self.busy or self._pinned or len(self.shuffle_buffer.rows)) and self._ranks == 1
        if is_alone and len(self.held_out):
            rows = self.held_out.rows  # There is nothing else.
            again = rows[: self.batch_samples] if self._length else rows[np.arange(size) * 7919 % len(rows)]
        return None if again is None else TrainingBatch(again)

    def status(self) -> dict[str, Any]:
        buffers, name = self.buffers, self._examples.key_name
        lowest = np.argsort(buffers.arrived, kind="stable")
        short = [key for key in lowest.tolist() if buffers.levels[key] < buffers.capacity][:SHORT_LISTED]
        report = {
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
            "unread_shards": len(self._cursor),
        }
        illegal = {"illegal_actions": self._illegal} if self._examples.masks else {}
        return {"held_out_samples": len(self.held_out), **illegal, "buffers": report}

    def snapshot(self) -> dict[str, Array]:
        cursor = self._cursor
        place = np.array([cursor.seq, cursor.taken, self._removed_seq, self.samples], np.int64)
        held_out = self.held_out.rows[:0] if self._pinned else self.held_out.rows
        return self.buffers.snapshot() | {
            "place": place,
            "illegal": np.array(self._illegal),
            "cid": np.frombuffer(cursor.cid, np.uint8),
            "phase": np.array(str(self.pace.phase)),
            "held_out": held_out.view(np.uint8),
            "ahead": self._rows_ahead().view(np.uint8),
        }

    def after_checkpoint(self) -> None:
        self.buffers.rotate()

    def close(self) -> None:
        self.buffers.close()

    def restore(self, snapshot: Mapping[str, Array]) -> None:
        """Raises MalformedError if the buffers' files are damaged, or the catalog is not the one that was read."""
        seq, taken, self._removed_seq, self.samples = snapshot["place"].tolist()
        cid, read = snapshot["cid"].tobytes(), [shard for shard in self._reader.listing() if shard[0] <= seq]
        is_there = read[-1:] == [(seq, cid)]
        if seq and not is_there and all(cid != gone for _, gone in self._catalog.removed()):
            raise MalformedError("the index of the datasets has been rebuilt")
        self.buffers.restore(snapshot)
        self._illegal = int(snapshot.get("illegal", 0))
        self._plan(snapshot.get("ahead", np.empty(0, np.uint8)).view(self._examples.dtype))
        self.pace.phase = Phase(str(snapshot["phase"]))
        self.pace.note(0 * self.buffers.levels, self._clock())  # So that a wait ends even if nothing more arrives.
        self.held_out.add(snapshot["held_out"].view(self._examples.dtype))
        self._cursor.seq, self._cursor.cid = seq, cid
        if is_there and taken >= 0:
            self._cursor.begin(*read.pop())
            for _, rows in self._cursor.take(taken):
                self.shuffle_buffer.add(rows.compress(~self._examples.is_held_out(rows) & self._is_ours(cid)))
        for shard in read:
            self._enlist(*shard, False)

    def _plan(self, rows: Array) -> None:
        self._ahead = []
        if len(rows):
            whole = balanced_batch(self._examples, rows, self.buffers.arrived, self.buffers.kept)
            if self._length:
                self._ahead = [whole.take(part) for part in dealt(rows, self._length, self.batch_samples)]
            else:
                self._ahead = whole.split(max(1, round(len(rows) / self.batch_samples)))

    def _rows_ahead(self) -> Array:
        """The rows that were drawn and not yet trained on, sorted by key as the buffers give them."""
        rows = joined([np.ascontiguousarray(batch.rows) for batch in self._ahead], self._examples.dtype)
        return rows.take(np.argsort(rows[KEY], kind="stable"))

    def _is_ours(self, cid: bytes) -> bool:
        return cid not in self._pinned and source_of(cid) % self._ranks == self._rank

    def _enlist(self, seq: int, cid: bytes, is_read: bool) -> None:
        if self._is_ours(cid):
            self.shuffle_buffer.enlist(seq, source_of(cid), read=not is_read)

    def _read_on(self) -> None:
        """Each rank trains on its share of the shards. The first also takes held-out rows from all of them."""
        buffers, parts, judged = self.buffers, [], []
        room = max(int(len(buffers.levels) * buffers.capacity * buffers.samples_each) // 20, 4 * self.batch_samples)
        for cid, rows in self._cursor.take(max(1, min(READ_BYTES // self._examples.dtype.itemsize, room))):
            held = self._examples.is_held_out(rows)
            if (allowed := self._examples.allowed(rows)) is not None:
                if not self._illegal:
                    log.warning(
                        "the mask %r forbids some recorded actions, which are left out", self._examples.spec.mask
                    )
                self._illegal += int(np.count_nonzero(~allowed))
            judged += [rows.compress(held)] if self._judges else []
            parts += [rows.compress(~held)] if self._is_ours(cid) else []
        rows = joined(parts, self._examples.dtype)
        self.held_out.add(joined(judged, self._examples.dtype))
        self.pace.note(buffers.add(rows, rows[KEY], rows[SOURCE]), self._clock())
        self.shuffle_buffer.add(rows)
        self.samples += len(rows)
