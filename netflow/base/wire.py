"""MessagePack with types: the one way that structured bytes are written and read.

A message is a map with named keys. Readers ignore keys that they do not know, so a later release can add one.
"""

import functools
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import msgspec

from peerloom.netflow.base.errors import MalformedError

T = TypeVar("T")

Bytes16 = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # Fits an SQLite integer.
Label = Annotated[str, msgspec.Meta(max_length=128)]


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Message(msgspec.Struct, frozen=True):
    """Base of everything that is stored or sent. Subclasses are frozen too."""


encode = msgspec.msgpack.Encoder().encode


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def decode(data: bytes | bytearray | memoryview, kind: type[T]) -> T:
    """Parse untrusted bytes as `kind`, or raise MalformedError."""
    try:
        # The first pass allocates nothing, so a length that lies is caught before a list that long is made.
        _decoder(msgspec.Raw).decode(data)
        return cast(T, _decoder(cast(Any, kind)).decode(data))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, OverflowError) as error:
        raise MalformedError(f"not a valid {getattr(kind, '__name__', kind)}: {error}") from error


def decode_json(what: str, data: bytes, kind: type[T]) -> T:
    """As `decode`, for JSON. `what` names the data in the error."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedError(f"{what} is not valid: {error}") from error


def read_stored(path: Path, kind: type[T]) -> T | None:
    """The message in a small state file that its owner can do without. None if the file is missing or damaged."""
    try:
        return decode(path.read_bytes(), kind)
    except (FileNotFoundError, MalformedError):
        return None


def check_format(what: str, found: int, known: int) -> None:
    """Refuse a format version that this release cannot read."""
    if found != known:
        raise MalformedError(f"{what} has format {found}, and this release of Peerloom reads format {known}")
