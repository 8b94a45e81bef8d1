"""Addresses, limits and peer scores, without a network."""

import contextlib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.links.gate import EVICTABLE_AFTER_S, LOOPBACK, ConnectionGate, FairShareLimit
from peerloom.netflow.links.scores import PeerScores
from peerloom.netflow.links.sockets.address import parse_address


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("192.0.2.1:4001", "/ip4/192.0.2.1/tcp/4001"),
        (" [2001:DB8:0::1]:1 ", "/ip6/2001:db8::1/tcp/1"),
        ("Edge-1.Example.com:443", "/dns/edge-1.example.com/tcp/443"),
        ("/DNS6/localhost/TCP/0/", "/dns6/localhost/tcp/0"),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    assert str(parse_address(typed)) == meant


@pytest.mark.parametrize(
    "typed", ["", "host", "::1:80", "h:65536", "1.2.3.256:1", "/ip4/::1/tcp/1", "/ip4/1.2.3.4/udp/1", "a b:1", "a..b:1"]
)
def test_a_wrong_address_is_named(typed):
    with pytest.raises(UsageError, match=repr(typed)):
        parse_address(typed)


@given(
    st.lists(
        st.sampled_from(["/", ":", "[", "]", ".", "ip4", "ip6", "dns", "/tcp/", "::1", "1.2.3.4", "80"])
        | st.text(max_size=2)
    )
)
def test_an_address_is_refused_or_has_a_stable_form(parts):
    with contextlib.suppress(UsageError):
        address = parse_address("".join(parts))
        assert parse_address(str(address)) == address


def test_a_source_is_an_address_or_a_64_and_is_not_the_same_next_run():
    source = ConnectionGate(Limits(), b"secret").source
    assert source("2001:db8::1") == source("2001:db8::ffff:1") != source("2001:db8:0:1::1")
    assert source("::ffff:192.0.2.1") == source("192.0.2.1") != ConnectionGate(Limits(), b"other").source("192.0.2.1")
    assert source("::1") == source("127.0.0.2") == LOOPBACK


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 12), st.floats(0, 6), st.booleans()), max_size=60))
def test_shares_keep_to_their_limits_and_turn_away_no_light_source(steps):
    shares, held, now = FairShareLimit(20, 8), {}, 0.0
    for number, (source, amount, pause, releases) in enumerate(steps):
        now += pause
        if reservation := shares.reserve(source, amount, now, lambda number=number: held.pop(number)):
            held[number] = reservation
        if releases and held:
            shares.release(held.pop(min(held)))
        by_source = Counter()
        for each in held.values():
            by_source[each.source] += each.amount
        assert shares.total == by_source.total() <= 20
        assert max(by_source.values(), default=0) <= 8
    assert shares.reserve("newcomer", 1, now, lambda: None)
    assert shares.reserve("a", 8, now + EVICTABLE_AFTER_S + 1, lambda: None)


def test_faults_fade():
    scores = PeerScores()
    assert not any(scores.add_fault(b"seldom", 300.0 * number) for number in range(100))
    assert [scores.add_fault(b"often", number) for number in range(10)] == [False] * 9 + [True]
    assert not scores.is_banned(b"often", 70)
