"""Reach a peer by whichever of its addresses completes a handshake first."""

from collections.abc import Sequence

import trio

from peerloom.netflow.base.errors import PeerloomError, UnreachableError
from peerloom.netflow.links.address import parse_address
from peerloom.netflow.links.buffered_socket import Bandwidth, BufferedSocket
from peerloom.netflow.links.libp2p.noise import Handshaker, NoiseSession
from peerloom.netflow.links.libp2p.upgrade import upgrade
from peerloom.netflow.links.transport import Transport

CONNECT_S = 5.0  # Long enough for two lost SYNs.
_NEXT_ADDRESS_S = 0.5  # The head start of each address over the next, unless it fails sooner.


async def dial(
    transport: Transport, handshaker: Handshaker, bandwidth: Bandwidth, key: bytes, addresses: Sequence[str]
) -> NoiseSession:
    won: list[NoiseSession] = []
    failures: list[str] = []

    async def attempt(address: str, failed: trio.Event) -> None:
        socket = None
        try:
            with trio.fail_after(CONNECT_S):
                socket = await transport.dial(parse_address(address))
            channel = await upgrade(BufferedSocket(socket, bandwidth), handshaker, key)
            if not won:
                won.append(channel)
                socket = None
                nursery.cancel_scope.cancel()
        except trio.TooSlowError:
            failures.append(f"{address}: no answer")
        except OSError as error:
            failures.append(f"{address}: {error.strerror or error}")
        except PeerloomError as error:
            failures.append(f"{address}: {error}")
        finally:
            failed.set()
            if socket is not None:
                socket.close()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                failed = trio.Event()
                nursery.start_soon(attempt, address, failed)
                with trio.move_on_after(_NEXT_ADDRESS_S):
                    await failed.wait()
    except BaseException:
        for channel in won:
            channel.line.socket.close()
        raise
    if not won:
        raise UnreachableError("; ".join(failures) or "no address of it is known yet")
    return won[0]
