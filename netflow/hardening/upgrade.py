"""From a socket to an encrypted channel that is ready for yamux. Noise and yamux are the only choices."""

import trio

from peerloom.netflow.errors import UnreachableError
from peerloom.netflow.hardening import noise, yamux
from peerloom.netflow.hardening.line import Line
from peerloom.netflow.hardening.negotiation import Pipe, choose, confirm, offer

UPGRADE_S = 10.0


async def upgrade(line: Line, handshaker: noise.Handshaker, expected_key: bytes | None) -> noise.Channel:
    """`expected_key` is None for the listener."""

    async def agree(pipe: Pipe, protocol: str) -> None:
        if expected_key is None:
            await choose(pipe, [protocol])
        else:
            await pipe.write(offer(protocol))
            await confirm(pipe, protocol)

    with trio.move_on_after(UPGRADE_S):
        await agree(line, noise.PROTOCOL)
        channel = await handshaker.secure(line, expected_key)
        await agree(channel, yamux.PROTOCOL)
        return channel
    raise UnreachableError("the handshake took too long")
