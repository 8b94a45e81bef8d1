"""CSV. An array is one cell of JSON; on reading, it may also be a column for each value, such as `board_0`."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from peerloom.datavault.batch import Batch
from peerloom.datavault.schema import Field, FieldError, Stream
from peerloom.datavault.tables.cells import Cells, escape, unescape
from peerloom.datavault.tables.jsonl import objects
from peerloom.datavault.tables.rows import (
    CONTEXT_KEYS,
    ENDING_KEYS,
    JSON_KEYS,
    EpisodeKeys,
    Row,
    RowError,
    json_text,
    plain_name,
    small_parts,
)
from peerloom.datavault.tables.text_files import LINE_LENGTH_MAX

_DELIMITERS = ",;\t|"
_TITLE_LINES_MAX = 30
_ELEMENT = re.compile(r"(.+?)(?:_?\[(\d+)\]|_?(\d+))")


def _spelling(field: Field) -> Callable[[Any], Any] | None:
    if field.shape or field.dtype == "bool":
        return json_text
    return escape if field.is_text else None


def write_csv(file: IO[bytes], stream: Stream, batches: Iterable[Batch], delimiter: str = ",") -> None:
    spellings = {field.name: spell for field in stream.fields if (spell := _spelling(field))}
    spellings |= {"_build": escape, **dict.fromkeys(("_bot", *JSON_KEYS), json_text)}
    header = [*(field.name for field in stream.fields), "_episode", "_offset", *CONTEXT_KEYS, *ENDING_KEYS]
    text = io.TextIOWrapper(file, "utf-8", newline="")
    # All text is quoted, so a spreadsheet that expects another separator is less apt to find a formula inside it.
    writer, keys = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC), EpisodeKeys(stream)
    text.write(delimiter.join(header) + "\r\n")
    for batch in small_parts(batches):
        rows = objects(batch, keys)
        columns = [
            [spellings[key](row[key]) if key in row else "" for row in rows]
            if key in spellings
            else [row.get(key, "") for row in rows]
            for key in header
        ]
        writer.writerows(zip(*columns, strict=True))
    text.detach()


def _find_header(lines: list[str], stream: Stream) -> tuple[int, str]:
    """The line, counted from 0, and the delimiter under which the most cells name a field."""
    names = {plain_name(field.name) for field in stream.fields}

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        line, delimiter = lines[choice[0]].rstrip("\r\n"), choice[1]
        cells = {plain_name(cell.strip('" ')) for cell in line.split(delimiter)}
        cells |= {element[1] for cell in cells if len(cell) < 100 and (element := _ELEMENT.fullmatch(cell))}
        return len(cells & names), -choice[0]

    best = max(itertools.product(range(len(lines)), _DELIMITERS), key=score)
    if not score(best)[0]:
        hint = "; is the file UTF-16? Name its encoding with --encoding" if "\0" in lines[0] else ""
        raise RowError(1, f"no header line names a field of the stream, such as {stream.fields[0].name!r}{hint}")
    return best


class _Columns:
    """How to read each column of a header."""

    def __init__(self, header: list[str], stream: Stream, cells: Cells) -> None:
        self._names = [name.strip() for name in header]
        declared = (*stream.outcome, *stream.fields)
        fields = {plain_name(field.name): field for field in declared}
        exact = {field.name: field for field in declared}
        self._is_export = cells.is_export
        self._single: list[tuple[int, str, Callable[[str], Any], bool]] = []
        elements: dict[str, dict[int, int]] = {}
        counts = Counter(self._names)
        for place, name in enumerate(self._names):
            if name and counts[name] > 1:
                raise FieldError(name, "names two columns")
            field, element = exact.get(name) or fields.get(plain_name(name)), _ELEMENT.fullmatch(plain_name(name)[:100])
            if field is None and element and element[1] in fields and fields[element[1]].shape:
                elements.setdefault(element[1], {})[int(element[2] or element[3])] = place
            elif field is not None:
                is_text = field.is_text and not field.shape and field in stream.fields
                self._single.append((place, name, cells.reader(field), is_text))
            elif name:
                self._single.append((place, name, str, False))
        self._spread = []
        for key, places in elements.items():
            field, count = fields[key], math.prod(fields[key].shape)
            if sorted(places) not in (list(range(count)), list(range(1, count + 1))):
                raise FieldError(field.name, f"has {count} values, and the header has {len(places)} columns for them")
            self._spread.append(
                (field, [places[number] for number in sorted(places)], cells.reader(field, single=True))
            )

    def read(self, cells: list[str]) -> dict[str, Any]:
        """A blank cell is None, but for a text field."""
        if len(cells) != len(self._names) and any(
            map(str.strip, cells[len(self._names) :] + self._names[len(cells) :])
        ):
            raise ValueError(f"it has {len(cells)} cells, and the header has {len(self._names)}")
        if self._is_export:
            cells = [unescape(cell) for cell in cells]
        row = {
            name: read(cells[place]) if is_text or cells[place].strip() else None
            for place, name, read, is_text in self._single
        }
        for field, places, read in self._spread:
            row[field.name] = np.array([read(cells[place]) for place in places], object).reshape(field.shape).tolist()
        return row


def read_csv(lines: Iterator[str], stream: Stream, decimal: str | None) -> Iterator[Row]:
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
    try:
        header = next(reader)
        columns = _Columns(header, stream, Cells(decimal, delimiter, is_export="_offset" in header))
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:
                yield number, columns.read(cells)
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise RowError(number, f"a quoted cell is not closed where it should be ({error})") from None
    except ValueError as error:
        raise RowError(number, str(error)) from None
