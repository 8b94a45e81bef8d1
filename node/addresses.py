"""Addresses as people type them, HOST:PORT, and as libp2p wants them, multiaddrs."""

import ipaddress
import re

from peerloom.netflow.errors import UsageError

_MULTIADDR = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/(?P<host>[^/]+)/tcp/(?P<port>[0-9]{1,5})")
_HOST_PORT = re.compile(r"(\[(?P<bracketed>[^]]+)]|(?P<host>[^:/]+)):(?P<port>[0-9]{1,5})")
_DNS_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{0,62}\.?")


def host_and_port(text: str) -> tuple[str, int]:
    match = _MULTIADDR.fullmatch(text.strip()) or _HOST_PORT.fullmatch(text.strip())
    if match is None or int(match["port"]) > 65535:
        raise UsageError(
            f"{text[:300]!r} is not an address; write HOST:PORT, as in 192.0.2.7:4710 or [2001:db8::7]:4710"
        )
    return (match["host"] or match["bracketed"]).lower(), int(match["port"])


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def multiaddr(text: str) -> str:
    host, port = host_and_port(text)
    if ip := _ip(host):
        return f"/ip{ip.version}/{ip}/tcp/{port}"
    if not _DNS_NAME.fullmatch(host):
        raise UsageError(f"{host[:300]!r} is neither an IP address nor a DNS name")
    family = re.match(r"/(dns[46])/", text.strip())
    return f"/{family[1] if family else 'dns'}/{host}/tcp/{port}"


def dialable(text: str) -> str:
    """The multiaddr of an address that other machines are told to dial."""
    host, port = host_and_port(text)
    ip = _ip(host)
    if port == 0 or (ip is not None and ip.is_unspecified):
        raise UsageError(f"nobody can dial {text}: give the host and port at which others reach this node")
    return multiaddr(text)


def listening_for(address: str) -> str:
    """Where to listen in order to be reached at `address`. Loopback stays on loopback."""
    host, port = host_and_port(address)
    ip = _ip("127.0.0.1" if host == "localhost" else host)
    if ip is not None and ip.is_loopback:
        return f"/ip{ip.version}/{ip}/tcp/{port}"
    return f"/ip6/::/tcp/{port}" if address.startswith(("/ip6", "/dns6")) else f"/ip4/0.0.0.0/tcp/{port}"
