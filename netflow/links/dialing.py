"""Reach a peer by whichever of its addresses completes a handshake first."""

from collections.abc import Sequence

import trio

from peerloom.netflow.base.errors import PeerloomError, UnreachableError
from peerloom.netflow.base.tasks import hedge
from peerloom.netflow.links.address import parse_address
from peerloom.netflow.links.buffered_socket import Bandwidth, BufferedSocket
from peerloom.netflow.links.libp2p.handshake import Handshaker
from peerloom.netflow.links.libp2p.noise import NoiseSession
from peerloom.netflow.links.libp2p.upgrade import upgrade
from peerloom.netflow.links.transport import Socket, Transport

CONNECT_S = 5.0  # Long enough for two lost SYNs.
_NEXT_ADDRESS_S = 0.5  # The head start of each address over the next, unless it fails sooner.


async def dial(
    transport: Transport, handshaker: Handshaker, bandwidth: Bandwidth, key: bytes, addresses: Sequence[str]
) -> NoiseSession:
    opened: list[Socket] = []

    async def attempt(address: str) -> NoiseSession:
        socket = None
        try:
            with trio.fail_after(CONNECT_S):
                socket = await transport.dial(parse_address(address))
            session = await upgrade(BufferedSocket(socket, bandwidth), handshaker, key)
            opened.append(socket)
            return session
        except trio.TooSlowError:
            raise UnreachableError(f"{address}: no answer") from None
        except OSError as error:
            raise UnreachableError(f"{address}: {error.strerror or error}") from None
        except PeerloomError as error:
            raise UnreachableError(f"{address}: {error}") from None
        finally:
            if socket is not None and socket not in opened:
                socket.close()

    try:
        sessions, errors = await hedge(attempt, addresses, _NEXT_ADDRESS_S)
        if not sessions:
            raise UnreachableError("; ".join(map(str, errors)) or "no address of it is known yet")
        del opened[0]
        return sessions[0]
    finally:
        for socket in opened:  # Those that finished second, or just as the dial was cancelled.
            socket.close()
