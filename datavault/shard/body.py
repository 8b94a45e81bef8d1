"""What a shard holds once it is opened: one zstd frame with the table of contents, then each column.

A list is two columns: its counts, and the items that are present.

A browser writes one gzip member in place of the frame, since that is the compressor that it has.

Anyone can seal a shard, so every size is checked against its limit before memory is spent on it.
"""

import contextlib
import functools
import itertools
import threading
import zlib
from collections.abc import Collection, Iterator
from typing import Annotated

import numpy as np
import zstandard
from msgspec import Meta, Raw

from peerloom.datavault.batch import Batch, Context, End, Offset, Segment
from peerloom.datavault.schema import Field, RowCodec, Stream
from peerloom.datavault.schema.fields import COUNT, FIELDS_MAX, ITEMS
from peerloom.datavault.schema.lists import present
from peerloom.datavault.schema.values import Array
from peerloom.datavault.shard import transforms
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.wire import Count, Label, Message, decode, encode

COLUMN_BYTES_MAX = 64 * 2**20  # Of all columns together, after decompression.
CONTENTS_BYTES_MAX = 8 * 2**20
SEGMENTS_MAX = 2**14
ROWS_MAX = 2**20
_WINDOW_BYTES_MAX = 2**23
_GZIP_MARK = b"\x1f\x8b"
_COUNTS = Field(COUNT, "uint32")

_Segments = Meta(max_length=SEGMENTS_MAX)
_Values = Annotated[dict[Label, bytes], Meta(max_length=FIELDS_MAX)]


class ShardTooLargeError(UsageError):
    """The batch does not fit one shard. Smaller ones will."""


class _Contents(Message, array_like=True):
    """The segments are stored as columns too, one item each."""

    stream: Raw
    schema_version: Count
    transforms: bytes  # One for each column.
    contexts: Annotated[list[Context], _Segments]  # The distinct ones.
    context_numbers: Annotated[list[Offset], _Segments]
    offsets: Annotated[list[Offset], _Segments]
    rows: Annotated[list[Offset], _Segments]
    ends: Annotated[list[End | None], _Segments]
    outcomes: Annotated[list[_Values], _Segments]
    finals: Annotated[list[_Values], _Segments]
    episodes: bytes  # 16 for each segment.


class _Coders(threading.local):
    """Making a zstd context costs more than coding a small shard, and threads cannot share one."""

    def __init__(self) -> None:
        self.trial = zstandard.ZstdCompressor(level=1)
        self.fast = zstandard.ZstdCompressor(level=3)
        self.tight = zstandard.ZstdCompressor(level=9)
        self.reader = zstandard.ZstdDecompressor(max_window_size=_WINDOW_BYTES_MAX)


_coders = _Coders()
_TIGHT_BYTES_MAX = 2**20  # The tight level's time grows with its output, and on noise it gains nothing.


def _check_values(stream: Stream, segments: list[Segment]) -> None:
    finals, outcomes = RowCodec(stream.fields), RowCodec(stream.outcome)
    for segment in segments:
        finals.unpack_some(segment.final)
        outcomes.unpack_some(segment.outcome)


def _matrices(field: Field, column: Array) -> list[Array]:
    """Every list's first item comes first, then every second. So an item follows its own state a sample earlier."""
    if not field.max_items:
        return [transforms.as_matrix(field, column)]
    items = column[ITEMS].swapaxes(0, 1)[present(column).T]
    return [transforms.as_matrix(_COUNTS, column[COUNT]), transforms.as_matrix(field.item, items)]


def encode_body(batch: Batch) -> bytes:
    segments, fields = batch.segments, batch.stream.fields
    rows = sum(segment.rows for segment in segments)
    if len(segments) > SEGMENTS_MAX or rows > ROWS_MAX or rows * batch.stream.row_bytes > COLUMN_BYTES_MAX:
        raise ShardTooLargeError(f"{rows} samples in {len(segments)} segments do not fit one shard")
    for field in fields:
        column = batch.columns[field.name]
        if column.dtype != field.value_dtype.base or column.shape != (rows, *field.value_dtype.shape):
            raise UsageError(f"column {field.name!r} is not {rows} rows of {field.describe()}")
    matrices = [matrix for field in fields for matrix in _matrices(field, batch.columns[field.name])]
    chosen, sizes = zip(*(transforms.choose(matrix, _coders.trial.compress) for matrix in matrices), strict=True)
    contexts: dict[bytes, tuple[int, Context]] = {}
    numbers = [contexts.setdefault(encode(each.context), (len(contexts), each.context))[0] for each in segments]
    contents = encode(
        _Contents(
            Raw(encode(batch.stream)),
            batch.schema_version,
            bytes(chosen),
            [context for _, context in contexts.values()],
            numbers,
            [segment.offset for segment in segments],
            [segment.rows for segment in segments],
            [segment.end for segment in segments],
            [segment.outcome for segment in segments],
            [segment.final for segment in segments],
            b"".join(segment.episode for segment in segments),
        )
    )
    if len(contents) > CONTENTS_BYTES_MAX:
        raise ShardTooLargeError(f"the endings of {len(segments)} segments do not fit one shard")
    parts = [memoryview(len(contents).to_bytes(4, "little") + contents)]
    parts += [transforms.apply(*pair).data for pair in zip(chosen, matrices, strict=True)]
    return _compress(parts, _coders.tight if sum(sizes) <= _TIGHT_BYTES_MAX else _coders.fast)


