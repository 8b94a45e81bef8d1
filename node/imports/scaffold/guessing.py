"""The field that would hold a column. A type cannot change once live, so each guess leaves room to spare.

What may name a person or tell a time never becomes a plain number: it is an identifier or a timestamp, which a
device anonymizes, or it is left out.
"""

import datetime
import re
from typing import Any

import numpy as np
from msgspec.structs import replace

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.times import seconds_of
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables.cells import Cells
from peerloom.datavault.tables.nesting import Items

CLASSES_MAX = 1024

_OWNERS = "user|player|worker|account|device|client|customer|member|participant|subject|steam|session|machine|owner"
_ID = re.compile(
    rf"(^|_)(ids?|uid|uuid|guid|xuid|puuid|ip|imei|phone|({_OWNERS}|game|match)ids?)(_|\d*$)"
    rf"|(^|_)({_OWNERS})(_(num|number|no|nr|key|code|hash))?$"
)
_DATE = re.compile(r"(^|_)(date|datetime|birthday|birthdate|dob|created|updated|at$)(_|$)")
_CLOCK_SECONDS = (9e8, 4.2e9)  # From 1998 to 2103.
_SERIAL_DAYS = (36_000, 74_000)  # The same years, as a spreadsheet counts them.
_ID_MIN = 10**8  # A game's own counts seldom lie wholly above this.


def words_of(name: str) -> str:
    """A name in lower case, with "_" between its words: `workerId` is `worker_id`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").casefold()


def guess_field(name: str, values: list[Any], is_target: bool, is_csv: bool) -> Field:
    """Raises ValueError, with the reason why the column is best left out. In CSV, any cell can be read as text."""
    if all(isinstance(value, list | np.ndarray) for value in values):
        lengths = set(map(len, values))
        if len(lengths) > 1 or Items in map(type, values):
            items = [item.item() if isinstance(item, np.generic) else item for value in values for item in value]
            if (item := guess_field(name, items, False, False)).max_items:
                raise ValueError("the items of its lists vary in shape")
            return replace(item, max_items=2 ** (2 * max(lengths) - 1).bit_length())  # Twice the longest, or more.
    if _ID.search(words_of(name)) and not all(isinstance(value, bool) for value in values):
        return _identifier(name, values, is_csv)
    if all(map(_is_date, values)):
        return Field(name, "timestamp")
    read = Cells(None, ",").guesser(name)  # Some programs write numbers as text, and an import reads them.
    values = [read(value) if isinstance(value, str) else value for value in values]
    array = _numbers(values)
    shape = array.shape[1:]
    if array.dtype.kind == "b":
        return Field(name, "bool", shape)
    sizes = np.abs(array[np.isfinite(array)].astype(float))
    if private := _private_number(name, values, sizes[sizes > 1], shape):  # 0 and -1 stand for none.
        return private
    largest = sizes.max(initial=0)
    is_class = is_target and not shape and np.isin(array, range(CLASSES_MAX)).all()
    if array.dtype.kind == "f" and not is_class:  # A spreadsheet writes 3.0 for 3.
        return Field(name, "float32" if largest < 2**20 else "float64", shape)
    if shape and array.min() >= 0 and largest < 256:
        return Field(name, "uint8", shape)
    dtype: Any = "int32" if largest < 2**24 else "uint64" if array.dtype.kind == "u" else "int64"
    return Field(name, dtype, shape, classes=max(2, int(largest) + 1) if is_class else None)


def _is_date(value: object) -> bool:
    try:
        return isinstance(value, datetime.date | str) and seconds_of(value) >= 0
    except (ValueError, OverflowError):
        return False


def _identifier(name: str, values: list[Any], is_csv: bool = False) -> Field:
    if not all(type(value) in (int, str) or (is_csv and type(value) is float) for value in values):
        raise ValueError("it may tell who a player is, and an identifier is text or a whole number")
    return Field(name, "identifier")


def _numbers(values: list[Any]) -> Array:
    texts = [value for value in values if isinstance(value, str)]
    if 0 < len(texts) < len(values):
        raise ValueError(f"it has text among its numbers, such as {texts[0]!r:.40}")
    if texts and all(len(re.findall(r"\d", text)) * 3 > len(text) for text in texts):
        raise ValueError(f"{texts[0]!r:.40} is text. Write a number with no unit, and a date as 2024-03-31")
    if texts:
        raise ValueError('text may tell who a player is. To keep it, declare it as "text" or "identifier"')
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError("its shape varies") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError("it does not hold numbers alone")
    return array


def _private_number(name: str, values: list[Any], sizes: Array, shape: tuple[int, ...]) -> Field | None:
    """The field for numbers that look like times or ids, whatever their name."""
    if not sizes.size:
        return None
    low, high = _CLOCK_SECONDS
    if low <= sizes.min() and sizes.max() <= high:
        return Field(name, "timestamp", shape)
    for scale, unit in ((1e3, "milliseconds"), (1e6, "microseconds"), (1e9, "nanoseconds")):
        if low <= sizes.min() / scale and sizes.max() / scale <= high:
            raise ValueError(f'it looks like the time in {unit}. To keep it, record seconds as a "timestamp"')
    is_serial = _SERIAL_DAYS[0] <= sizes.min() and sizes.max() <= _SERIAL_DAYS[1]
    if _DATE.search(words_of(name)) or (is_serial and re.search("time|day|when|stamp", words_of(name))):
        raise ValueError("it looks like a date. To keep it, write it as 2024-03-31")
    return _identifier(name, values) if sizes.min() >= _ID_MIN and not (sizes % 1).any() else None
