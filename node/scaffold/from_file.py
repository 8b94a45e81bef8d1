"""A draft from the first rows of a file. A type cannot change once live, so each guess leaves room to spare."""

import contextlib
import csv
import datetime
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from peerloom.datavault.schema import Field, FieldError, Stream
from peerloom.datavault.tables import Dialect, Row, RowError, read_rows
from peerloom.datavault.tables.cells import Cells, TooLargeError
from peerloom.datavault.tables.delimited.reading import DELIMITERS, TITLE_LINES_MAX
from peerloom.datavault.tables.formats import format_of
from peerloom.datavault.tables.jsonl import parse_json
from peerloom.datavault.tables.rows import each_row, plain_name
from peerloom.datavault.tables.text_files import read_lines
from peerloom.netflow.errors import UsageError
from peerloom.node.imports.columns import Layout, Roles
from peerloom.node.scaffold.draft import Draft

_ROWS_MAX = 2000
_VALUES_MAX = 2**22  # In arrays. As lists, 2,000 frames would take gigabytes.
_CLASSES_MAX = 1024
_TARGETS = ("action", "move", "choice", "label", "target")
_NO_INPUTS = ("timestamp", "identifier")
_NO_FIELDS = Stream("sample", (Field("none", "bool"),))


def _field_name(column: str) -> str:
    return column if re.fullmatch(r"[\w.-]+", column) else plain_name(column)


def _csv_header(path: Path, dialect: Dialect) -> tuple[list[str], str]:
    """The first of the lines with the most cells that are names, and its delimiter."""
    lines = itertools.islice(read_lines(path, dialect.encoding, lambda _: None), TITLE_LINES_MAX)
    choices = [
        ([cell.strip() for cell in cells if re.fullmatch(r"[^\W\d_][\w .-]{0,63}", cell.strip())], delimiter)
        for line in lines
        for delimiter in DELIMITERS
        for cells in csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True)
    ]
    return max(choices, key=lambda choice: len(choice[0]), default=([], ","))


def _is_id(column: str) -> bool:
    return plain_name(column).split("_")[-1] == "id"


def _csv_value(cell: str, read: Callable[[str], Any]) -> Any:
    if cell[0] == "[":
        with contextlib.suppress(ValueError):
            return parse_json(cell)
    try:
        return read(cell)
    except TooLargeError:
        return cell


def _csv_rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    names, delimiter = _csv_header(path, dialect)
    if not names:
        raise UsageError(f"{path} has no header line that names its columns")
    texts = Stream("sample", tuple(Field(name, "text") for name in dict.fromkeys(map(_field_name, names))))
    cells = Cells(dialect.decimal, delimiter)
    readers = {name: str if _is_id(name) else cells.reader(Field(_field_name(name), "float64")) for name in names}
    for number, row in each_row(read_rows(path, "csv", texts, dialect, lambda _: None)):
        given = {name: cell.strip() for name, cell in row.items() if name in readers and cell.strip()}
        try:
            yield number, dict.fromkeys(names) | {name: _csv_value(cell, readers[name]) for name, cell in given.items()}
        except FieldError as error:
            raise RowError(number, str(error)) from None


def _count(value: Any) -> int:
    """About how many single values this is."""
    count = 1
    while isinstance(value, list) and value:
        count, value = count * len(value), value[0]
    return count * int(getattr(value, "size", 1))


def _rows(path: Path, dialect: Dialect) -> list[dict[str, Any]]:
    kind = format_of(path)
    if kind == "minari":
        raise UsageError("for a Minari dataset, give the id of its environment with --gym")
    parts = _csv_rows(path, dialect) if kind == "csv" else read_rows(path, kind, _NO_FIELDS, dialect, lambda _: None)
    rows, values = [], 0
    try:
        for _, row in itertools.islice(each_row(parts), _ROWS_MAX):
            rows.append(row)
            values += sum(_count(value) for value in row.values() if type(value) in (list, np.ndarray))
            if values > _VALUES_MAX:
                break
    except RowError as error:
        raise UsageError(f"{path}, {'row' if kind == 'parquet' else 'line'} {error.number}: {error}") from None
    return rows


def _is_time(value: object) -> bool:
    return isinstance(value, datetime.date) or bool(re.match(r"\d{4}-\d\d-\d\d", str(value)))


def _guess(name: str, values: list[Any]) -> Field:
    """Raises ValueError, with the reason why the column is best left out."""
    if _is_id(name) and all(isinstance(value, int | str) for value in values):
        return Field(name, "identifier")
    if all(map(_is_time, values)):
        return Field(name, "timestamp")
    texts = [value for value in values if isinstance(value, str)]
    if 0 < len(texts) < len(values):
        raise ValueError(f"it has text among its numbers, such as {texts[0]!r:.40}")
    if texts and all(len(re.findall(r"\d", text)) * 3 > len(text) for text in texts):
        raise ValueError(f"{texts[0]!r:.40} is text. Write a number with no quotes or unit, and a date as 2024-03-31")
    if texts:
        raise ValueError('text may tell who a player is. To keep it, declare it as "text" or "identifier"')
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError("its shape varies") from None
    shape = array.shape[1:]
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError("it does not hold numbers alone")
    if array.dtype.kind == "b":
        return Field(name, "bool", shape)
    largest = np.abs(array[np.isfinite(array)].astype(float)).max(initial=0)
    is_class = not shape and plain_name(name) in _TARGETS and np.isin(array, range(_CLASSES_MAX)).all()
    if array.dtype.kind == "f" and not is_class:  # A spreadsheet writes 3.0 for 3.
        return Field(name, "float32" if largest < 2**20 else "float64", shape)
    if shape and array.min() >= 0 and largest < 256:
        return Field(name, "uint8", shape)
    return Field(name, "int32" if largest < 2**24 else "uint64" if array.dtype.kind == "u" else "int64", shape)


def file_draft(path: Path, stream_name: str, dialect: Dialect) -> Draft:
    rows = _rows(path, dialect)
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if not key.startswith("_")]
    layout = Layout(columns, _NO_FIELDS, Roles())
    roles = {layout.episode: "it tells the episode", layout.player: "it names the player"}
    roles |= dict.fromkeys((layout.end, layout.truncated), "it ends the episode")
    fields: dict[str, Field] = {}
    notes, left_out, target = {}, {}, None
    for column in columns:
        values = [row[column] for row in rows if row.get(column) is not None]
        try:
            if column in roles or not values:
                raise ValueError(roles.get(column, "it is empty"))
            field = _guess(_field_name(column.strip()), values)
        except ValueError as error:
            left_out[column] = f"{error}."
            continue
        if plain_name(column) in ("reward", "score") and not field.shape and field.dtype == "int32":
            field = replace(field, dtype="float32")
        if len(values) < len(rows):
            field, notes[field.name] = replace(field, default="" if field.is_text else 0), "Some rows lack it."
        if target is None and plain_name(column) in _TARGETS and field.dtype != "timestamp":
            target = field.name
            if field.dtype == "int32" and not field.shape and 0 <= min(values) <= max(values) < _CLASSES_MAX:
                field = replace(field, classes=max(2, int(max(values)) + 1))
                notes[field.name] = "Raise classes if the file's first rows do not show them all."
        fields[field.name] = field
    if not fields:
        raise UsageError(f"{path} has no column of numbers to make a stream from")
    usable = [name for name, field in fields.items() if field.dtype not in _NO_INPUTS and plain_name(name) != "reward"]
    inputs = [name for name in usable if name != target]
    return Draft(Stream(stream_name, tuple(fields.values())), inputs, [target] if target else [], notes, left_out)
