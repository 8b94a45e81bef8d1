"""Turns a file's rows into batches that each hold one player's episodes, in bounded memory."""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from peerloom.datavault.batch import Batch, Context, End, Segment
from peerloom.datavault.schema import FieldError, RowCodec, Stream, unfit_rows
from peerloom.datavault.schema.lists import trimmed
from peerloom.datavault.shard import SHARD_RAW_BYTES
from peerloom.datavault.tables import Row, RowBlock, RowError
from peerloom.node.imports.columns import ColumnLayout, Roles
from peerloom.node.imports.metadata import Contexts, check_values, exported_episode, label_of, offset_of, table_of
from peerloom.node.imports.packing import FilePacker
from peerloom.node.spool.repeats import RepeatFilter

_HELD_BYTES_MAX = 128 * 2**20
_RUN_BYTES, _STRETCH_BYTES, _ROW_BYTES = 600, 100, 40  # What Python spends on each, beside the samples.
_NO_CONTEXT = Context()


@dataclasses.dataclass(slots=True)
class _Run:
    """Rows that will be one segment."""

    segment: Segment
    rows: list[bytes] = dataclasses.field(default_factory=list)
    numbers: list[Sequence[int]] = dataclasses.field(default_factory=list)  # Of the rows' lines, in stretches.
    count: int = 0


@dataclasses.dataclass(slots=True)
class _Episode:
    id: bytes
    player: str | None
    held: list[int]  # The ranges of offsets that the dataset already has, as start, stop, start, stop and so on.
    repeats: RepeatFilter | None
    unended: End | None  # How it ends if the file does not say.
    offset: int = 0
    context: Context = _NO_CONTEXT
    outcome: dict[str, bytes] = dataclasses.field(default_factory=dict)
    run: _Run | None = None
    has_rows: bool = False  # Whether this import has kept any.


def _boundaries(ranges: list[tuple[int, int]]) -> list[int]:
    bounds: list[int] = []
    for start, stop in sorted(ranges):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], stop)
        else:
            bounds += [start, stop]
    return bounds


