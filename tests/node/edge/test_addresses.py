import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.node.edge.addresses import dialable, listening_for


@pytest.mark.parametrize(
    ("typed", "address", "listen"),
    [
        ("192.0.2.7:4710", "/ip4/192.0.2.7/tcp/4710", "/ip4/0.0.0.0/tcp/4710"),
        (" Edge1.Example.com:80 ", "/dns/edge1.example.com/tcp/80", "/ip4/0.0.0.0/tcp/80"),
        ("[2001:DB8:0::7]:4710", "/ip6/2001:db8::7/tcp/4710", "/ip6/::/tcp/4710"),
        ("/dns6/example.com/tcp/1", "/dns6/example.com/tcp/1", "/ip6/::/tcp/1"),
        ("localhost:4710", "/dns/localhost/tcp/4710", "/ip4/127.0.0.1/tcp/4710"),
        ("[::1]:4710", "/ip6/::1/tcp/4710", "/ip6/::1/tcp/4710"),
    ],
)
def test_typed_addresses(typed, address, listen):
    assert dialable(typed) == address
    assert listening_for(address) == listen


@pytest.mark.parametrize(
    "typed", ["example.com", "a:65536", "::1:80", "1.2.3.999:80", "a b:1", "0.0.0.0:80", "a:0", ""]
)
def test_what_nobody_can_dial_is_refused(typed):
    with pytest.raises(UsageError):
        dialable(typed)


@given(st.text("[]:/.0123456789abipdnstc46% ", max_size=24) | st.from_regex(r"[0-9a-f.:\[\]]{1,12}:[0-9]{1,5}"))
def test_an_address_is_refused_or_stable(typed):
    with contextlib.suppress(UsageError):
        address = dialable(typed)
        assert dialable(address) == address
