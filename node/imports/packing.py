"""Packs the fields of a file's rows: a column at a time where all is in order, and else row by row.

Both ways give the same bytes. Only the second reads numbers that are written as text, or explains an error.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from peerloom.datavault.schema import Field, FieldError, RowCodec, Stream, as_column, default_of
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables import Row, RowBlock, RowError
from peerloom.datavault.tables.cells import Cells
from peerloom.datavault.tables.rows import as_list
from peerloom.node.imports.columns import ColumnLayout, Roles

_LAYOUTS_MAX = 1024
_IGNORED_MAX = 100
_BLOCK_BYTES_MAX = 2**23  # Short lists and texts take far more room in a row than in a file.
_BLOCK_ROWS_MIN = 16  # Fewer are packed faster one by one.

# Rows that differ only in their fields and offsets: their numbers, the first one, all of them packed, and the layout.
Stretch = tuple[Sequence[int], dict[str, Any], bytes, ColumnLayout]


class FilePacker:
    def __init__(self, stream: Stream, roles: Roles) -> None:
        self._stream, self._roles = stream, roles
        self._codec, self._cells = RowCodec(stream.fields), Cells(None, ",")
        self._layouts: dict[tuple[str, ...], ColumnLayout] = {}
        self.columns: dict[str, str] = {}  # By role.
        self.ignored: dict[str, None] = {}
        self.found: dict[str, str] = {}  # The column of each field that some row has.

    def stretches(self, part: Row | RowBlock) -> Iterator[Stretch]:
        if not isinstance(part, RowBlock):
            yield self._row(*part)
            return
        rows, step = len(part.numbers), max(1, _BLOCK_BYTES_MAX // self._codec.size)
        if rows > step:
            for start in range(0, rows, step):
                yield from self.stretches(part.slice(start, start + step))
            return
        layout = self._layout(part.numbers[0], tuple(part.columns))
        if len(part.numbers) >= _BLOCK_ROWS_MIN and (packed := self._columns(part, layout)):
            labels, size = {key: as_list(part.columns[key]) for key in layout.labels}, self._codec.size
            for key in layout.outcomes.values():  # Lists of uneven length may come as arrays, which do not compare.
                labels[key] = [each.tolist() if type(each) is np.ndarray else each for each in labels[key]]
            for start, stop in _spans(labels, len(part.numbers), layout):
                row = {key: column[start] for key, column in labels.items()}
                yield part.numbers[start:stop], row, packed[start * size : stop * size], layout
        else:
            yield from itertools.starmap(self._row, part.rows())

    def _layout(self, number: int, keys: tuple[str, ...]) -> ColumnLayout:
        if (layout := self._layouts.get(keys)) is None:
            if len(self._layouts) >= _LAYOUTS_MAX:
                self._layouts.clear()
            try:
                layout = self._layouts[keys] = ColumnLayout(keys, self._stream, self._roles)
            except FieldError as error:
                raise RowError(number, str(error)) from None
            self.ignored.update(dict.fromkeys(layout.ignored[: max(0, _IGNORED_MAX - len(self.ignored))]))
            self.found.update(layout.fields)
            found = {"episode": layout.episode, "end": layout.end, "timeout": layout.truncated, "player": layout.player}
            self.columns |= {role: key for role, key in found.items() if key and role not in self.columns}
        return layout

    def _row(self, number: int, row: dict[str, Any]) -> Stretch:
        layout = self._layout(number, tuple(row))
        try:
            return (number,), row, self._pack(layout.values(row)), layout
        except FieldError as error:
            raise RowError(number, str(error)) from None

    def _pack(self, values: dict[str, Any]) -> bytes:
        try:
            return self._codec.pack(values)
        except FieldError:  # Some programs write numbers as text, which then reads as it would in a CSV file.
            spelled = [field for field in self._stream.fields if isinstance(values.get(field.name), str)]
            return self._codec.pack(
                values | {each.name: self._cells.reader(each)(values[each.name]) for each in spelled}
            )

    def _columns(self, block: RowBlock, layout: ColumnLayout) -> bytes | None:
        columns = {}
        try:
            for name, pack in self._codec.packers:
                if name in layout.fields:
                    columns[name] = _column(self._codec.fields[name], pack, block.columns[layout.fields[name]])
            return self._codec.join(columns)
        except FieldError:
            return None


def _column(field: Field, pack: Callable[[Any], Any], values: Any) -> Array:
    if not isinstance(values, list):
        return as_column(field, values)
    if field.default is not None:
        default = default_of(field) if field.shape or field.max_items else field.default
        values = [default if value is None else value for value in values]
    if not field.shape and not field.max_items and set(map(type, values)) <= {int, float, bool}:
        return as_column(field, values)
    return np.frombuffer(b"".join(map(pack, values)), field.value_dtype)


def _spans(labels: dict[str, list[Any]], rows: int, layout: ColumnLayout) -> Iterator[tuple[int, int]]:
    """The stretches of a block. A row that ends an episode stands alone, and so do rows whose offsets have a gap."""
    offsets = labels.get("_offset")
    compared = [column for key, column in labels.items() if key != "_offset"]
    start = 0
    for _, group in itertools.groupby(zip(*compared, strict=True) if compared else [()] * rows):
        stop = start + len(list(group))
        if stop - start == 1 or (_goes_on(labels, start, layout) and (not offsets or _count_up(offsets[start:stop]))):
            yield start, stop
        else:
            yield from itertools.pairwise(range(start, stop + 1))
        start = stop


def _goes_on(labels: dict[str, list[Any]], place: int, layout: ColumnLayout) -> bool:
    try:
        return not layout.ending({key: column[place] for key, column in labels.items()})
    except FieldError:
        return False


def _count_up(offsets: list[Any]) -> bool:
    if not str(offsets[0]).isdecimal() or len(str(offsets[0])) > 15:
        return offsets.count(None) == len(offsets)
    expected = range(int(offsets[0]), int(offsets[0]) + len(offsets))
    return offsets == list(map(type(offsets[0]), expected))
