"""Identify and ping, which other libp2p implementations expect of every peer."""

from collections.abc import Iterable

from peerloom.netflow.base import protobuf
from peerloom.netflow.links.libp2p.identity import encode_key
from peerloom.netflow.links.libp2p.stream import STALL_S, YamuxStream

IDENTIFY_PROTOCOL = "/ipfs/id/1.0.0"
PING_PROTOCOL = "/ipfs/ping/1.0.0"
_PING_BYTES = 32


def _packed(address: str) -> bytes:
    from multiaddr import Multiaddr  # A device has no address, and does without this library.

    return bytes(Multiaddr(address).to_bytes())


async def answer_identify(stream: YamuxStream, key: bytes, addresses: Iterable[str], protocols: Iterable[str]) -> None:
    message = protobuf.encode(
        (1, encode_key(key)),
        *((2, _packed(address)) for address in addresses),
        *((3, protocol.encode()) for protocol in protocols),
        (5, b"ipfs/0.1.0"),  # The protocol's version,
        (6, b"peerloom"),  # and the agent's.
    )
    await stream.write(protobuf.varint(len(message)) + message)


async def answer_pings(stream: YamuxStream) -> None:
    while await stream.wait_for_bytes(STALL_S):
        await stream.write(bytes(await stream.read_exactly(_PING_BYTES)))
