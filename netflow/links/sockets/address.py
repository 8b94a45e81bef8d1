"""TCP and WebSocket addresses, written as multiaddrs. People may also type `host:port`, or a ws:// or wss:// URL."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from peerloom.netflow.base.errors import UsageError

_TEXT_MAX = 300  # What a charter holds.
_MULTIADDR = re.compile(
    r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([0-9]{1,5})(?:/(ws|wss|tls/ws)(?:/http-path/([^/]+))?)?/?", re.I | re.A
)
_URL = re.compile(r"(wss?)://([^/]+?)(:[0-9]+)?(?:/(.*))?", re.I | re.A)
_PATH = re.compile(r"[A-Za-z0-9._~/-]*")
_SUFFIXES = {"tcp": "", "ws": "/ws", "wss": "/tls/ws"}
_HOST_PORT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:/\[\]]+)):([0-9]{1,5})")
_IP = re.compile(r"[0-9a-f:.]+(%[a-z0-9._-]+)?")  # ipaddress takes anything for a zone, even a line break.
_DNS_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*(?![0-9]+\.?$)[a-z0-9_-]{1,63}\.?")


class Address(NamedTuple):
    kind: str  # ip4, ip6, dns, dns4 or dns6.
    host: str
    port: int
    scheme: str = "tcp"  # Or ws or wss.
    path: str = ""  # Of a WebSocket, without the first slash.

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        try:
            ip = ipaddress.ip_address(host)
        except ValueError:
            return cls("dns", host, port)
        return cls(f"ip{ip.version}", str(ip), port)

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def is_private(self) -> bool:
        return self.kind.startswith("ip") and not ipaddress.ip_address(self.host).is_global

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or (self.kind.startswith("ip") and source_of(self.host) is None)

    @property
    def authority(self) -> str:
        """host:port, as a URL has it."""
        return f"[{self.host}]:{self.port}" if self.kind == "ip6" else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        path = self.path and f"/http-path/{quote(self.path, safe='')}"
        return f"/{self.kind}/{self.host}/tcp/{self.port}{_SUFFIXES[self.scheme]}{path}"


def parse_address(text: str) -> Address:
    typed, kind, scheme, path = text.strip(), None, "tcp", ""
    if url := _URL.fullmatch(typed):
        scheme, path = url[1].lower(), url[4] or ""
        typed = url[2] + (url[3] or (":443" if scheme == "wss" else ":80"))
    if match := _MULTIADDR.fullmatch(typed):
        kind, address = match[1].lower(), Address.of(match[2].lower(), int(match[3]))
        scheme, path = (match[4] or "tcp").lower().replace("tls/ws", "wss"), unquote(match[5] or "")
    elif match := _HOST_PORT.fullmatch(typed.lower()):
        address = Address.of(match[1] or match[2], int(match[3]))
    else:
        raise UsageError(
            f"{text!r} is not an address: write host:port, [IPv6]:port, wss://host or /ip4/192.0.2.1/tcp/4001"
        )
    kind = kind or address.kind
    if address.port > 65535:
        raise UsageError(f"the port of {text!r} is above 65535")
    is_valid = _DNS_NAME.fullmatch(address.host) if address.kind == "dns" else _IP.fullmatch(address.host)
    if not kind.startswith(address.kind) or not is_valid:
        raise UsageError(f"{address.host!r} in {text!r} is not a valid {'host' if 'dns' in kind else kind} name")
    if not _PATH.fullmatch(path):
        raise UsageError(f"the path of {text!r} may hold only letters, digits and . _ ~ - /")
    address = Address(kind, address.host, address.port, scheme, path)
    if len(str(address)) > _TEXT_MAX:
        raise UsageError(f"{text!r} is too long: as a multiaddr, it may have {_TEXT_MAX} characters")
    return address


def parse_tcp_address(text: str) -> Address:
    """For an address to listen on."""
    if (address := parse_address(text)).scheme != "tcp":
        raise UsageError(f"write {address.authority} for {text!r}: every port of an edge also takes WebSockets")
    return address


def parse_network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        network = ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        raise UsageError(f"{text!r} is not an IP address or a range, such as 127.0.0.1 or 10.0.0.0/8") from None
    if not network.prefixlen:
        raise UsageError(f"with {text} trusted, any caller could forge its address: name the proxy's own")
    return network


def source_of(host: str) -> bytes | None:
    """What counts as one address for rate limits, or None for loopback."""
    ip = ipaddress.ip_address(host)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return None if ip.is_loopback else ip.packed[:8]
