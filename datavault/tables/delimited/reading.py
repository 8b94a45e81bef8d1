"""Reads CSV as people and their spreadsheets save it."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from peerloom.datavault.schema import Field, FieldError, Stream
from peerloom.datavault.tables.cells import Cells, unescape
from peerloom.datavault.tables.nesting import stems_of
from peerloom.datavault.tables.rows import RowBlock, RowError, standard_name
from peerloom.datavault.tables.text_files import LINE_LENGTH_MAX

_DELIMITERS = ",;\t|"
_TITLE_LINES_MAX = 30
_BLOCK_LENGTH = 2**19
_NAME = re.compile(r"[^\W\d_][\w ./()\[\]%#-]{0,99}")
_ELEMENT = re.compile(r"(.+?)(?:_?\[(\d+)\]|_?(\d+))")


def _find_header(lines: list[str], stream: Stream | None) -> tuple[int, str]:
    """The line, counted from 0, and the delimiter under which the most cells name a field, or else look like names."""
    names = {standard_name(field.name) for field in stream.fields} | stems_of(stream) if stream else set()

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        line, delimiter = lines[choice[0]].rstrip("\r\n"), choice[1]
        words = {cell.strip('" ') for cell in set(line.split(delimiter))}
        if stream is None:
            return sum(1 for word in words if _NAME.fullmatch(word)), -choice[0]
        cells = {standard_name(word) for word in words if len(word) < 1000 and word.lstrip()[:1].isalpha()}
        cells |= {element[1] for cell in cells if len(cell) < 100 and (element := _ELEMENT.fullmatch(cell))}
        return len(cells & names), -choice[0]

    best = max(itertools.product(range(len(lines)), _DELIMITERS), key=score)
    if not score(best)[0]:
        hint = "; is the file UTF-16? Name its encoding with --encoding" if "\0" in lines[0] else ""
        wanted = f"a field of the stream, such as {stream.fields[0].name!r}" if stream else "the columns"
        raise RowError(1, f"no header line names {wanted}{hint}")
    return best


class _Column(NamedTuple):
    """Its field is None if no field takes its name, and its key is None if it holds one value of an array."""

    place: int
    field: Field | None
    key: str | None
    read: Callable[[str], Any]
    keeps_blanks: bool = False


class _Header:
    """How to read the cells under a header."""

    def __init__(self, header: list[str], stream: Stream | None, cells: Cells) -> None:
        self._names, self._cells = [name.strip() for name in header], cells
        declared = (*stream.outcome, *stream.fields) if stream else ()
        fields = {standard_name(field.name): field for field in declared}
        exact = {field.name: field for field in declared}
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
            element = _ELEMENT.fullmatch(standard_name(name)[:100])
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


def read_csv(lines: Iterator[str], stream: Stream | None, decimal: str | None) -> Iterator[RowBlock]:
    """Skips a title above the header, empty rows, and the header where it is repeated."""
    first = list(itertools.islice(lines, _TITLE_LINES_MAX))
    if not any(map(str.strip, first)):
        return
    skipped, delimiter = _find_header([line[: 2**20] for line in first], stream)
    csv.field_size_limit(LINE_LENGTH_MAX)
    spaced = f"{delimiter} " in first[skipped]
    reader = csv.reader(
        itertools.chain(first[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = skipped + 1
    rows: dict[int, list[str]] = {}
    length, length_max = 0, 1  # Blocks start small, as their fractions are slow to read until the mark is settled.
    try:
        names = next(reader)
        header = _Header(names, stream, Cells(decimal, delimiter, is_export="_offset" in names))
        number = skipped + reader.line_num + 1
        for cells in reader:
            if (text := "".join(cells)).strip() and cells != names:
                rows[number] = header.fitted(cells)
                length += len(text) + len(cells)
                if length >= length_max:
                    yield header.block(rows)
                    rows, length, length_max = {}, 0, min(8 * length, _BLOCK_LENGTH)
            number = skipped + reader.line_num + 1
        if rows:
            yield header.block(rows)
    except csv.Error as error:
        raise RowError(number, f"a quoted cell is not closed where it should be ({error})") from None
    except ValueError as error:
        raise RowError(number, str(error)) from None
