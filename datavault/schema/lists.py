"""Columns of list fields, which are those with `max_items`.

In memory, a list has a fixed size like any other value: a count, then room for `max_items` items, in which all that
is unused is zero. So its column is a structured array that can be sliced and joined as the others are. The spool,
shards and exported files hold only the items that are present.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerloom.datavault.schema.fields import COUNT, COUNT_BYTES, ITEMS, Field
from peerloom.netflow.base.errors import MalformedError

Array = NDArray[Any]


def present(column: Array) -> Array:
    """A mask of the places that hold an item. It has the column's axes, and one of length `max_items`."""
    return np.arange(column.dtype[ITEMS].shape[0]) < column[COUNT][..., None]


def items_of(column: Array) -> Array:
    """The items of all the lists, one after another."""
    return np.asarray(column[ITEMS][present(column)])


def list_column(field: Field, counts: Array, items: Array) -> Array:
    """The reverse of `items_of`. No count may be over `max_items`."""
    column = np.zeros(counts.shape, field.value_dtype)
    column[COUNT] = counts
    column[ITEMS][present(column)] = items
    return column


def split_items(counts: Array, items: Array) -> Array:
    """An array of objects, each of which is one list's items."""
    stops = counts.cumsum(dtype=np.int64).tolist()
    return np.fromiter(map(items.__getitem__, map(slice, [0, *stops], stops)), object, len(stops))


def pack_items(items: Array) -> bytes:
    """One list by itself, as an episode's ending holds it: the count, and the items that are present."""
    return len(items).to_bytes(COUNT_BYTES, "little") + items.tobytes()


def unpack_items(field: Field, data: bytes) -> Array:
    """The reverse of `pack_items`. Raises MalformedError."""
    count = int.from_bytes(data[:COUNT_BYTES], "little")
    if count > (field.max_items or 0) or len(data) != COUNT_BYTES + count * field.item.size:
        raise MalformedError(f"the value of {field.name!r} is not a {field.describe()}")
    return np.frombuffer(data, field.item.value_dtype, offset=COUNT_BYTES)


def list_value(field: Field, items: Array) -> Array:
    """One list, as an array with no dimensions."""
    value = np.zeros((), field.value_dtype)
    value[COUNT], value[ITEMS][: len(items)] = len(items), items
    return value


def trimmed(field: Field, data: bytes) -> bytes:
    """Any field's bytes in a row, as an episode's ending holds them."""
    if not field.max_items:
        return data
    return data[: COUNT_BYTES + int.from_bytes(data[:COUNT_BYTES], "little") * field.item.size]
