"""Turns a file's rows into batches that each hold one player's episodes, in bounded memory."""

import array
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from peerloom.datavault.batch import Batch, Context, End, Segment
from peerloom.datavault.schema import FieldError, RowCodec, Stream, unfit_rows
from peerloom.datavault.shard import SHARD_RAW_BYTES
from peerloom.datavault.tables import Row, RowError
from peerloom.datavault.tables.cells import Cells
from peerloom.node.imports.columns import Layout, Roles
from peerloom.node.imports.metadata import Contexts, check_values, exported_episode, label_of, offset_of, table_of
from peerloom.node.sealing.repeats import RepeatFilter

_HELD_BYTES_MAX = 128 * 2**20
_RUN_BYTES = 600  # What Python spends on a run, beside its rows.
_LAYOUTS_MAX = 1024

Ranges = list[tuple[int, int]]


@dataclasses.dataclass(slots=True)
class _Run:
    """Rows that will be one segment."""

    segment: Segment
    rows: list[bytes] = dataclasses.field(default_factory=list)
    numbers: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("q"))


@dataclasses.dataclass(slots=True)
class _Episode:
    id: bytes
    player: str | None
    held: Ranges  # The offsets that the dataset already has.
    repeats: RepeatFilter | None
    unended: End | None  # How it ends if the file does not say.
    offset: int = 0
    context: Context = dataclasses.field(default_factory=Context)
    outcome: dict[str, bytes] = dataclasses.field(default_factory=dict)
    run: _Run | None = None
    is_new: bool = False


