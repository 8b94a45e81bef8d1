"""From a socket to a Noise session that is ready for yamux. Noise and yamux are the only choices."""

import trio

from peerloom.netflow.base.errors import UnreachableError
from peerloom.netflow.links.libp2p import noise, yamux
from peerloom.netflow.links.libp2p.handshake import Handshaker
from peerloom.netflow.links.libp2p.negotiation import Pipe, choose, confirm, offer
from peerloom.netflow.links.sockets.buffered import BufferedSocket

UPGRADE_S = 10.0


async def upgrade(socket: BufferedSocket, handshaker: Handshaker, expected_key: bytes | None) -> noise.NoiseSession:
    """`expected_key` is None for the listener."""

    async def agree(pipe: Pipe, *protocols: str) -> str:
        if expected_key is None:
            return await choose(pipe, protocols)
        await pipe.write(offer(protocols[0]))
        return await confirm(pipe, *protocols)

    with trio.move_on_after(UPGRADE_S):
        suite = noise.SUITES[await agree(socket, *noise.SUITES)]
        session = await handshaker.secure(socket, suite, expected_key)
        await agree(session, yamux.PROTOCOL)
        return session
    raise UnreachableError("the handshake took too long")
