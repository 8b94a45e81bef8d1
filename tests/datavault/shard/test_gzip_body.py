"""The body as a browser compresses it."""

import contextlib
import gzip
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.shard.body import decode_body, encode_body
from peerloom.netflow.base.errors import MalformedError
from tests.datavault.shard.test_shard import CHAT, PLAIN
from tests.support.samples import content

BODY = gzip.compress(PLAIN, mtime=0)


def test_it_reads_as_the_same_batch():
    assert content([decode_body(memoryview(BODY))]) == content([CHAT])


@pytest.mark.parametrize(
    "body",
    [BODY[:-1], BODY[:40], BODY + b"\0", BODY + BODY, gzip.compress(b"") * 1000 + BODY, gzip.compress(PLAIN[:-1])],
    ids=["no checksum", "cut short", "padded", "twice", "empty members", "short column"],
)
def test_anything_but_one_whole_member_is_refused(body):
    with pytest.raises(MalformedError):
        decode_body(body)


def test_a_bomb_is_refused_before_it_unpacks():
    body = gzip.compress(PLAIN + bytes(2**25), 6)
    tracemalloc.start()
    try:
        with pytest.raises(MalformedError, match="longer"):
            decode_body(body)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@given(st.integers(2, len(BODY) - 1), st.binary(min_size=1, max_size=3))
def test_a_changed_body_is_refused_or_consistent(place, replacement):
    with contextlib.suppress(MalformedError):
        batch = decode_body(BODY[:place] + replacement + BODY[place + len(replacement) :])
        assert content([decode_body(encode_body(batch))]) == content([CHAT])
