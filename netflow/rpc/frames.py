"""A frame is six bytes (kind, name length, body length), the name, then a MessagePack body.

A stream carries one exchange at a time: a request, any events, then an answer or a refusal.
After an answer the stream may carry the next request. After a refusal it ends.
"""

import struct
from enum import IntEnum
from typing import Annotated, NamedTuple

from msgspec import Meta

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Label, Message
from peerloom.netflow.links.libp2p.negotiation import ByteReader
from peerloom.netflow.methods import NAME_BYTES_MAX

PROTOCOL = "/peerloom/rpc/1.0.0"
REFUSAL_BYTES_MAX = 8192
DETAIL_CHARACTERS_MAX = 1000
RETRY_AFTER_S_MAX = 86400.0
_HEAD = struct.Struct(">BBI")


class FrameKind(IntEnum):
    REQUEST = 1
    ANSWER = 2
    EVENT = 3
    REFUSAL = 4


class FrameHeader(NamedTuple):
    kind: FrameKind
    name: str  # Empty except in a request.
    size: int


class Refusal(Message):
    reason: Label
    detail: Annotated[str, Meta(max_length=DETAIL_CHARACTERS_MAX)] = ""
    retry_after_s: Annotated[float, Meta(ge=0, le=RETRY_AFTER_S_MAX)] = 0.0


def pack_head(kind: FrameKind, size: int, name: str = "") -> bytes:
    encoded = name.encode()
    return _HEAD.pack(kind, len(encoded), size) + encoded


async def read_head(reader: ByteReader) -> FrameHeader:
    kind, name_size, size = _HEAD.unpack(await reader.read_exactly(_HEAD.size))
    if (
        not FrameKind.REQUEST <= kind <= FrameKind.REFUSAL
        or name_size > NAME_BYTES_MAX
        or bool(name_size) != (kind == FrameKind.REQUEST)
    ):
        raise MalformedError("a frame's header is not valid")
    name = str(await reader.read_exactly(name_size), errors="replace") if name_size else ""
    return FrameHeader(FrameKind(kind), name, size)
