"""Where an edge is dialled, and where it therefore listens."""

from collections.abc import Sequence

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.links.sockets.address import Address, parse_address
from peerloom.node.edge.settings import EdgeSettings


def dialable(text: str) -> str:
    """The multiaddr of an address that other machines are told to dial."""
    address = parse_address(text)
    if address.is_wildcard or not address.port:
        raise UsageError(f"nobody can dial {text}: give the host and port at which others reach this node")
    return str(address)


def listening_for(text: str) -> str:
    """Where to listen in order to be reached at this address. Loopback stays on loopback."""
    address = parse_address(text)
    if address.host == "localhost":
        return str(Address.of("127.0.0.1", address.port))
    if address.is_loopback:
        return str(Address.of(address.host, address.port))
    return str(Address.of("::" if address.kind.endswith("6") else "0.0.0.0", address.port))


def edge_addresses(invited: Sequence[str], settings: EdgeSettings) -> tuple[Sequence[str], Sequence[str]]:
    """Where an edge listens and what it announces. Its settings come before its entry in the charter.

    If the edge has no certificate, the port of a wss:// address belongs to a reverse proxy.
    """
    announce = settings.announce or invited
    if not settings.listen and not announce:
        raise UsageError("the invite gives this edge no address: say where others reach it with --announce")
    own = [text for text in announce if settings.tls_certificate or parse_address(text).scheme != "wss"]
    if not settings.listen and not own:
        raise UsageError(
            f"to be reached at {announce[0]}, this edge needs --tls-certificate, or else "
            "--listen with the address that its reverse proxy forwards to"
        )
    return settings.listen or list(dict.fromkeys(map(listening_for, own))), announce
