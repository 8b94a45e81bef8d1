"""Packs the fields of a file's rows: a column at a time where all is in order, and else row by row.

Both ways give the same bytes. Only the second reads numbers that are written as text, or explains an error.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from peerloom.datavault.schema import Field, FieldError, RowCodec, Stream, as_column, default_of
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables import Row, RowBlock, RowError
from peerloom.datavault.tables.cells import Cells
from peerloom.datavault.tables.rows import CodedColumn, as_list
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
            labels, size = {key: part.columns[key] for key in layout.labels}, self._codec.size
            starts = _starts(labels, rows)
            stops = [*starts[1:].tolist(), rows]
            for start, stop, row in zip(starts.tolist(), stops, _rows_at(labels, starts), strict=True):
                if stop - start == 1 or _goes_on(row, layout):
                    yield part.numbers[start:stop], row, packed[start * size : stop * size], layout
                else:  # Each of them ends an episode.
                    for place, each in enumerate(_rows_at(labels, np.arange(start, stop)), start):
                        yield part.numbers[place : place + 1], each, packed[place * size : (place + 1) * size], layout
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
    if isinstance(values, CodedColumn):
        if len(values.values) > len(values):  # A slice keeps all the values of its block.
            return _column(field, pack, values.tolist())
        return _column(field, pack, values.values)[values.codes]
    if not isinstance(values, list):
        return as_column(field, values)
    if field.default is not None:
        default = default_of(field) if field.shape or field.max_items else field.default
        values = [default if value is None else value for value in values]
    types = None if field.shape or field.max_items else set(map(type, values))
    if types and types <= {int, float, bool}:
        return as_column(field, values)
    if types == {str} and field.dtype == "text" and (texts := _texts(field, values)) is not None:
        return texts
    return np.frombuffer(b"".join(map(pack, values)), field.value_dtype)


def _texts(field: Field, values: list[str]) -> Array | None:
    """None if one of them does not fit."""
    with contextlib.suppress(UnicodeEncodeError):
        encoded = "\0".join(values).encode().split(b"\0")
        if len(encoded) == len(values) and max(map(len, encoded)) <= field.size:
            return np.array(encoded, field.storage)
    return None


def _starts(labels: dict[str, Any], rows: int) -> Array:
    """Where a block's stretches start: at each change of a label, and at each gap in the offsets."""
    changed = np.zeros(rows - 1, bool)
    for key, column in labels.items():
        changed |= _gaps(column) if key == "_offset" else _changes(column)
    return np.flatnonzero(np.append(True, changed))


def _changes(column: Any) -> Array:
    """For each row but the first, whether it differs from the one before."""
    if isinstance(column, list):
        items = [each.tolist() if type(each) is np.ndarray else each for each in column]  # Arrays do not compare.
        return np.array(list(map(operator.ne, items, items[1:])), bool)
    values = column.codes if isinstance(column, CodedColumn) else column
    return np.asarray((values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim))))


def _gaps(offsets: Any) -> Array:
    if isinstance(offsets, np.ndarray) and offsets.ndim == 1 and offsets.dtype.kind in "iu":
        return np.asarray((np.diff(offsets) != 1) | (offsets[1:] >= 10**15))
    offsets = as_list(offsets)
    if offsets.count(None) == len(offsets):
        return np.zeros(len(offsets) - 1, bool)
    return _gaps(np.array([int(text) if text.isdecimal() and len(text) < 16 else -2 for text in map(str, offsets)]))


def _rows_at(labels: dict[str, Any], places: Array) -> list[dict[str, Any]]:
    columns = [
        list(map(column.__getitem__, places.tolist())) if isinstance(column, list) else column[places].tolist()
        for column in labels.values()
    ]
    return (
        list(map(dict, map(zip, itertools.repeat(labels), zip(*columns, strict=True)))) if columns else [{}]
    )  # One stretch.


def _goes_on(row: dict[str, Any], layout: ColumnLayout) -> bool:
    try:
        return not layout.ending(row)
    except FieldError:
        return False
