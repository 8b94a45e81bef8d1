"""Tunnels through an HTTP proxy, with CONNECT. No message holds the proxy's credentials."""

import base64
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.links.sockets.address import Address, parse_address
from peerloom.netflow.links.sockets.layers import http_status, protocol_error, read_http_head
from peerloom.netflow.links.sockets.transport import Socket

_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class HttpProxy:
    address: Address
    uses_tls: bool
    credentials: bytes = field(repr=False)  # user:password, or empty.

    @classmethod
    def parse(cls, url: str) -> "HttpProxy":
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            address = Address.of(parts.hostname or "", parts.port or _PORTS[parts.scheme])
            if parts.scheme not in _PORTS or "@" in parts.path + parts.query + parts.fragment:
                raise ValueError  # With an unescaped / in the password, part of it would be taken for the host.
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}") if parts.username else b""
            return cls(parse_address(address.authority), parts.scheme == "https", credentials)
        except (ValueError, KeyError, UsageError):
            raise UsageError(
                "HTTPS_PROXY must be http://[USER:PASSWORD@]HOST:PORT, or https://, with the password percent-encoded"
            ) from None

    async def tunnel(self, socket: Socket, target: Address) -> Socket:
        """Turn a connection to the proxy into one to `target`, whose name the proxy resolves."""
        lines = [f"CONNECT {target.authority} HTTP/1.1", f"Host: {target.authority}"]
        if self.credentials:
            lines.append(f"Proxy-Authorization: Basic {base64.b64encode(self.credentials).decode()}")
        await socket.send_all("\r\n".join([*lines, "", ""]).encode())
        head, socket = await read_http_head(socket)
        if (status := http_status(head)) in (401, 407):
            raise protocol_error("the proxy wants a valid user and password in HTTPS_PROXY")
        if status // 100 != 2:
            raise protocol_error(f"the proxy answered with HTTP status {status}")
        return socket
