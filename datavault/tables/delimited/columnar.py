"""Reads a regular piece of a CSV file a column at a time, with Arrow, to the values that its cells would give singly.

Anything unusual makes a function here return None, and the piece is then read row by row. That also explains errors.
"""

import functools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.values import Array

_DIGITS, _FRACTION = b"0123456789-", b".eE+"


def text_columns(text: str, delimiter: str, width: int) -> list[Any] | None:
    """Arrow arrays of the cells, if each line is a row of `width` of them. Arrow would pass over stray quotes."""
    data, mark = text.encode(), re.escape(delimiter).replace("\\\t", r"\t")
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{mark}]*)'
    regular = rf"\A(?:{cell}(?:{mark}{cell})*\r?\n)*\z"
    if text.startswith("\ufeff") or not pc.match_substring_regex(pa.scalar(data), regular).as_py():
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _joined(cells: Any) -> bytes:
    """All the cells' text, end to end."""
    offsets = np.frombuffer(cells.buffers()[1], np.int32)
    return bytes(cells.buffers()[2][offsets[cells.offset] : offsets[cells.offset + len(cells)]])


def _parsed(cells: Any, has_fractions: bool, field: Field) -> Array | None:
    try:
        numbers: Array = cells.cast(pa.float64() if has_fractions else pa.int64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    exact_below = np.inf if field.storage.kind == "f" else 2**53
    return numbers if not has_fractions or np.abs(numbers).max() < exact_below else None


def plain_numbers(field: Field, cells: Any, decimal: str | None) -> Array | None:
    """A column of single values, if each is in digits, and any fraction follows a point that is known to start one."""
    rest = _joined(cells).translate(None, _DIGITS)
    if rest.translate(None, _FRACTION) or (b"." in rest and decimal != "."):
        return None
    return _parsed(cells, bool(rest), field)


def plain_arrays(field: Field, cells: Any) -> Array | None:
    """A column of arrays, if each cell is numbers in JSON's brackets, nested exactly as the field's shape."""
    brackets = functools.reduce(lambda inner, length: b"[%b]" % b",".join([inner] * length), field.shape[::-1], b"")
    rest = _joined(cells).translate(None, _DIGITS + b" ")
    if (bare := rest.translate(None, _FRACTION)) != brackets * len(cells):
        return None
    lists = pc.split_pattern(cells, ",")
    if (lists.value_lengths().to_numpy() != brackets.count(b",") + 1).any():
        return None
    numbers = _parsed(pc.ascii_rtrim(pc.ascii_ltrim(lists.flatten(), "[ "), "] "), bare != rest, field)
    return None if numbers is None else numbers.reshape(len(cells), *field.shape)