class RowBatcher:
    """`episode_id` makes the id of the file's nth episode. `held` says which offsets of one need no importing."""

    def __init__(
        self,
        stream: Stream,
        schema_version: int,
        roles: Roles,
        *,
        episode_id: Callable[[int], bytes],
        held: Callable[[bytes], list[tuple[int, int]]],
        is_erased: Callable[[str], bool] = lambda player: False,
        player: str | None = None,
        refuse_unfit: bool = True,
    ) -> None:
        self._stream, self._schema_version = stream, schema_version
        self._episode_id, self._held, self._player, self._refuse_unfit = episode_id, held, player, refuse_unfit
        self._is_erased = is_erased
        self._codec, self._outcomes = RowCodec(stream.fields), RowCodec(stream.outcome)
        self._contexts, self._packer = Contexts(), FilePacker(stream, roles)
        self._open: dict[tuple[str | None, str | None], _Episode] = {}
        self._runs: dict[str | None, list[tuple[_Episode, _Run]]] = {}  # By player.
        self._sizes: Counter[str | None] = Counter()
        self._size = self._started = 0
        self._unlabelled = 0  # The first row that names no episode.
        self.counts: Counter[str] = Counter()
        self.columns, self.ignored = self._packer.columns, self._packer.ignored
        self.found = self._packer.found

    def batches(self, parts: Iterable[Row | RowBlock]) -> Iterator[tuple[str | None, Batch]]:
        for part in parts:
            for numbers, row, packed, layout in self._packer.stretches(part):
                try:
                    player = self._add(numbers, row, packed, layout)
                except FieldError as error:
                    raise RowError(numbers[0], str(error)) from None
                if self._sizes[player] >= SHARD_RAW_BYTES:
                    yield self._take(player)
                if self._size >= _HELD_BYTES_MAX:
                    yield from map(self._take, list(self._runs))
        for episode in self._open.values():
            if end := episode.unended:
                self._end(episode, "abandoned" if self.columns.keys() & {"end", "timeout"} else end, {})
        yield from map(self._take, list(self._runs))

    def _add(self, numbers: Sequence[int], row: dict[str, Any], packed: bytes, layout: ColumnLayout) -> str | None:
        player = self._player or label_of(row, layout.player)
        label = layout.episode_of(row)
        self._unlabelled = self._unlabelled or (numbers[0] if label is None else 0)
        if self._unlabelled and "episode" in self.columns:
            raise RowError(self._unlabelled, f"field {self.columns['episode']!r} names the episode, and is blank")
        episode = self._open.get((player, label)) or self._start(player, label, layout)
        final: dict[str, bytes] = {}
        if layout.metadata:
            episode.context = self._contexts.of(row)
            episode.offset = offset_of(row, episode.offset)
            if row.get("_outcome") is not None:
                episode.outcome |= self._checked(self._outcomes, table_of(row, "_outcome"))
            if row.get("_final") is not None:
                final = self._checked(self._codec, table_of(row, "_final"))
        if layout.outcomes:  # After `_outcome`, which an export has too, so that an edit to the plain column counts.
            given = {name: row[key] for name, key in layout.outcomes.items() if row[key] is not None}
            episode.outcome |= self._checked(self._outcomes, given)
        if player is not None and self._is_erased(player):  # It is still numbered, so later episodes keep their ids.
            self.counts["erased"] += len(numbers)
        elif episode.repeats or episode.held:
            size = self._codec.size
            for place, number in enumerate(numbers):
                self._sift(episode, number, packed[place * size : (place + 1) * size])
        else:
            self._keep(episode, numbers, packed)
        if end := layout.ending(row):
            self._end(episode, end, final)
            del self._open[player, label]
        return player

    def _sift(self, episode: _Episode, number: int, packed: bytes) -> None:
        if episode.repeats and not episode.repeats.keep(packed):
            self.counts["idle_repeats"] += 1
        elif bisect.bisect_right(episode.held, episode.offset) % 2:
            self.counts["already_held"] += 1
            episode.offset += 1
        else:
            self._keep(episode, (number,), packed)

    def _keep(self, episode: _Episode, numbers: Sequence[int], packed: bytes) -> None:
        run = self._run(episode)
        run.rows.append(packed)
        run.numbers.append(numbers)
        run.count += len(numbers)
        episode.offset += len(numbers)
        self._grow(episode.player, len(packed) + _STRETCH_BYTES + _ROW_BYTES * len(numbers))

    def _checked(self, codec: RowCodec, values: dict[str, Any]) -> dict[str, bytes]:
        packed = codec.pack_some(values) if values else {}
        if packed and self._refuse_unfit:
            check_values(codec, packed)
        return packed

    def _start(self, player: str | None, label: str | None, layout: ColumnLayout) -> _Episode:
        exported = layout.is_export
        id = exported_episode(label) if exported else self._episode_id(self._started)
        self._started += 1
        repeats = RepeatFilter(self._stream) if self._stream.drop_repeats and not exported else None
        episode = _Episode(id, player, _boundaries(self._held(id)), repeats, None if exported else "truncated")
        self._open[player, label] = episode
        return episode

    def _run(self, episode: _Episode) -> _Run:
        """The run that the episode's next row belongs to."""
        run = episode.run
        if (
            run is None
            or run.segment.offset + run.count != episode.offset
            or (run.segment.context is not episode.context and run.segment.context != episode.context)
        ):
            run = episode.run = _Run(Segment(episode.id, episode.offset, 0, episode.context))
            self._runs.setdefault(episode.player, []).append((episode, run))
            self._grow(episode.player, _RUN_BYTES)
            self.counts["episodes"] += not episode.has_rows
            episode.has_rows = True
        return run

    def _end(self, episode: _Episode, end: End, final: dict[str, bytes]) -> None:
        if episode.has_rows:
            run = self._run(episode)
            run.segment = msgspec.structs.replace(run.segment, end=end, final=final, outcome=episode.outcome)
            self._grow(episode.player, sum(map(len, final.values())))

    def _grow(self, player: str | None, size: int) -> None:
        self._sizes[player] += size
        self._size += size

    def _take(self, player: str | None) -> tuple[str | None, Batch]:
        runs = []
        for episode, run in self._runs.pop(player):
            episode.run = None
            runs.append(run)
        self._size -= self._sizes.pop(player)
        columns = self._codec.unpack(b"".join([row for run in runs for row in run.rows]))
        segments = [msgspec.structs.replace(run.segment, rows=run.count) for run in runs]
        batch = Batch(self._stream, self._schema_version, columns, segments)
        self.counts["samples"] += batch.rows
        if self._refuse_unfit:
            self._check(batch, runs)
        return player, batch

    def _check(self, batch: Batch, runs: list[_Run]) -> None:
        """Ranges are checked a column at a time, which is many times faster than by row."""
        masks = [
            mask for field in batch.stream.fields for mask in unfit_rows(field, batch.columns[field.name]).values()
        ]
        if masks:
            numbers = np.array([number for run in runs for stretch in run.numbers for number in stretch])
            row = min(np.flatnonzero(np.any(masks, axis=0)), key=numbers.__getitem__)
            values = {each: batch.columns[each.name][row : row + 1].tobytes() for each in batch.stream.fields}
            try:
                check_values(self._codec, {field.name: trimmed(field, data) for field, data in values.items()})
            except FieldError as error:
                raise RowError(int(numbers[row]), str(error)) from None
