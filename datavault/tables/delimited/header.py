"""What a CSV file's header says of its columns, and the reading of the cells under it."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from peerloom.datavault.schema import Field, FieldError, Stream
from peerloom.datavault.tables.cells import Cells, unescape
from peerloom.datavault.tables.outcomes import outcome_columns
from peerloom.datavault.tables.rows import CodedColumn, RowBlock, RowError, standard_name

_OFFSET = Field("offset", "int64")
ELEMENT = re.compile(r"(.+?)(?:_?\[(\d+)\]|_?(\d+))")  # A column that holds one value of an array.


class _Column(NamedTuple):
    """Its field is None if no field takes its name, and its key is None if it holds one value of an array."""

    place: int
    field: Field | None
    key: str | None
    read: Callable[[str], Any]
    keeps_blanks: bool = False


class CsvHeader:
    """How to read the cells under a header."""

    def __init__(self, header: list[str], stream: Stream | None, cells: Cells) -> None:
        self._header, self._names, self._cells = header, [name.strip() for name in header], cells
        declared = (*stream.outcome, *stream.fields) if stream else ()
        fields = {standard_name(field.name): field for field in declared}
        exact = {field.name: field for field in declared} | (outcome_columns(stream) if stream else {})
        texts = {field for field in (stream.fields if stream else ()) if field.is_text and not field.shape}
        texts = {field for field in texts if cells.is_export or field.default is None}
        texts |= {field for field in (stream.fields if stream else ()) if field.max_items and field.default is None}
        self._columns: list[_Column] = []
        elements: dict[str, dict[int, int]] = {}
        counts = Counter(self._names)
        for place, name in enumerate(self._names):
            if name and counts[name] > 1:
                raise FieldError(name, "names two columns")
            field = exact.get(name) or fields.get(standard_name(name))
            element = ELEMENT.fullmatch(standard_name(name)[:100])
            if field is None and element and element[1] in fields and fields[element[1]].value_dtype.shape:
                if elements.setdefault(element[1], {}).setdefault(int(element[2] or element[3]), place) != place:
                    raise FieldError(name, "names the same value as an earlier column")
            elif name and stream is None and not name.startswith("_"):
                self._columns.append(_Column(place, None, name, cells.guesser(name)))
            elif name:
                self._columns.append(_Column(place, field, name, cells.reader(field) if field else str, field in texts))
        self._array_columns: dict[Field, list[int]] = {}
        for key, places in elements.items():
            field, count = fields[key], math.prod(fields[key].shape)
            if sorted(places) not in (list(range(count)), list(range(1, count + 1))):
                raise FieldError(field.name, f"has {count} values, and the header has {len(places)} columns for them")
            self._array_columns[field] = [places[number] for number in sorted(places)]
            read = cells.reader(field, single=True)
            self._columns += [_Column(place, field, None, read, True) for place in self._array_columns[field]]

    def fitted(self, cells: list[str]) -> list[str]:
        """Blank cells and names at the end of a line do not count."""
        width = len(self._names)
        if len(cells) == width:
            return cells
        if any(map(str.strip, cells[width:] + self._names[len(cells) :])):
            raise ValueError(f"it has {len(cells)} cells, and the header has {width}")
        return (cells + [""] * width)[:width]

    def block(self, rows: dict[int, list[str]]) -> RowBlock:
        """From fitted rows by line number. A blank cell is None, but for text or a list with no default."""
        texts: list[Any] = list(zip(*rows.values(), strict=True))
        values: dict[int, list[Any]] = {}
        by_row = []  # In the file's order, since one cell can settle the decimal mark for the next.
        for column in self._columns:
            place, field, key, read, keeps_blanks = column
            if read is str:
                plain = unescape if self._cells.is_export else str
                distinct = {cell: plain(cell) for cell in set(texts[place]) if keeps_blanks or cell.strip()}
                values[place] = list(map(distinct.get, texts[place]))
            elif (
                field
                and not (key and (field.shape or field.max_items))
                and (numbers := self._cells.plain_numbers(field, texts[place]))
            ):
                values[place] = numbers
            else:
                values[place] = []
                by_row.append((place, read, keeps_blanks, values[place].append))
        for number, row in rows.items():
            try:
                for place, read, keeps_blanks, append in by_row:
                    append(read(row[place]) if keeps_blanks or row[place].strip() else None)
            except ValueError as error:
                raise RowError(number, str(error)) from None
        columns = {column.key: values[column.place] for column in self._columns if column.key}
        for field, places in self._array_columns.items():
            elements = np.array([values[place] for place in places], object)
            columns[field.name] = elements.T.reshape(len(rows), *field.shape).tolist()
        return RowBlock(list(rows), columns)

    def regular_block(self, piece: str, delimiter: str, first: int) -> RowBlock | None:
        """As `block`, several times faster, for text with a row on each line from number `first`. Else None."""
        from peerloom.datavault.tables.arrow import coded_column
        from peerloom.datavault.tables.delimited import columnar  # Arrow is slow to load.

        if (texts := columnar.text_columns(piece, delimiter, len(self._header))) is None:
            return None
        values: dict[int, Any] = {}
        for place, field, key, _, _ in self._columns:
            if key == "_offset" or (field and not field.max_items and self._cells.holds_numbers(field)):
                if field and key and field.shape:
                    values[place] = columnar.plain_arrays(field, texts[place])
                else:
                    decimal = self._cells.decimal if field else ","  # An offset has no fraction.
                    values[place] = columnar.plain_numbers(field or _OFFSET, texts[place], decimal)
        if all(column is None for column in values.values()):  # Else no row is blank, or repeats the header.
            return None
        for column in self._columns:
            if values.get(column.place) is None:
                if column.key is None or (coded := self._coded(column, coded_column(texts[column.place]))) is None:
                    return None
                values[column.place] = coded
        rows = len(texts[0])
        columns = {column.key: values[column.place] for column in self._columns if column.key}
        for field, places in self._array_columns.items():
            elements = [values[place] for place in places]
            if len({each.dtype for each in elements}) > 1 and field.storage.kind != "f":
                return None
            columns[field.name] = np.stack(elements, axis=1).reshape(rows, *field.shape)
        return RowBlock(range(first, first + rows), columns)

    def _coded(self, column: _Column, cells: CodedColumn) -> CodedColumn | None:
        """Each distinct cell is read once. None if one is wrong or settles the decimal mark, as order then matters."""
        decimal, read = self._cells.decimal, column.read
        if read is str and self._cells.is_export:
            read = unescape
        try:
            values = [read(cell) if column.keeps_blanks or cell.strip() else None for cell in cells.values]
        except ValueError:
            values = []
        settled, self._cells.decimal = self._cells.decimal, decimal
        return CodedColumn(values, cells.codes) if values and settled == decimal else None
