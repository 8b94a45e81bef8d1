"""Pack files: many blobs end to end, so that inodes last and one sync covers many uploads.

Each blob follows a header that says all that the index knows, so packs alone can rebuild it. A removed blob is
overwritten with zeros, header too, and a scan finds the next header by its magic bytes. A header's checksum is
keyed by the file's random name, so an uploaded blob cannot carry something that passes for a header.
"""

import errno
import hashlib
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from peerloom.datavault.exchange.blob import Blob, BlobKind
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import check_format

PACK_FORMAT = 1
PACK_BYTES = 32 * 2**20  # A pack is closed once it has this many. Compaction rewrites one at a time.
_PACK_NAME = re.compile(r"\d{8,}-[0-9a-f]{16}\.pack")

_MAGIC = b"PLpk"
_FIELDS = struct.Struct("<4sBBI36s32s")  # Magic, format, kind, size, CID, tag.
HEADER_BYTES = _FIELDS.size + 8
_ZEROS = bytes(2**20)


class Found(NamedTuple):
    offset: int
    blob: Blob


def pack_name(number: int, salt: bytes) -> str:
    return f"{number:08d}-{salt.hex()}.pack"


def files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if _PACK_NAME.fullmatch(path.name)]


def _checksum(name: str, fields: bytes) -> bytes:
    return hashlib.blake2b(fields, digest_size=8, key=name.encode()).digest()


def header(name: str, blob: Blob) -> bytes:
    fields = _FIELDS.pack(_MAGIC, PACK_FORMAT, blob.kind, len(blob.data), blob.cid, blob.tag)
    return fields + _checksum(name, fields)


def parse(name: str, content: bytes | mmap.mmap, start: int = 0) -> Iterator[Found]:
    """Every intact blob from `start` on, passing over zeros and damage."""
    while 0 <= (start := content.find(_MAGIC, start)) <= len(content) - HEADER_BYTES:
        fields, body = content[start : start + _FIELDS.size], start + HEADER_BYTES
        if content[start + _FIELDS.size : body] == _checksum(name, fields):
            _, version, kind, size, cid, tag = _FIELDS.unpack(fields)
            check_format(f"the pack {name}", version, PACK_FORMAT)
            if kind not in list(BlobKind):
                raise MalformedError(f"the pack {name} holds a blob of kind {kind}, which this release does not know")
            data = content[body : body + size]
            if cid_of(data) == cid:
                yield Found(start, Blob(BlobKind(kind), cid, tag, data))
                start = body + size
                continue
        start += 1


def scan(path: Path, start: int = 0) -> Iterator[Found]:
    if path.stat().st_size > start:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield from parse(path.name, content, start)


def read(path: Path, spans: Sequence[tuple[int, int]]) -> list[tuple[bytes, bytes]]:
    """The header and the data at each (offset, size), unchecked. What the disk has lost comes back short or empty."""
    found = [(b"", b"")] * len(spans)
    with _unless_lost(), path.open("rb", buffering=0) as file:
        for place, (offset, size) in enumerate(spans):
            with _unless_lost():
                file.seek(offset)
                found[place] = file.read(HEADER_BYTES), file.read(size)
    return found


@contextmanager
def _unless_lost() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO):
            raise  # Running out of descriptors, say, is no sign of damage.


def zero(path: Path, spans: list[tuple[int, int]]) -> None:
    """Overwrite each (offset, length) in place, without making the file longer."""
    end = path.stat().st_size
    with path.open("r+b") as file:
        for offset, length in spans:
            file.seek(offset)
            for left in range(min(length, end - offset), 0, -len(_ZEROS)):
                file.write(memoryview(_ZEROS)[:left])
