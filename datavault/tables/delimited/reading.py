"""Reads CSV as people and their spreadsheets save it."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator

from peerloom.datavault.schema import Stream
from peerloom.datavault.tables.cells import Cells
from peerloom.datavault.tables.delimited.header import ELEMENT, CsvHeader
from peerloom.datavault.tables.nesting import stems_of
from peerloom.datavault.tables.rows import RowBlock, RowError, standard_name
from peerloom.datavault.tables.text_files import LINE_LENGTH_MAX, lines_of

_DELIMITERS = ",;\t|"
_TITLE_LINES_MAX = 30
_BLOCK_LENGTH = 2**19
_NAME = re.compile(r"[^\W\d][\w ./()\[\]%#-]{0,99}")


def _find_header(lines: list[str], stream: Stream | None) -> tuple[int, str]:
    """The line, counted from 0, and the delimiter under which the most cells name a field, or else look like names."""
    names = {standard_name(field.name) for field in stream.fields} | stems_of(stream) if stream else set()

    def score(choice: tuple[int, str]) -> tuple[int, int]:
        line, delimiter = lines[choice[0]].rstrip("\r\n"), choice[1]
        words = {cell.strip('" ') for cell in set(line.split(delimiter))}
        if stream is None:
            return sum(1 for word in words if _NAME.fullmatch(word)), -choice[0]
        cells = {standard_name(word) for word in words if len(word) < 1000 and word.lstrip()[:1].isalpha()}
        cells |= {element[1] for cell in cells if len(cell) < 100 and (element := ELEMENT.fullmatch(cell))}
        return len(cells & names), -choice[0]

    scores = {}
    for choice in itertools.product(range(len(lines)), _DELIMITERS):
        scores[choice] = score(choice)
        if names and scores[choice][0] == len(names):  # No later line can do better, and each may be megabytes.
            break
    best = max(scores, key=scores.__getitem__)
    if not scores[best][0]:
        hint = "; is the file UTF-16? Name its encoding with --encoding" if "\0" in lines[0] else ""
        wanted = f"a field of the stream, such as {stream.fields[0].name!r}" if stream else "the columns"
        raise RowError(1, f"no header line names {wanted}{hint}")
    return best


class _Lines:
    """Feeds the `csv` module from pieces of text, and lets a whole piece be read in another way between two rows."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.pieces = pieces
        self.waiting: deque[str] = deque()  # The rest of the piece that has been begun.

    def __iter__(self) -> Iterator[str]:
        while self.waiting or self.begin(next(self.pieces, "")):
            yield self.waiting.popleft()

    def begin(self, piece: str) -> bool:
        self.waiting.extend(lines_of([piece]))
        return bool(piece)


def read_csv(pieces: Iterator[str], stream: Stream | None, decimal: str | None) -> Iterator[RowBlock]:
    """From pieces of text that are whole lines. Skips a title above the header, empty rows, and repeated headers."""
    pieces, ahead = itertools.tee(pieces)
    first = list(itertools.islice(lines_of(ahead), _TITLE_LINES_MAX))
    del ahead  # Or it would keep every piece.
    if not any(map(str.strip, first)):
        return
    skipped, delimiter = _find_header([line[: 2**20] for line in first], stream)
    csv.field_size_limit(LINE_LENGTH_MAX)
    spaced = f"{delimiter} " in first[skipped]
    lines = _Lines(pieces)
    reader = csv.reader(
        itertools.islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = skipped + 1
    rows: dict[int, list[str]] = {}
    length = 0
    try:
        names = next(reader)
        header = CsvHeader(names, stream, Cells(decimal, delimiter, is_export="_offset" in names))
        while True:
            number = skipped + reader.line_num + 1
            if rows and (length >= _BLOCK_LENGTH or not lines.waiting):
                yield header.block(rows)
                rows, length = {}, 0
            if not lines.waiting:
                if not (piece := next(pieces, "")):
                    return
                if stream and not spaced and (block := header.regular_block(piece, delimiter, number)):
                    skipped += len(block.numbers)
                    yield block
                    continue
                lines.begin(piece)
            if (text := "".join(cells := next(reader))).strip() and cells != names:
                rows[number] = header.fitted(cells)
                length += len(text) + len(cells)
    except csv.Error as error:
        raise RowError(number, f"a quoted cell is not closed where it should be ({error})") from None
    except ValueError as error:
        raise RowError(number, str(error)) from None
