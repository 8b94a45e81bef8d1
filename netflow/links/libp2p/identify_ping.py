"""Identify and ping, which other libp2p implementations expect of every peer."""

from collections.abc import Iterable

from libp2p.host import ping
from libp2p.identity.identify import identify
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.utils.varint import encode_varint_prefixed
from multiaddr import Multiaddr

from peerloom.netflow.links.libp2p.identity import peer_id
from peerloom.netflow.links.libp2p.stream import STALL_S, YamuxStream

IDENTIFY_PROTOCOL = str(identify.ID)
PING_PROTOCOL = str(ping.ID)


async def answer_identify(stream: YamuxStream, key: bytes, addresses: Iterable[str], protocols: Iterable[str]) -> None:
    message = Identify(
        protocol_version=identify.PROTOCOL_VERSION,
        agent_version="peerloom",
        public_key=peer_id(key).to_bytes()[2:],
        listen_addrs=[Multiaddr(address).to_bytes() for address in addresses],
        protocols=protocols,
    )
    await stream.write(encode_varint_prefixed(message.SerializeToString()))


async def answer_pings(stream: YamuxStream) -> None:
    while await stream.wait_for_bytes(STALL_S):
        await stream.write(bytes(await stream.read_exactly(ping.PING_LENGTH)))
