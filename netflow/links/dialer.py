"""Reach a peer by whichever route completes a handshake first.

Routes start in this order: plain TCP, then WebSockets, then TCP through a proxy. Where the machine has a proxy for a
host, WebSockets to that host go through it and never around it.
"""

import contextlib
import ssl
from collections.abc import Iterator, Sequence
from functools import cached_property

import trio

from peerloom.netflow.base.errors import PeerloomError, UnreachableError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import hedge
from peerloom.netflow.links.libp2p.handshake import Handshaker
from peerloom.netflow.links.libp2p.noise import NoiseSession
from peerloom.netflow.links.libp2p.upgrade import UPGRADE_S, upgrade
from peerloom.netflow.links.sockets.address import Address, parse_address
from peerloom.netflow.links.sockets.buffered import Bandwidth, BufferedSocket
from peerloom.netflow.links.sockets.proxy import HttpProxy
from peerloom.netflow.links.sockets.tls import TlsSocket, client_context
from peerloom.netflow.links.sockets.transport import Socket, Tcp, Transport

CONNECT_S = 5.0  # Long enough for two lost SYNs.
_NEXT_ROUTE_S = 0.5  # The head start of each route over the next, unless it fails sooner.

_Route = tuple[Address, str | None]  # With the URL of the proxy, if any.


class Dialer:
    def __init__(self, seams: Seams, handshaker: Handshaker, bandwidth: Bandwidth) -> None:
        self.transport: Transport = seams.transport or Tcp()
        self._seams = seams
        self._handshaker = handshaker
        self._bandwidth = bandwidth

    async def dial(self, key: bytes, addresses: Sequence[str]) -> NoiseSession:
        finished: list[NoiseSession] = []

        async def attempt(route: _Route) -> None:
            finished.append(await self._connect(key, *route))

        try:
            _, errors = await hedge(attempt, self._routes(addresses), _NEXT_ROUTE_S)
            if not finished:
                raise UnreachableError("; ".join(map(str, errors)) or "no address of it is known yet")
            return finished.pop(0)
        finally:
            for session in finished:  # Those that came second, or just as the dial was cancelled.
                session.socket.inner.close()

    def _routes(self, texts: Sequence[str]) -> Iterator[_Route]:
        """Lazy, so that a peer for which TCP works never looks for a proxy."""
        addresses = []
        for text in texts:
            with contextlib.suppress(UsageError):  # A later version may list other kinds.
                addresses.append(parse_address(text))
        plain = [address for address in addresses if address.scheme == "tcp"]
        yield from ((address, None) for address in plain)
        yield from ((address, self._proxy_for(address)) for address in addresses if address not in plain)
        yield from ((address, proxy) for address in plain if (proxy := self._proxy_for(address)))

    def _proxy_for(self, address: Address) -> str | None:
        return None if address.is_loopback else self._seams.proxy_for(address.host, address.port)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return client_context()

    async def _connect(self, key: bytes, address: Address, proxy_url: str | None) -> NoiseSession:
        route = str(address)
        try:
            with contextlib.ExitStack() as on_failure:
                if proxy := None if proxy_url is None else HttpProxy.parse(proxy_url):
                    route += f" through the proxy {proxy.address.authority}"
                with trio.fail_after(CONNECT_S):
                    socket = await self.transport.dial(proxy.address if proxy else address)
                on_failure.callback(socket.close)
                with trio.fail_after(UPGRADE_S):
                    socket = await self._add_layers(socket, address, proxy)
                session = await upgrade(BufferedSocket(socket, self._bandwidth), self._handshaker, key)
                on_failure.pop_all()
                return session
        except trio.TooSlowError:
            raise UnreachableError(f"{route}: no answer") from None
        except (OSError, PeerloomError) as error:
            raise UnreachableError(f"{route}: {getattr(error, 'strerror', None) or error}") from None

    async def _add_layers(self, socket: Socket, address: Address, proxy: HttpProxy | None) -> Socket:
        if proxy is not None:
            if proxy.uses_tls:
                socket = TlsSocket(socket, self._tls, proxy.address.host)
            socket = await proxy.tunnel(socket, address)
        if address.scheme == "wss":
            socket = TlsSocket(socket, self._tls, address.host)
        if address.scheme != "tcp":
            from peerloom.netflow.links.sockets.websocket import open_websocket  # Most devices never need wsproto.

            socket = await open_websocket(socket, address)
        return socket
