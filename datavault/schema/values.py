"""Which values fit a field. A value is stored exactly or refused, except that floats round to the field's precision."""

import hashlib
import reprlib
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerloom.datavault.schema.fields import COUNT, IDENTIFIER_DIGITS, Field, FieldError
from peerloom.datavault.schema.lists import items_of, list_column, list_value, present, split_items
from peerloom.datavault.schema.times import seconds_of

Array = NDArray[Any]

TIMESTAMP_MAX_S = 253_402_300_799  # The end of the year 9999. More than that is milliseconds, by mistake.


def as_value(field: Field, value: object) -> Array:
    """One sample's value, in the field's storage dtype."""
    if field.max_items:
        return list_value(field, as_items(field, value))
    array = _as_array(field, value)
    if array.shape != field.shape:
        raise FieldError(field.name, f"must {_shape_text(field.shape)}, not {_shape_text(array.shape)}")
    return _cast(field, array)


def as_items(field: Field, value: object) -> Array:
    """The items of one sample's list, in the field's storage dtype."""
    if isinstance(value, np.ndarray | np.void) and value.dtype == field.value_dtype and not value.shape:
        return items_of(np.asarray(value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = list(value)
    array = _as_array(field, value)
    if array.shape[:1] == (0,):
        return np.empty((0, *field.shape), field.storage)
    if array.ndim == 0 or array.shape[1:] != field.shape:
        found = "be blank" if value is None else _shape_text(array.shape)
        raise FieldError(field.name, f"must {_wanted_text(field)}, not {found}")
    if len(array) > (field.max_items or 0):
        raise FieldError(field.name, f"has {len(array):,} items, and max_items is {field.max_items}")
    return _cast(field, array)


def as_column(field: Field, values: Any) -> Array:
    """Many samples' values, in the field's storage dtype. The error names the first row that does not fit."""
    try:
        if field.max_items:
            return _as_lists(field, values)
        array = _as_array(field, values)
        if array.shape[:1] == (0,):
            return np.empty((0, *field.shape), field.storage)
        if array.ndim == 0 or array.shape[1:] != field.shape:
            raise FieldError(field.name, f"must have one value for each row, and not {_shape_text(array.shape)}")
        return _cast(field, array)
    except FieldError:
        if not isinstance(values, list | tuple) and np.ndim(values) == 0:
            raise
    rows = np.empty(len(values), field.value_dtype)
    for row, value in enumerate(values):
        try:
            rows[row] = as_value(field, value)
        except FieldError as error:
            raise FieldError(field.name, error.problem, row) from None
    return rows


def _as_lists(field: Field, values: Any) -> Array:
    if isinstance(values, np.ndarray) and values.dtype == field.value_dtype and values.ndim == 1:
        return values
    if not isinstance(values, list | tuple) and np.ndim(values) == 0:
        raise FieldError(field.name, "must have one list for each row, and not be a single value")
    lists = [as_items(field, value) for value in values]
    return list_column(field, np.array(list(map(len, lists))), np.concatenate([as_items(field, ()), *lists]))


def default_of(field: Field) -> Array:
    """The value to store when a sample leaves this field out."""
    if field.default is None:
        raise FieldError(field.name, "is missing")
    if isinstance(field.default, tuple):
        return as_value(field, field.default)
    return np.broadcast_to(_cast(field, _as_array(field, field.default)), field.shape)


def readable(field: Field, column: Array) -> Array:
    """The column as people want it: text and identifiers as str, each list as an array, and the rest unchanged."""
    if field.max_items:
        items = readable(field.item, items_of(column))
        return split_items(column[COUNT], items) if column.ndim else items
    if not field.is_text:
        return column
    texts = [text.decode() for text in column.ravel().tolist()]
    return np.array(texts, dtype=object).reshape(column.shape)


def unfit_rows(field: Field, column: Array) -> dict[str, Array]:
    """For each reason to quarantine a sample that applies here, a mask of the rows that have it."""
    if field.max_items:
        rows, unfit = present(column).nonzero()[0], unfit_rows(field.item, items_of(column))
        return {reason: np.bincount(rows[mask], minlength=len(column)) > 0 for reason, mask in unfit.items()}
    masks: dict[str, Any] = {}
    if field.storage.kind == "f":
        masks["non_finite"] = ~np.isfinite(column)
    if field.is_text and not _is_text(b" ".join(texts := column.ravel().tolist())):
        masks["invalid_text"] = np.array([not _is_text(text) for text in texts]).reshape(column.shape)
    if field.dtype == "bool":
        masks["out_of_range"] = column.view(np.uint8) > 1
    elif field.classes or field.min is not None or field.max is not None:
        lows = [bound for bound in (field.min, 0 if field.classes else None) if bound is not None]
        highs = [bound for bound in (field.max, field.classes - 1 if field.classes else None) if bound is not None]
        with np.errstate(over="ignore"):  # A bound may lie beyond the dtype.
            masks["out_of_range"] = (column < max(lows, default=-np.inf)) | (column > min(highs, default=np.inf))
    return {reason: mask.reshape(len(column), -1).any(axis=1) for reason, mask in masks.items() if mask.any()}


def _is_text(data: bytes) -> bool:
    return b"\0" not in data and (data.isascii() or data.decode(errors="ignore").encode() == data)


def _shape_text(shape: tuple[int, ...]) -> str:
    return f"have shape {list(shape)}" if shape else "be a single value"


def _wanted_text(field: Field) -> str:
    if not field.max_items:
        return _shape_text(field.shape)
    return f"be a list of items of shape {list(field.shape)}" if field.shape else "be a list of single values"


def _refuse(field: Field, value: object, why: str) -> FieldError:
    if value is None:
        return FieldError(field.name, f"is blank: {why}")
    shown = value.item() if isinstance(value, np.generic) else value
    if isinstance(shown, int) and shown.bit_length() > 128:
        return FieldError(field.name, f"cannot hold a number of {shown.bit_length()} bits: {why}")
    return FieldError(field.name, f"cannot hold {reprlib.repr(shown)}: {why}")


def _as_array(field: Field, value: object) -> Array:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, bytes | bytearray) and field.dtype == "uint8":
        if field.max_items and not len(value) % field.item.size:
            return np.frombuffer(value, np.uint8).reshape(-1, *field.shape)
        if not field.max_items and field.shape and len(value) == field.size:
            return np.frombuffer(value, np.uint8).reshape(field.shape)
    try:
        array = np.asarray(value, dtype=object if field.is_text else None)
        if array.dtype.kind == "f" and field.storage.kind in "iu" and np.abs(array).max(initial=0) >= 2**53:
            return np.asarray(value, dtype=object)  # NumPy rounds a list that mixes large integers with others.
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(value, list | tuple):
            raise FieldError(field.name, f"must {_wanted_text(field)}, not be lists of uneven length") from None
        raise _refuse(field, value, str(error)) from None
    return np.asarray(value, dtype=object) if array.dtype.kind in "US" else array


def _cast(field: Field, array: Array) -> Array:
    if field.is_text:
        convert = text_converter(field)
        return np.array([convert(field, item) for item in array.ravel().tolist()], field.storage).reshape(array.shape)
    if field.dtype == "timestamp":
        return _timestamps(field, array)
    if array.dtype.kind not in "biuf":
        array = _numbers(field, array)
    return _floats(field, array) if field.storage.kind == "f" else _integers(field, array)


def _numbers(field: Field, array: Array) -> Array:
    """The values as Python numbers, which compare exactly whatever their size."""
    items = [item.item() if isinstance(item, np.generic) else item for item in array.ravel().tolist()]
    for item in items:
        if not isinstance(item, int | float):
            raise _refuse(field, item, f"it takes {'true or false' if field.dtype == 'bool' else 'numbers'}")
        if isinstance(item, int) and item.bit_length() > 1023:
            raise _refuse(field, item, f"it is too large for {field.dtype}")
    return np.array(items, dtype=float if field.storage.kind == "f" else object).reshape(array.shape)


def _floats(field: Field, array: Array) -> Array:
    if array.dtype == field.storage:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(field.storage)
    infinite = np.isinf(cast)
    if infinite.any() and (overflowed := infinite & np.isfinite(array)).any():
        raise _refuse(field, array[overflowed].flat[0], f"it is too large for {field.dtype}")
    return cast


def integer_range(field: Field) -> tuple[int, int]:
    if field.dtype == "bool":
        return 0, 1
    if field.classes is not None:
        return 0, field.classes - 1
    return int(np.iinfo(field.storage).min), int(np.iinfo(field.storage).max)


def _integers(field: Field, array: Array) -> Array:
    if array.dtype == field.storage and field.classes is None and field.dtype != "bool":
        return array
    if array.dtype.kind in "fO":
        with np.errstate(invalid="ignore"):
            fractional = np.asarray(array % 1 != 0)
        if fractional.any():
            raise _refuse(field, array[fractional].flat[0], f"{field.dtype} takes whole numbers")
    elif array.dtype.kind == "b":
        array = array.view(np.uint8) != 0  # A view of other bytes may hold a True that is not 1.
    low, high = integer_range(field)
    for extreme in (array.min(), array.max()):
        if not low <= int(extreme) <= high:
            owner = f"its {field.classes} classes are" if field.classes else f"{field.dtype} is"
            raise _refuse(field, extreme, f"{owner} from {low} to {high}")
    return np.asarray(array, field.storage)


def text_converter(field: Field) -> Callable[[Field, object], bytes]:
    return _text_bytes if field.dtype == "text" else _identifier_bytes


def _text_bytes(field: Field, item: object) -> bytes:
    if not isinstance(item, str | bytes):
        raise _refuse(field, item, "it takes text")
    data = item.encode(errors="surrogatepass") if isinstance(item, str) else item
    if not _is_text(data):
        raise _refuse(field, item, "text must be valid Unicode with no NUL character")
    if len(data) > field.storage.itemsize:
        raise _refuse(field, item, f"it is {len(data)} bytes of UTF-8, and max_bytes is {field.storage.itemsize}")
    return data


def _identifier_bytes(field: Field, item: object) -> bytes:
    """A hash of fixed size. Sealing replaces it by a keyed pseudonym. Empty text means no one, and stays empty."""
    if isinstance(item, bool) or not isinstance(item, str | bytes | int | np.integer | uuid.UUID):
        raise _refuse(field, item, "an identifier is text, bytes, an integer or a UUID")
    data = item if isinstance(item, bytes) else str(item).encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:IDENTIFIER_DIGITS].encode() if data else b""


def _timestamps(field: Field, array: Array) -> Array:
    if array.dtype.kind == "M":
        array = array.astype("datetime64[s]").astype(np.int64)
    elif array.dtype.kind not in "iuf":
        array = np.array([_seconds(field, item) for item in array.ravel().tolist()]).reshape(array.shape)
    for extreme in (array.min(), array.max()):
        if not 0 <= float(extreme) <= TIMESTAMP_MAX_S:
            raise _refuse(field, extreme, "a timestamp is in seconds since 1970, not milliseconds")
    return array.astype(np.int64)


def _seconds(field: Field, item: object) -> float:
    try:
        return seconds_of(item)
    except (ValueError, OverflowError) as error:
        raise _refuse(field, item, str(error)) from None
