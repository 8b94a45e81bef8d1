"""multistream-select with bounded names. A dialer that offers one protocol need not wait for the echo."""

from collections.abc import Iterable
from typing import Protocol

from libp2p.abc import IMultiselectCommunicator
from libp2p.custom_types import TProtocol
from libp2p.protocol_muxer.exceptions import MultiselectError
from libp2p.protocol_muxer.multiselect import MULTISELECT_PROTOCOL_ID, Multiselect
from libp2p.utils.varint import encode_delim

from peerloom.netflow.base.errors import MalformedError, UnreachableError

NEGOTIATION_S = 10
_OFFERS_MAX = 16


class ByteReader(Protocol):
    async def read_exactly(self, size: int) -> memoryview: ...


class Pipe(ByteReader, Protocol):
    async def write(self, data: bytes) -> None: ...


async def read_varint(reader: ByteReader, highest: int) -> int:
    value = 0
    for shift in range(0, highest.bit_length(), 7):
        byte = (await reader.read_exactly(1))[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80 and value <= highest:
            return value
        if byte < 0x80:
            break
    raise MalformedError(f"a length is above its limit of {highest} bytes")


class _Communicator(IMultiselectCommunicator):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._lines = 0

    async def write(self, msg_str: str) -> None:
        await self._pipe.write(encode_delim(msg_str.encode()))

    async def read(self) -> str:
        self._lines += 1
        line = bytes(await self._pipe.read_exactly(await read_varint(self._pipe, 1024)))
        if not line.endswith(b"\n") or not line.isascii() or self._lines > _OFFERS_MAX:
            raise MalformedError("the peer does not speak multistream-select")
        return line[:-1].decode()


def offer(protocol: str) -> bytes:
    """What the dialer sends first, and what it gets back if the listener agrees."""
    return encode_delim(MULTISELECT_PROTOCOL_ID.encode()) + encode_delim(protocol.encode())


async def confirm(pipe: Pipe, offered: str, *fallbacks: str) -> str:
    """Read the reply to an offer, and while the listener declines, offer the next of `fallbacks`."""
    communicator = _Communicator(pipe)
    if await communicator.read() == MULTISELECT_PROTOCOL_ID:
        if await communicator.read() == offered:
            return offered
        for protocol in fallbacks:
            await communicator.write(protocol)
            if await communicator.read() == protocol:
                return protocol
    raise UnreachableError(f"the peer does not speak {' or '.join([offered, *fallbacks])}")


async def choose(pipe: Pipe, protocols: Iterable[str]) -> str:
    """As the listener, agree on one of `protocols`."""
    listener = Multiselect({TProtocol(protocol): None for protocol in protocols})
    try:
        return str((await listener.negotiate(_Communicator(pipe), NEGOTIATION_S))[0])
    except MultiselectError as error:
        raise UnreachableError("the peer agreed on no protocol") from error