class Gatherer:
    """`episode_id` makes the id of the file's nth episode. `held` says which offsets of one need no importing."""

    def __init__(
        self,
        stream: Stream,
        schema_version: int,
        roles: Roles,
        *,
        episode_id: Callable[[int], bytes],
        held: Callable[[bytes], Ranges],
        player: str | None = None,
        refuse_unfit: bool = True,
    ) -> None:
        self._stream, self._schema_version, self._roles = stream, schema_version, roles
        self._episode_id, self._held, self._player, self._refuse_unfit = episode_id, held, player, refuse_unfit
        self._codec, self._outcomes = RowCodec(stream.fields), RowCodec(stream.outcome)
        self._contexts, self._cells = Contexts(), Cells(None, ",")
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._open: dict[tuple[str | None, str | None], _Episode] = {}
        self._runs: dict[str | None, list[tuple[_Episode, _Run]]] = {}  # By player.
        self._sizes: Counter[str | None] = Counter()
        self._size = self._started = 0
        self._unlabelled = 0  # The first row that names no episode.
        self.counts: Counter[str] = Counter()
        self.columns: dict[str, str] = {}  # By role.
        self.ignored: dict[str, None] = {}

    def batches(self, rows: Iterable[Row]) -> Iterator[tuple[str | None, Batch]]:
        for number, row in rows:
            try:
                player = self._add(number, row)
            except FieldError as error:
                raise RowError(number, str(error)) from None
            if self._sizes[player] >= SHARD_RAW_BYTES:
                yield self._take(player)
            if self._size >= _HELD_BYTES_MAX:
                yield from map(self._take, list(self._runs))
        for episode in self._open.values():
            if end := episode.unended:
                self._end(episode, "abandoned" if "end" in self.columns else end, {})
        yield from map(self._take, list(self._runs))

    def _layout(self, row: dict[str, Any]) -> Layout:
        keys = tuple(row)
        if keys not in self._layouts:
            if len(self._layouts) >= _LAYOUTS_MAX:
                self._layouts.clear()
            layout = self._layouts[keys] = Layout(keys, self._stream, self._roles)
            self.ignored.update(dict.fromkeys(layout.ignored[: max(0, 100 - len(self.ignored))]))
            for role, key in (
                ("episode", layout.episode),
                ("end", layout.end or layout.truncated),
                ("player", layout.player),
            ):
                if key:
                    self.columns.setdefault(role, key)
        return self._layouts[keys]

    def _add(self, number: int, row: dict[str, Any]) -> str | None:
        layout = self._layout(row)
        packed = self._pack(layout.values(row))
        player = self._player or label_of(row, layout.player)
        label = label_of(row, layout.episode)
        self._unlabelled = self._unlabelled or (number if label is None else 0)
        if self._unlabelled and "episode" in self.columns:
            raise RowError(self._unlabelled, f"field {self.columns['episode']!r} names the episode, and is blank")
        episode = self._open.get((player, label)) or self._start(player, label, layout)
        final: dict[str, bytes] = {}
        if layout.outcomes:
            given = {name: row[key] for name, key in layout.outcomes.items() if row[key] is not None}
            episode.outcome |= self._checked(self._outcomes, given)
        if layout.metadata:
            episode.context = self._contexts.of(row)
            episode.offset = offset_of(row, episode.offset)
            episode.outcome |= self._checked(self._outcomes, table_of(row, "_outcome"))
            final = self._checked(self._codec, table_of(row, "_final"))
        if episode.repeats and not episode.repeats.keep(packed):
            self.counts["idle_repeats"] += 1
        elif episode.held and any(start <= episode.offset < stop for start, stop in episode.held):
            self.counts["already_held"] += 1
            episode.offset += 1
        else:
            run = self._run(episode)
            run.rows.append(packed)
            run.numbers.append(number)
            episode.offset += 1
            self._grow(player, len(packed) + 48)
        if end := layout.ending(row):
            self._end(episode, end, final)
            del self._open[player, label]
        return player

    def _pack(self, values: dict[str, Any]) -> bytes:
        try:
            return self._codec.pack(values)
        except FieldError:  # Some programs write numbers as text, which then reads as it would in a CSV file.
            spelled = [field for field in self._stream.fields if isinstance(values.get(field.name), str)]
            return self._codec.pack(
                values | {each.name: self._cells.reader(each)(values[each.name]) for each in spelled}
            )

    def _checked(self, codec: RowCodec, values: dict[str, Any]) -> dict[str, bytes]:
        packed = codec.pack_some(values) if values else {}
        if packed and self._refuse_unfit:
            check_values(codec, packed)
        return packed

    def _start(self, player: str | None, label: str | None, layout: Layout) -> _Episode:
        exported = layout.is_export
        id = exported_episode(label) if exported else self._episode_id(self._started)
        self._started += 1
        repeats = RepeatFilter(self._stream) if self._stream.drop_repeats and not exported else None
        episode = _Episode(id, player, self._held(id), repeats, None if exported else "truncated")
        self._open[player, label] = episode
        return episode

    def _run(self, episode: _Episode) -> _Run:
        """The run that the episode's next row belongs to."""
        run = episode.run
        if (
            run is None
            or run.segment.offset + len(run.rows) != episode.offset
            or run.segment.context != episode.context
        ):
            run = episode.run = _Run(Segment(episode.id, episode.offset, 0, episode.context))
            self._runs.setdefault(episode.player, []).append((episode, run))
            self._grow(episode.player, _RUN_BYTES)
            self.counts["episodes"] += not episode.is_new
            episode.is_new = True
        return run

    def _end(self, episode: _Episode, end: End, final: dict[str, bytes]) -> None:
        if episode.is_new:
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
        segments = [msgspec.structs.replace(run.segment, rows=len(run.rows)) for run in runs]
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
            numbers = np.concatenate([np.asarray(run.numbers, np.int64) for run in runs])
            row = min(np.flatnonzero(np.any(masks, axis=0)), key=numbers.__getitem__)
            try:
                check_values(
                    self._codec, {name: column[row : row + 1].tobytes() for name, column in batch.columns.items()}
                )
            except FieldError as error:
                raise RowError(int(numbers[row]), str(error)) from None
