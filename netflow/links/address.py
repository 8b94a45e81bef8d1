"""TCP addresses, written as multiaddrs. People may also type `host:port`."""

import ipaddress
import re
from typing import NamedTuple

from peerloom.netflow.base.errors import UsageError

_MULTIADDR = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([0-9]{1,5})/?")
_HOST_PORT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:/\[\]]+)):([0-9]{1,5})")
_DNS_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*(?![0-9]+\.?$)[a-z0-9_-]{1,63}\.?")


class Address(NamedTuple):
    kind: str  # ip4, ip6, dns, dns4 or dns6.
    host: str
    port: int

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

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}"


def parse_address(text: str) -> Address:
    typed = text.strip().lower()
    if match := _MULTIADDR.fullmatch(typed):
        kind, address = match[1], Address.of(match[2], int(match[3]))
    elif match := _HOST_PORT.fullmatch(typed):
        address = Address.of(match[1] or match[2], int(match[3]))
        kind = address.kind
    else:
        raise UsageError(f"{text!r} is not an address: write host:port, [IPv6]:port or /ip4/192.0.2.1/tcp/4001")
    if address.port > 65535:
        raise UsageError(f"the port of {text!r} is above 65535")
    if not kind.startswith(address.kind) or (address.kind == "dns" and not _DNS_NAME.fullmatch(address.host)):
        raise UsageError(f"{address.host!r} in {text!r} is not a valid {'host' if 'dns' in kind else kind} name")
    return address._replace(kind=kind)


def source_of(host: str) -> bytes | None:
    """What counts as one address for rationing, or None for loopback."""
    ip = ipaddress.ip_address(host)
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return None if ip.is_loopback else ip.packed[:8]
