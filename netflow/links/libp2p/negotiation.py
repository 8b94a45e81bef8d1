"""multistream-select with bounded names. A dialer that offers one protocol need not wait for the echo."""

from collections.abc import Collection
from typing import Protocol

import trio

from peerloom.netflow.base.errors import MalformedError, UnreachableError
from peerloom.netflow.base.protobuf import varint

NEGOTIATION_S = 10
_MULTISTREAM = "/multistream/1.0.0"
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


def _line(text: str) -> bytes:
    return varint(len(text) + 1) + text.encode("ascii") + b"\n"


async def _read_line(pipe: Pipe) -> str:
    line = bytes(await pipe.read_exactly(await read_varint(pipe, 1024)))
    if not line.endswith(b"\n") or not line.isascii():
        raise MalformedError("the peer does not speak multistream-select")
    return line[:-1].decode()


def offer(protocol: str) -> bytes:
    """What the dialer sends first, and what it gets back if the listener agrees."""
    return _line(_MULTISTREAM) + _line(protocol)


async def confirm(pipe: Pipe, offered: str, *fallbacks: str) -> str:
    """Read the reply to an offer, and while the listener declines, offer the next of `fallbacks`."""
    if await _read_line(pipe) == _MULTISTREAM:
        if await _read_line(pipe) == offered:
            return offered
        for protocol in fallbacks:
            await pipe.write(_line(protocol))
            if await _read_line(pipe) == protocol:
                return protocol
    raise UnreachableError(f"the peer does not speak {' or '.join([offered, *fallbacks])}")


async def choose(pipe: Pipe, protocols: Collection[str]) -> str:
    """As the listener, agree on one of `protocols`."""
    with trio.move_on_after(NEGOTIATION_S):
        await pipe.write(_line(_MULTISTREAM))
        if await _read_line(pipe) == _MULTISTREAM:
            for _ in range(_OFFERS_MAX):
                if (offered := await _read_line(pipe)) in protocols:
                    await pipe.write(_line(offered))
                    return offered
                await pipe.write(_line("na"))
            raise MalformedError(f"the peer offered more than {_OFFERS_MAX} protocols")
    raise UnreachableError("the peer agreed on no protocol")
