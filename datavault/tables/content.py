"""Digests of what a file holds, and of its beginnings, by which a file that has grown is known again.

The content of a text file is its bytes, with gzip undone. The other formats are written anew as they grow, so their
content is their rows' values.
"""

import gzip
import hashlib
import struct
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from peerloom.datavault.schema import Stream
from peerloom.datavault.tables.formats import read_rows
from peerloom.datavault.tables.rows import CodedColumn, Dialect, Row, RowBlock
from peerloom.datavault.tables.text_files import LINE_LENGTH_MAX
from peerloom.netflow.base.errors import UsageError

TEXT_FORMATS = ("csv", "jsonl")


def file_digest(path: Path) -> bytes:
    """Of a file, or of a folder's files, as they are stored."""
    if not path.is_file() and not path.is_dir():
        raise UsageError(f"{path} is not a file or a folder")
    digest = hashlib.sha256()
    for each in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if each.is_file():
            with each.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def line_digests(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line's number, and the `file_digest` of the file up to there, without and with its line break."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(LINE_LENGTH_MAX), b""), start=1):
            text = line.rstrip(b"\r\n")
            for part in (text, line[len(text) :]):
                digest.update(part)
                yield number, hashlib.sha256(digest.digest()).digest()


class ContentDigest:
    """Of the rows that it has been given. It hashes by column, so blocks may be of any length."""

    def __init__(self) -> None:
        self._hashes: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self.size = 0

    def add(self, part: Row | RowBlock) -> None:
        block = _as_block(part)
        self.size += len(block.numbers)
        for name, column in block.columns.items():
            if name == "_episode" or not name.startswith("_"):  # An export's other keys tell nothing more.
                self._hashes[name].update(_bytes_of(column))

    def digest(self) -> bytes:
        named = (repr(name).encode() + hash.digest() for name, hash in sorted(self._hashes.items()))
        return xxhash.xxh3_128_digest(b"".join(named))


def content_digests(
    path: Path, format: str, stream: Stream, sizes: Collection[int]
) -> tuple[ContentDigest, dict[int, bytes]]:
    """The whole content's digest, and by size the digests of the whole and of those beginnings that it has."""
    whole, wanted, digests = ContentDigest(), sorted(sizes, reverse=True), {}
    for block in _blocks(path, format, stream):
        before, done, length = whole.size, 0, len(block.numbers)
        while wanted and (cut := wanted[-1] - before) <= length:
            whole.add(block.slice(done, done := cut))
            digests[wanted.pop()] = whole.digest()
        whole.add(block.slice(done, length))
    return whole, digests | {whole.size: whole.digest()}


def _as_block(part: Row | RowBlock) -> RowBlock:
    return part if isinstance(part, RowBlock) else RowBlock(part[:1], {key: [each] for key, each in part[1].items()})


def _blocks(path: Path, format: str, stream: Stream) -> Iterator[RowBlock]:
    if format not in TEXT_FORMATS:
        yield from map(_as_block, read_rows(path, format, stream, Dialect(), lambda share: None))
        return
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            while data := file.read(2**20):
                yield RowBlock(range(len(data)), {"text": data})
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return  # Whoever reads the rows names the line.


def _bytes_of(value: Any) -> bytes:
    """Values give the same bytes whether they come as one array, as a list or one by one."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, CodedColumn):
        spelled = [repr(each).encode() if type(each) is str else _bytes_of(each) for each in value.values]
        return b"".join(CodedColumn(spelled, value.codes).tolist())
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
        return struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.asarray(value, np.float64).tobytes()
    if isinstance(value, list) and set(map(type, value)) <= {str, bool, type(None)}:  # Labels, which repeat.
        return b"".join(map({each: _bytes_of(each) for each in set(value)}.__getitem__, value))
    if isinstance(value, list | np.ndarray):
        return b"".join(map(_bytes_of, value))
    return repr(value).encode()
