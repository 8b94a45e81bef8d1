"""The interface of `Seams.transport`, and its implementation on TCP. Failures are OSError."""

import contextlib
import errno
import ipaddress
import socket
import sys
from collections.abc import Awaitable
from typing import Protocol

import psutil
import trio

from peerloom.netflow.base.errors import first_cause
from peerloom.netflow.links.sockets.address import Address

_FAMILIES = {"ip4": socket.AF_INET, "dns4": socket.AF_INET, "ip6": socket.AF_INET6, "dns6": socket.AF_INET6}
_NEXT_ADDRESS_S = 0.25  # RFC 8305.
_UNSENT_BYTES = 2**17  # Left in the kernel, a longer queue would hold up pings on a slow uplink.


class Socket(Protocol):
    remote_host: str

    @property
    def sent_bytes(self) -> int:
        """Rises during a long `send_all`."""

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
    """Reads only once there is something to read. trio's own sockets try first, which fails on most small messages."""

    def __init__(self, raw: socket.socket, remote_host: str) -> None:
        self.remote_host = remote_host
        self.sent_bytes = 0
        self._raw = raw
        raw.setblocking(False)
        with contextlib.suppress(OSError):  # The connection may be gone already.
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if hasattr(socket, "TCP_NOTSENT_LOWAT"):
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    async def send_all(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while True:
            with contextlib.suppress(BlockingIOError):
                sent = self._raw.send(rest)
                self.sent_bytes += sent
                if not (rest := rest[sent:]):
                    return
            await trio.lowlevel.wait_writable(self._raw)

    async def receive_some(self, bytes_max: int) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._raw)
            with contextlib.suppress(BlockingIOError):
                return self._raw.recv(bytes_max)

    def close(self) -> None:
        if self._raw.fileno() != -1:
            trio.lowlevel.notify_closing(self._raw)
            self._raw.close()


def _detach(connected: trio.socket.SocketType) -> socket.socket:
    return socket.socket(connected.family, connected.type, fileno=connected.detach())


class _TcpListener:
    def __init__(self, raw: trio.socket.SocketType) -> None:
        self._raw = raw
        self.close = raw.close
        bound = Address.of(*raw.getsockname()[:2])
        hosts = _interface_hosts(raw.family) if bound.is_wildcard else [bound.host]
        self.addresses = [Address.of(host, bound.port) for host in hosts]

    async def accept(self) -> Socket:
        raw, remote = await self._raw.accept()
        return _TcpSocket(_detach(raw), remote[0])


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
            cause = first_cause(error.__cause__ or error)
            raise (cause if isinstance(cause, OSError) else error) from None
        try:
            remote_host = stream.socket.getpeername()[0]
        except OSError:
            stream.socket.close()
            raise OSError(errno.ECONNRESET, "the connection was reset") from None
        return _TcpSocket(_detach(stream.socket), remote_host)
