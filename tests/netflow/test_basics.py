"""Wire, CIDs, envelopes, the disk and rate limits."""

import contextlib
import random
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.cid import check_cid, cid_of, cid_text, parse_cid
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError, UntrustedError, UsageError
from peerloom.netflow.base.limits import Limits
from peerloom.netflow.base.rate_limits import Backoff, TokenBucket
from peerloom.netflow.base.wire import Count, Label, Message, decode, encode
from peerloom.netflow.signing import SigningKey, verify

KEY = SigningKey(bytes(range(32)))
NETWORK = bytes(32)


class Sample(Message):
    name: Label
    counts: tuple[Count, ...] = ()


@given(st.text(max_size=128), st.lists(st.integers(0, 2**63 - 1), max_size=5))
def test_messages_round_trip(name, counts):
    assert decode(encode(Sample(name, tuple(counts))), Sample) == Sample(name, tuple(counts))


@given(st.binary(max_size=20), st.integers(0, 20))
def test_a_damaged_message_is_refused_or_valid(junk, place):
    good = encode(Sample("name", (1, 2)))
    with contextlib.suppress(MalformedError):
        found = decode(good[:place] + junk + good[place + len(junk) :], Sample)
        assert decode(encode(found), Sample) == found


@pytest.mark.parametrize(
    "data", [b"", b"\x91" * 100_000, b"\x81\xa6counts\xdd\xff\xff\xff\xff", b"\x81\xa4name\xa1\xff"], ids=len
)
def test_deep_lying_and_non_utf8_messages_are_refused(data):
    with pytest.raises(MalformedError):
        decode(data, Sample)


def test_unknown_keys_are_ignored():
    assert decode(encode({"name": "a", "later": [1]}), Sample) == Sample("a")


def test_the_cid_of_nothing_is_the_published_one():
    assert cid_text(cid_of(b"")) == "bafkreihdwdcefgh4dqkjv67uzcmw7ojee6xedzdetojuzjevtenxquvyku"


@given(st.binary())
def test_cids_round_trip_and_check(data):
    assert parse_cid(cid_text(cid_of(data))) == cid_of(data)
    with pytest.raises(MalformedError):
        check_cid(cid_of(data), data + b"x")


@given(st.text(max_size=5), st.integers(0, 59))
def test_a_cid_has_one_spelling(junk, place):
    good = cid_text(cid_of(b""))
    text = good[:place] + junk + good[place + len(junk) :]
    with contextlib.suppress(MalformedError):
        assert cid_text(parse_cid(text)) == text


@given(st.binary(max_size=40), st.data())
def test_an_envelope_with_any_bit_flipped_is_refused(payload, data):
    envelope = bytearray(KEY.sign("test", NETWORK, payload))
    assert verify(KEY.public, "test", NETWORK, bytes(envelope)) == payload
    bit = data.draw(st.integers(0, 8 * len(envelope) - 1))
    envelope[bit // 8] ^= 1 << bit % 8
    with pytest.raises((MalformedError, UntrustedError)):
        verify(KEY.public, "test", NETWORK, bytes(envelope))


@pytest.mark.parametrize(
    "claim", [(bytes(32), "test", NETWORK), (KEY.public, "other", NETWORK), (KEY.public, "test", b"1" * 32)]
)
def test_an_envelope_is_bound_to_key_purpose_and_network(claim):
    with pytest.raises(UntrustedError):
        verify(*claim, KEY.sign("test", NETWORK, b"payload"))


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def pieces():
        yield b"half"
        raise OSError("the disk is full")

    path = tmp_path / "file"
    Disk().write(path, b"old")
    with pytest.raises(OSError, match="full"):
        Disk().write(path, pieces())
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@given(st.lists(st.tuples(st.floats(0, 2), st.floats(0, 20)), max_size=30))
def test_a_bucket_never_gives_more_than_its_burst_and_rate(steps):
    bucket, now, taken = TokenBucket(5, 20), 0.0, 0.0
    for pause, amount in steps:
        now += pause
        taken += amount * bucket.take(amount, now)
        assert taken <= 20 + 5 * now + 1e-6
    assert bucket.take(20, now + bucket.wait_s(20, now))


def test_borrowers_queue():
    bucket = TokenBucket(10, 10)
    assert [bucket.borrow(10, 0.0) for _ in range(3)] == [0, 1, 2]


@given(st.integers())
def test_backoff_doubles_to_its_limit_and_resets(seed):
    backoff, rng = Backoff(1, 8), random.Random(seed)
    assert all(top / 2 <= backoff.delay_s(rng) <= top for top in (1, 2, 4, 8, 8))
    backoff.reset()
    assert backoff.delay_s(rng) <= 1


@pytest.mark.parametrize("value", [0, -1, float("nan")])
def test_a_senseless_limit_is_named(value):
    with pytest.raises(UsageError, match="upload_bytes_per_s"):
        Limits(upload_bytes_per_s=value)