def _compress(parts: list[memoryview], compressor: zstandard.ZstdCompressor) -> bytes:
    writer = compressor.compressobj(sum(map(len, parts)))
    output = []
    for part in parts:
        output.append(writer.compress(part))
        if len(part) >= 128:  # A block of its own gives a column its own entropy tables.
            output.append(writer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*output, writer.flush()])


class _GzipReader:
    """Reads exactly one member. `gzip.GzipFile` would spend seconds on a shard of nothing but empty ones."""

    def __init__(self, body: bytes | memoryview) -> None:
        self._inflater, self._rest = zlib.decompressobj(16 + zlib.MAX_WBITS), body

    def read(self, size: int) -> bytes:
        data = self._inflater.decompress(self._rest, size)
        self._rest = self._inflater.unconsumed_tail
        if len(data) < size and (not self._inflater.eof or self._inflater.unused_data):
            raise MalformedError("the shard's body is not one whole gzip member")
        return data

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


_Reader = zstandard.ZstdDecompressionReader | _GzipReader


def _open(body: bytes | memoryview) -> contextlib.AbstractContextManager[_Reader]:
    return contextlib.nullcontext(_GzipReader(body)) if body[:2] == _GZIP_MARK else _coders.reader.stream_reader(body)


def _read(reader: _Reader, size: int) -> Array:
    data = np.empty(size, np.uint8)
    if size and reader.readinto(data.data) != size:
        raise MalformedError("the shard's body is cut short")
    return data


def _read_column(reader: _Reader, field: Field, rows: int, chosen: Iterator[int]) -> Array:
    """`chosen` gives the transforms that are still unused."""
    if not field.max_items:
        transform = next(chosen)
        return transforms.revert(transform, field, rows, _read(reader, transforms.stored_size(transform, field, rows)))
    column = np.zeros(rows, field.value_dtype)
    column[COUNT] = counts = _read_column(reader, _COUNTS, rows, chosen)
    if counts.max(initial=0) > field.max_items:
        raise MalformedError(f"column {field.name!r} has a list of more than {field.max_items} items")
    column[ITEMS].swapaxes(0, 1)[present(column).T] = _read_column(reader, field.item, int(counts.sum()), chosen)
    return column


def _skip_column(reader: _Reader, field: Field, rows: int, chosen: Iterator[int]) -> None:
    """Columns share one compressed frame, so its bytes must still be decompressed."""
    if field.max_items:
        rows = min(int(_read_column(reader, _COUNTS, rows, chosen).sum()), rows * field.max_items)
    _read(reader, transforms.stored_size(next(chosen), field.item, rows))


@functools.lru_cache(maxsize=8)  # Most shards declare one of a few streams, and checking one is slow.
def _stream(declared: bytes) -> Stream:
    return decode(declared, Stream)


def _segments(contents: _Contents, stream: Stream) -> list[Segment]:
    episodes = [contents.episodes[start : start + 16] for start in range(0, len(contents.episodes), 16)]
    try:
        contexts = [contents.contexts[number] for number in contents.context_numbers]
        columns = (contents.offsets, contents.rows, contexts, contents.ends, contents.finals, contents.outcomes)
        segments = [Segment(*values) for values in zip(episodes, *columns, strict=True)]
    except (IndexError, ValueError):
        raise MalformedError("the shard's lists of segments disagree") from None
    column_count = sum(2 if field.max_items else 1 for field in stream.fields)
    if len(contents.episodes) % 16 or len(contents.transforms) != column_count:
        raise MalformedError("the shard's table of contents is inconsistent")
    if any(contents.finals) or any(contents.outcomes):
        _check_values(stream, segments)
    return segments


def decode_body(body: bytes | memoryview, fields: Collection[str] | None = None) -> Batch:
    """Raises MalformedError for anything but a valid body. With `fields`, it reads only as far as those columns."""
    try:
        with _open(body) as reader:
            length = int.from_bytes(_read(reader, 4).tobytes(), "little")
            if length > CONTENTS_BYTES_MAX:
                raise MalformedError(f"the shard's table of contents is over {CONTENTS_BYTES_MAX:,} bytes")
            contents = decode(_read(reader, length).data, _Contents)
            stream = _stream(bytes(contents.stream))
            segments, rows = _segments(contents, stream), sum(contents.rows)
            if rows > ROWS_MAX or rows * stream.row_bytes > COLUMN_BYTES_MAX:
                raise MalformedError(f"the shard's columns are over {ROWS_MAX:,} rows or {COLUMN_BYTES_MAX:,} bytes")
            chosen, columns = iter(contents.transforms), dict[str, Array]()
            wanted = {field.name for field in stream.fields if fields is None or field.name in fields}
            for field in itertools.takewhile(lambda _: len(columns) < len(wanted), stream.fields):
                if field.name in wanted:
                    columns[field.name] = _read_column(reader, field, rows, chosen)
                else:
                    _skip_column(reader, field, rows, chosen)
            if fields is None and reader.read(1):
                raise MalformedError("the shard's body is longer than its columns")
    except (zstandard.ZstdError, zlib.error) as error:
        raise MalformedError(f"the shard's body does not decompress: {error}") from None
    return Batch(stream, contents.schema_version, columns, segments)
