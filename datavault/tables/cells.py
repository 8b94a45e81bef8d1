"""The text of a CSV cell, as the value that its field expects. What could mean two things is refused."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from peerloom.datavault.schema import Field, FieldError
from peerloom.datavault.tables.jsonl import parse_json

TRUTHS = {"true": True, "t": True, "yes": True, "y": True, "false": False, "f": False, "no": False, "n": False}

# A spreadsheet runs a cell that starts like this. An apostrophe in front keeps it text, and is itself escaped.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r\n])")
_SERIAL_DAYS_MAX = 100_000
_PLAIN_FRACTION = re.compile(r"-?[0-9]{1,99}\.[0-9]{1,99}")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_WORD = re.compile(r"[^\s,;|()\[\]]+")
_SPELLING = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "’": "'"})
_PLAIN_NUMBERS = msgspec.json.Decoder(list[int | float | bool])


class _TooLargeError(FieldError):
    """A cell reads as a number that no float holds, as some hexadecimal ids do."""


def escape(text: str) -> str:
    return "'" + text if _FORMULA.match(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


class Cells:
    """Reads the cells of one file. The first number that shows its decimal mark settles it for the rest."""

    def __init__(self, decimal: str | None, delimiter: str, *, is_export: bool = False) -> None:
        self.is_export = is_export  # Only our own files escape formulas, and are sure to count time in seconds.
        self.decimal = decimal
        self._delimiter = delimiter

    def reader(self, field: Field, *, single: bool = False) -> Callable[[str], Any]:
        """For a cell that is not blank. It holds the whole field, or with `single`, one of its values."""
        if field.max_items:
            return lambda cell: self._list(field, cell)
        if field.shape and not single:
            return lambda cell: self._array(field, cell)
        if field.is_text:
            return str
        read = self._timestamp if field.dtype == "timestamp" and not self.is_export else self._number
        return lambda cell: read(field, cell)

    def guesser(self, column: str) -> Callable[[str], Any]:
        """For a column that has no field yet. A cell is JSON, a number or a truth value if it can be, and else text."""
        number = Field("cell", "float64")

        def guess(cell: str) -> Any:
            if cell.lstrip().startswith(("[", "{")):
                with contextlib.suppress(ValueError):
                    return parse_json(cell)
            try:
                return self._number(number, cell)
            except _TooLargeError:
                return cell
            except FieldError as error:
                raise FieldError(column, error.problem) from None

        return guess

    def holds_numbers(self, field: Field) -> bool:
        """Whether digits in this field's cells mean just that number."""
        return not field.is_text and (field.dtype != "timestamp" or self.is_export)

    def plain_numbers(self, field: Field, cells: Sequence[str]) -> list[Any] | None:
        """A whole column of single values, if each is spelled as in JSON and none has a mark that is unsettled."""
        text = ";".join(cells)
        if not self.holds_numbers(field) or any(mark in text for mark in ".," if mark != self.decimal):
            return None
        try:
            numbers = _PLAIN_NUMBERS.decode(f"[{text.replace(',', '.').replace(';', ',')}]")
        except msgspec.DecodeError:
            return None
        return numbers if len(numbers) == len(cells) else None

    def _timestamp(self, field: Field, cell: str) -> Any:
        if re.fullmatch(r"\s*(19|20)\d{6}\s*", cell):
            return cell  # Such as 20240331.
        seconds = self._number(field, cell)
        if not isinstance(seconds, str) and 0 < seconds < _SERIAL_DAYS_MAX:
            raise FieldError(
                field.name, f"holds {cell!r}, which may be a spreadsheet's count of days; save it as a date"
            )
        return seconds

    def _number(self, field: Field, cell: str) -> Any:
        """A number or a truth value. Anything else stays text, for the field to refuse."""
        if cell.removeprefix("-").isdecimal() and len(cell) < 100:
            return int(cell)
        if self.decimal == "." and _PLAIN_FRACTION.fullmatch(cell):
            return float(cell)
        text = cell.translate(_SPELLING).strip()
        if text.lower() in (TRUTHS if field.dtype == "bool" else ("true", "false")):
            return TRUTHS[text.lower()]
        if re.fullmatch(r"[+-]?(nan|inf|infinity)", text.lower()):
            return float(text)
        marks = [mark for mark in self.decimal or ".," if len(text) < 400 and _NUMBER[mark].fullmatch(text)]
        if not marks:
            return cell
        if _THOUSANDS.fullmatch(text) and not self.decimal:
            if "," in text or self._delimiter == ";" or field.storage.kind != "f":
                problem = f"holds {cell!r}, which may be thousands or a fraction; say which mark starts a fraction"
                raise FieldError(field.name, problem + ", with --decimal . or --decimal ,")
            marks = ["."]
        if len(marks) == 1:
            self.decimal = marks[0]
        digits = re.sub(r"[ ',]" if marks[0] == "." else r"[ '.]", "", text).replace(",", ".")
        if digits.lstrip("+-").isdecimal():
            return int(digits)
        if math.isinf(number := float(digits)):
            raise _TooLargeError(field.name, f"cannot hold {cell}: it is too large for {field.dtype}")
        return number

    def _array(self, field: Field, cell: str) -> Any:
        """JSON, or else the values in order as Python, NumPy or a person writes them."""
        try:
            return parse_json(cell)
        except ValueError:
            words = _WORD.findall(cell)
        if field.is_text or len(words) != math.prod(field.shape):
            raise FieldError(field.name, f"must be a JSON list of shape {list(field.shape)}")
        return _reshaped(field, words, field.shape)

    def _list(self, field: Field, cell: str) -> Any:
        """As `_array`. No fixed length can show a misreading here, so commas and brackets must leave no doubt."""
        if cell.lstrip().startswith("["):
            with contextlib.suppress(ValueError):
                return parse_json(cell)
        if not cell.strip():
            return []
        if field.storage.kind == "f" and re.search(r"\d,\d", cell) and not cell.lstrip().startswith(("[", "(")):
            problem = f"holds {cell!r:.60}, in which a comma may start a fraction; write a JSON list, such as [1.5, 2]"
            raise FieldError(field.name, problem)
        words, groups = _WORD.findall(cell), {len(_WORD.findall(part)) for part in re.split(r"[()\[\];|]", cell)}
        is_grouped = not field.shape or groups <= {0, len(words), field.shape[-1], math.prod(field.shape)}
        if field.is_text or not is_grouped or len(words) % math.prod(field.shape):
            raise FieldError(field.name, f"must be a JSON list of up to {field.max_items} {field.item.describe()}")
        return _reshaped(field, words, (-1, *field.shape))


def _reshaped(field: Field, words: list[str], shape: tuple[int, ...]) -> Any:
    read = Cells(".", ",").reader(field.item, single=True)
    return np.array(list(map(read, words)), object).reshape(shape).tolist()
