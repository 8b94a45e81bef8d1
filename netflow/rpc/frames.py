"""A frame is six bytes (kind, name length, body length), the name, then a MessagePack body.

A stream carries one exchange at a time: a request, any events, then an answer or a refusal.
After an answer the stream may carry the next request. After a refusal it ends.
"""

import struct
from enum import IntEnum
from typing import Annotated, NamedTuple

from msgspec import Meta

from peerloom.netflow.errors import MalformedError
from peerloom.netflow.hardening.negotiation import Reader
from peerloom.netflow.methods import NAME_BYTES_MAX
from peerloom.netflow.wire import Label, Message

PROTOCOL = "/peerloom/rpc/1.0.0"
REFUSAL_BYTES_MAX = 8192
DETAIL_CHARACTERS_MAX = 1000
RETRY_AFTER_S_MAX = 86400.0
_HEAD = struct.Struct(">BBI")


class Kind(IntEnum):
    REQUEST = 1
    ANSWER = 2
    EVENT = 3
    REFUSAL = 4


class Head(NamedTuple):
    kind: Kind
    name: str  # Empty except in a request.
    size: int


class Refusal(Message):
    reason: Label
    detail: Annotated[str, Meta(max_length=DETAIL_CHARACTERS_MAX)] = ""
    retry_after_s: Annotated[float, Meta(ge=0, le=RETRY_AFTER_S_MAX)] = 0.0


def pack_head(kind: Kind, size: int, name: str = "") -> bytes:
    encoded = name.encode()
    return _HEAD.pack(kind, len(encoded), size) + encoded


async def read_head(reader: Reader) -> Head:
    kind, name_size, size = _HEAD.unpack(await reader.read_exactly(_HEAD.size))
    if (
        not Kind.REQUEST <= kind <= Kind.REFUSAL
        or name_size > NAME_BYTES_MAX
        or bool(name_size) != (kind == Kind.REQUEST)
    ):
        raise MalformedError("a frame's head is not valid")
    name = str(await reader.read_exactly(name_size), errors="replace") if name_size else ""
    return Head(Kind(kind), name, size)
