"""Where bytes come from: the interface that `Seams.transport` fills, and TCP. Failures are OSError."""

import contextlib
import errno
import ipaddress
import socket
import sys
from collections.abc import Awaitable
from typing import Protocol

import psutil
import trio

from peerloom.netflow.links.address import Address

_FAMILIES = {"ip4": socket.AF_INET, "dns4": socket.AF_INET, "ip6": socket.AF_INET6, "dns6": socket.AF_INET6}
_NEXT_ADDRESS_S = 0.25  # RFC 8305.
_UNSENT_BYTES = 2**17  # Left in the kernel, a longer queue would hold up pings on a slow uplink.


class Socket(Protocol):
    remote_host: str
    sent_bytes: int  # Rises during a long `send_all`.

    async def send_all(self, data: bytes | memoryview) -> None: ...

    def receive_some(self, bytes_max: int, /) -> Awaitable[bytes]:
        """Empty once the other end has closed."""

    def close(self) -> None: ...


class Listener(Protocol):
    addresses: list[Address]  # With the port that was bound, and no wildcard.

    async def accept(self) -> Socket: ...

    def close(self) -> None: ...


class Transport(Protocol):
    async def listen(self, address: Address) -> Listener: ...

    async def dial(self, address: Address) -> Socket: ...


class _TcpSocket:
    def __init__(self, raw: trio.socket.SocketType, remote_host: str) -> None:
        self.remote_host = remote_host
        self.sent_bytes = 0
        self.receive_some = raw.recv
        self.close = raw.close
        self._raw = raw
        with contextlib.suppress(
            OSError
        ):  # The connection may be gone already, and the second option is not everywhere.
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if hasattr(socket, "TCP_NOTSENT_LOWAT"):
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    async def send_all(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            sent = await self._raw.send(rest)
            self.sent_bytes += sent
            rest = rest[sent:]


class _TcpListener:
    def __init__(self, raw: trio.socket.SocketType) -> None:
        self._raw = raw
        self.close = raw.close
        bound = Address.of(*raw.getsockname()[:2])
        hosts = _interface_hosts(raw.family) if bound.is_wildcard else [bound.host]
        self.addresses = [Address.of(host, bound.port) for host in hosts]

    async def accept(self) -> Socket:
        raw, remote = await self._raw.accept()
        return _TcpSocket(raw, remote[0])


def _interface_hosts(family: int) -> list[str]:
    """This machine's addresses, public ones first, and loopback only if it has no other."""
    found = [entry.address for entries in psutil.net_if_addrs().values() for entry in entries if entry.family == family]
    usable = [ip for ip in map(ipaddress.ip_address, found) if not ip.is_link_local]
    usable = [ip for ip in usable if not ip.is_loopback] or usable
    return [str(ip) for ip in sorted(usable, key=lambda ip: not ip.is_global)]


def _allow_more_descriptors() -> None:
    """The usual soft limit, 1,024 or 256, is far below the connections that an edge accepts."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard  # The most that macOS grants.
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _resolve(address: Address) -> list[tuple[int, tuple[object, ...]]]:
    family = _FAMILIES.get(address.kind, socket.AF_UNSPEC)
    found = await trio.socket.getaddrinfo(address.host, address.port, family, socket.SOCK_STREAM)
    return [(entry[0], entry[4]) for entry in found]


class Tcp:
    async def listen(self, address: Address) -> Listener:
        _allow_more_descriptors()
        family, target = min(await _resolve(address), key=lambda entry: entry[0] != socket.AF_INET)
        # Never SO_REUSEPORT, with which two daemons would share a port and each get half its callers.
        raw = trio.socket.from_stdlib_socket(socket.create_server(target, family=family, backlog=4096))
        return _TcpListener(raw)

    async def dial(self, address: Address) -> Socket:
        local = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}
        only = local[_FAMILIES[address.kind]] if address.kind in ("dns4", "dns6") else None
        try:
            stream = await trio.open_tcp_stream(
                address.host, address.port, happy_eyeballs_delay=_NEXT_ADDRESS_S, local_address=only
            )
        except OSError as error:
            cause = error.__cause__
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise (cause if isinstance(cause, OSError) else error) from None
        try:
            return _TcpSocket(stream.socket, stream.socket.getpeername()[0])
        except OSError:
            stream.socket.close()
            raise OSError(errno.ECONNRESET, "the connection was reset") from None
