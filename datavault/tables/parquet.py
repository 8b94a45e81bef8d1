"""Parquet. An array is a column of nested fixed-size lists, in the field's own dtype. A list is a list of them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from peerloom.datavault.batch import Batch, concatenate
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.schema import Stream
from peerloom.datavault.schema.lists import split_items
from peerloom.datavault.tables.arrow import arrow_column, coded_column, packed_column, row_places
from peerloom.datavault.tables.exporting import EpisodeKeys, json_text, small_parts
from peerloom.datavault.tables.rows import BLOCK_ROWS_MAX, CONTEXT_KEYS, ENDING_KEYS, JSON_KEYS, Progress, RowBlock
from peerloom.netflow.base.errors import UsageError

_GROUP_BYTES = 4 * 2**20  # Writing a list takes some twenty bytes of memory for each value.
_GROUP_ROWS = 2**16
_KEY_TYPES = {"_schema": pa.int64(), "_bot": pa.bool_()}


def _table(batch: Batch, schema_versions: list[int], keys: EpisodeKeys) -> Any:
    """`schema_versions` has an item for each segment."""
    columns = {field.name: arrow_column(field, batch.columns[field.name]) for field in batch.stream.fields}
    owners, offsets = row_places(batch.segments)
    lasts = pa.array(owners, mask=np.diff(owners, append=-1) == 0)  # Null but on a segment's last row.
    columns["_episode"] = pa.array([segment.episode.hex() for segment in batch.segments], pa.string()).take(owners)
    columns["_offset"] = pa.array(offsets)
    spelled = [keys.context(*pair) | keys.ending(pair[0]) for pair in zip(batch.segments, schema_versions, strict=True)]
    for key in (*CONTEXT_KEYS, *ENDING_KEYS):
        values = [json_text(each[key]) if key in JSON_KEYS and key in each else each.get(key) for each in spelled]
        columns[key] = pa.array(values, _KEY_TYPES.get(key, pa.string())).take(lasts if key in ENDING_KEYS else owners)
    outcomes = list(map(keys.outcomes.packed, batch.segments))
    for name, field in keys.outcomes.columns.items():
        columns[name] = packed_column(field, [each.get(field.name) for each in outcomes]).take(lasts)
    return pa.table(columns)


def write_parquet(file: IO[bytes], stream: Stream, samples: Iterable[Batch]) -> None:
    keys = EpisodeKeys(stream)
    empty = Batch(stream, 0, {field.name: np.empty(0, field.value_dtype) for field in stream.fields}, [])
    # Statistics stay in memory until the end, and those of a final frame would be two copies of it.
    depths = {field: len(field.shape) + bool(field.max_items) for field in stream.fields}
    indexed = [*(field.name for field, depth in depths.items() if not depth), "_episode", "_schema", "_build"]
    # A dictionary of floats takes four times as long to write, and mostly makes the file larger.
    repeating = [each.name + ".list.element" * depths[each] for each in stream.fields if each.storage.kind != "f"]
    options = {"write_statistics": indexed, "use_dictionary": [*repeating, "_episode", *CONTEXT_KEYS, *ENDING_KEYS]}
    group_rows = min(_GROUP_ROWS, _GROUP_BYTES // stream.row_bytes)
    with pq.ParquetWriter(file, _table(empty, [], keys).schema, compression="zstd", **options) as writer:
        for group in batches(small_parts(samples), lambda part: part.rows, count=None, size=group_rows):
            schema_versions = [batch.schema_version for batch in group for _ in batch.segments]
            writer.write_table(_table(concatenate(group), schema_versions, keys))


def values_of(array: Any) -> Any:
    """An Arrow column's values by row. Numbers, and even lists of them, become one array, which is far faster."""
    shape, inner = [len(array)], array
    while not inner.null_count and len(inner) and (pa.types.is_nested(inner.type) and hasattr(inner, "value_lengths")):
        if pa.types.is_map(inner.type) or len(lengths := inner.value_lengths().unique()) != 1:
            break
        shape.append(lengths[0].as_py())
        inner = inner.flatten()
    is_number = pa.types.is_integer(inner.type) or pa.types.is_floating(inner.type) or pa.types.is_boolean(inner.type)
    if is_number and not inner.null_count and len(inner) == math.prod(shape):
        return inner.to_numpy(zero_copy_only=False).reshape(shape)
    is_list = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
    if is_list and not array.null_count and isinstance(items := values_of(array.flatten()), np.ndarray):
        return list(split_items(array.value_lengths().to_numpy(), items))
    if pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    return array.to_pylist(maps_as_pydicts="lossy" if pa.types.is_nested(array.type) else None)  # It is slow.


def _column_of(array: Any) -> Any:
    """Text is coded, and so are numbers with blanks among them, as an outcome's are."""
    is_text = pa.types.is_string(array.type) or pa.types.is_large_string(array.type)
    is_sparse = array.null_count and array.type in (pa.bool_(), pa.float32(), pa.float64())
    is_sparse = is_sparse or (array.null_count and pa.types.is_integer(array.type))
    return coded_column(array) if is_text or is_sparse else values_of(array)


def _leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """A struct is a column for each of its members."""
    if pa.types.is_struct(array.type) and not name.startswith("_"):
        for key, inner in zip(array.type.names, array.flatten(), strict=True):
            yield from _leaves(f"{name}.{key}", inner)
    else:
        yield name, array


def _block_rows(metadata: Any, stream: Stream | None) -> int:
    """How many rows to read at once. The file's rows may be far wider than the stream's."""
    width = stream.row_bytes if stream else 1
    if metadata.num_row_groups and (group := metadata.row_group(0)).num_rows:
        values = sum(group.column(number).num_values for number in range(group.num_columns))
        width = max(width, values // group.num_rows)
    return max(1, min(BLOCK_ROWS_MAX, _GROUP_BYTES // width))


def read_parquet(path: Path, stream: Stream | None, progress: Progress) -> Iterator[RowBlock]:
    count = 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(_block_rows(file.metadata, stream), use_threads=False):
                leaves = [
                    leaf for pair in zip(batch.schema.names, batch.columns, strict=True) for leaf in _leaves(*pair)
                ]
                for name, times in Counter(name for name, _ in leaves).most_common(1):
                    if times > 1:
                        raise UsageError(f"{path} has two columns named {name!r}")
                columns = {name: _column_of(array) for name, array in leaves}
                yield RowBlock(range(count + 1, count + 1 + len(batch)), columns)
                count += len(batch)
                progress(count / file.metadata.num_rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None
