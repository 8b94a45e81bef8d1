"""Columns to and from Arrow arrays, for Parquet, CSV and SQL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from peerloom.datavault.batch import Segment
from peerloom.datavault.datasets.cleaning import ending_items
from peerloom.datavault.schema import Field
from peerloom.datavault.schema.fields import COUNT
from peerloom.datavault.schema.lists import items_of
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables.rows import CodedColumn


def arrow_column(field: Field, column: Array) -> Any:
    """An array is nested fixed-size lists, in the field's own dtype. A list is a list of them."""
    if field.max_items:
        return _lists(field, column[COUNT], items_of(column))
    array = pa.array(column.ravel())  # As bytes, text loses its padding.
    array = array.cast(pa.string()) if field.is_text else array
    for length in reversed(field.shape):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _lists(field: Field, counts: Any, items: Array) -> Any:
    offsets = pa.array(np.append(0, np.cumsum(counts, dtype=np.int64)), pa.int32())
    return pa.ListArray.from_arrays(offsets, arrow_column(field.item, items))


def packed_column(field: Field, values: Sequence[bytes | None]) -> Any:
    """From values as `RowCodec.pack_some` gives them. None is null."""
    given = np.array([value is not None for value in values], bool)
    items, counts = ending_items(field, filter(None, values))
    array = _lists(field, counts, items) if field.max_items else arrow_column(field, items)
    return array.take(pa.array(given.cumsum() - 1, mask=~given))


def coded_column(array: Any) -> CodedColumn:
    """From an Arrow array of single values. A null is None."""
    if array.null_count == len(array):
        return CodedColumn([None], np.zeros(len(array), np.int32))
    coded = array.dictionary_encode(null_encoding="encode")
    return CodedColumn(coded.dictionary.to_pylist(), coded.indices.to_numpy())


def row_places(segments: Sequence[Segment]) -> tuple[Array, Array]:
    """For each row, the number of its segment and its offset in its episode."""
    lengths = np.array([segment.rows for segment in segments], np.int64)
    starts = np.array([segment.offset for segment in segments], np.int64) - lengths.cumsum() + lengths
    return np.arange(len(lengths), dtype=np.int32).repeat(lengths), starts.repeat(lengths) + np.arange(lengths.sum())
