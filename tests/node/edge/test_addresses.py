import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.edge.addresses import dialable, edge_addresses, listening_for
from peerloom.node.edge.settings import EdgeSettings


@pytest.mark.parametrize(
    ("typed", "address", "listen"),
    [
        ("192.0.2.7:4710", "/ip4/192.0.2.7/tcp/4710", "/ip4/0.0.0.0/tcp/4710"),
        (" Edge1.Example.com:80 ", "/dns/edge1.example.com/tcp/80", "/ip4/0.0.0.0/tcp/80"),
        ("[2001:DB8:0::7]:4710", "/ip6/2001:db8::7/tcp/4710", "/ip6/::/tcp/4710"),
        ("/dns6/example.com/tcp/1", "/dns6/example.com/tcp/1", "/ip6/::/tcp/1"),
        ("localhost:4710", "/dns/localhost/tcp/4710", "/ip4/127.0.0.1/tcp/4710"),
        ("[::1]:4710", "/ip6/::1/tcp/4710", "/ip6/::1/tcp/4710"),
        ("WSS://Edge.example.com/", "/dns/edge.example.com/tcp/443/tls/ws", "/ip4/0.0.0.0/tcp/443"),
        ("wss://a.example:8443/Play/1", "/dns/a.example/tcp/8443/tls/ws/http-path/Play%2F1", "/ip4/0.0.0.0/tcp/8443"),
        ("/dns4/a.example/tcp/443/wss", "/dns4/a.example/tcp/443/tls/ws", "/ip4/0.0.0.0/tcp/443"),
        ("ws://[::1]", "/ip6/::1/tcp/80/ws", "/ip6/::1/tcp/80"),
    ],
)
def test_typed_addresses(typed, address, listen):
    assert dialable(typed) == address
    assert listening_for(address) == listen


@pytest.mark.parametrize(
    "typed",
    [
        "example.com",
        "a:65536",
        "::1:80",
        "1.2.3.999:80",
        "a b:1",
        "0.0.0.0:80",
        "a:0",
        "",
        "wss://",
        "wss://me@a",
        "wss://a/b c",
        "https://a",
        "ws://a/" + "b" * 300,
        "/ip6/::1%\r\nx/tcp/1",
    ],
)
def test_what_nobody_can_dial_is_refused(typed):
    with pytest.raises(UsageError):
        dialable(typed)


@given(st.text("[]:/.0123456789abipdnstc46% ", max_size=24) | st.from_regex(r"[0-9a-f.:\[\]]{1,12}:[0-9]{1,5}"))
def test_an_address_is_refused_or_stable(typed):
    with contextlib.suppress(UsageError):
        address = dialable(typed)
        assert dialable(address) == address


def test_an_edge_takes_port_443_only_if_it_has_a_certificate():
    invited = ["a.example:4710", "wss://a.example"]
    assert edge_addresses(invited, EdgeSettings()) == (["/ip4/0.0.0.0/tcp/4710"], invited)
    assert edge_addresses(invited[1:], EdgeSettings(tls_certificate="chain.pem"))[0] == ["/ip4/0.0.0.0/tcp/443"]
    with pytest.raises(UsageError, match=r"--tls-certificate, or else --listen"):
        edge_addresses(invited[1:], EdgeSettings())
