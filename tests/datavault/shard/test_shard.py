import contextlib
import random
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zstandard
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.shard import data_public_key, open_bytes, open_shard, read_header, seal_bytes, seal_shard
from peerloom.datavault.shard import transforms as t
from peerloom.datavault.shard.body import decode_body, encode_body
from peerloom.datavault.shard.envelope import SHARD_BYTES_MAX, padded_size
from peerloom.netflow.base.errors import MalformedError
from peerloom.simnet.transport.hpke import seeded_sender
from tests.support.samples import content, random_batch, streams

KEY, NETWORK, TAG = b"k" * 32, b"n" * 32, b"t" * 32
SAY = Stream("chat", (Field("say", "text", max_bytes=16),), (Field("won", "bool"),))
CHAT = Batch(
    SAY,
    3,
    {"say": np.array([b"attack at dawn"] * 2, "S16")},
    [
        Segment(b"e" * 16, 5, 2, Context("1.2", True, {"bot": "ab"}, {"bot": "cd"}, ("bot",), {"bot": b"u"})),
        Segment(b"e" * 16, 7, 0, end="terminated", final={"say": b"x" * 16}, outcome={"won": b"\1"}),
    ],
)


def seal(batch, seed=0):
    return seal_shard(
        batch, network=NETWORK, data_key=data_public_key(KEY), tag=TAG, sender=seeded_sender(random.Random(seed))
    )


@given(streams(), st.lists(st.integers(0, 150), max_size=3), st.integers(0, 999))
def test_any_batch_comes_back_bit_for_bit(stream, lengths, seed):
    batch = random_batch(stream, lengths, seed)
    opened = open_shard(seal(batch), NETWORK, [KEY, b"x" * 32])
    assert (opened.stream, opened.segments, content([opened])) == (stream, batch.segments, content([batch]))


@pytest.mark.parametrize("rows", [7, 128, 131])
@pytest.mark.parametrize("field", [Field("v", "float32", (3,)), Field("v", "uint8", (40, 40)), Field("v", "text")])
def test_every_transform_reverts(field, rows):
    bits = np.random.default_rng(0).integers(0, 2, (rows, field.size), np.uint8)
    column = bits.view(field.storage).reshape(rows, *field.shape)
    for layout in (t.ROWS, t.PLANES, t.SERIES):
        for variant in (t.PLAIN, t.XOR, t.SUBTRACT, t.BITS, t.XOR | t.BITS):
            data = t.apply(variant | layout, t.as_matrix(field, column)).copy()
            assert len(data) == t.stored_size(variant | layout, field, rows)
            assert t.revert(variant | layout, field, rows, data).tobytes() == column.tobytes()


def test_frames_that_barely_change_cost_little_more_than_the_first():
    frames = np.repeat(np.random.default_rng(0).integers(0, 256, (1, 100, 100), np.uint8), 100, axis=0)
    frames[np.arange(100), np.arange(100)] = 0
    batch = Batch(Stream("s", (Field("v", "uint8", (100, 100)),)), 1, {"v": frames}, [Segment(b"e" * 16, 0, 100)])
    assert len(seal(batch)) < 2 * frames[0].nbytes


def test_only_the_tag_is_in_the_clear():
    shard = seal(CHAT)
    assert read_header(shard).tag == TAG
    assert not any(secret in shard for secret in (b"attack", b"chat", b"say", b"e" * 16))
    opened = open_shard(shard, NETWORK, [KEY])
    assert (opened.schema_version, opened.segments) == (3, CHAT.segments)


def test_a_shard_of_format_1_still_opens():
    opened = open_shard(Path(__file__).with_name("format-1.shard").read_bytes(), NETWORK, [KEY])
    steps = np.arange(200)
    assert opened.segments == [Segment(b"e" * 16, 5, 200, Context("1.2"), "terminated", outcome={"won": b"\1"})]
    assert opened.columns["tick"].tolist() == (steps * 1000).tolist()
    assert opened.columns["keys"].tolist() == (steps[:, None] ** 3 % 251 >> np.arange(8) & 1).tolist()


def test_sealing_repeats_given_the_same_randomness():
    assert seal(CHAT, 1) == seal(CHAT, 1) != seal(CHAT, 2)


def test_without_a_seeded_sender_each_shard_is_new_and_opens():
    shards = {seal_shard(CHAT, network=NETWORK, data_key=data_public_key(KEY), tag=TAG) for _ in range(2)}
    assert [open_shard(shard, NETWORK, [KEY]).segments for shard in shards] == [CHAT.segments] * 2


@pytest.mark.parametrize("data_key", [bytes(32), b"short"])
def test_a_data_key_that_is_not_usable_is_refused(data_key):
    with pytest.raises(MalformedError, match="not a usable"):
        seal_shard(CHAT, network=NETWORK, data_key=data_key, tag=TAG)


def test_a_flipped_bit_another_network_or_another_key_does_not_open():
    shard = seal(CHAT)
    flipped = [shard[:place] + bytes([shard[place] ^ 1]) + shard[place + 1 :] for place in range(len(shard))]
    wrong = [(shard, b"m" * 32, [KEY]), (shard, NETWORK, [b"j" * 32]), (shard[:-1], NETWORK, [KEY])]
    for arguments in [*((each, NETWORK, [KEY]) for each in flipped), *wrong]:
        with pytest.raises(MalformedError):
            open_shard(*arguments)


@given(st.binary(max_size=100), st.binary(max_size=100), st.binary(min_size=32, max_size=32))
def test_the_seeded_sender_and_the_library_open_each_others_messages(plaintext, info, private):
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
    key = X25519PrivateKey.from_private_bytes(private)
    ours = seal_bytes(plaintext, data_key=data_public_key(private), info=info, sender=seeded_sender(random.Random(0)))
    assert suite.decrypt(ours, key, info=info) == plaintext
    assert (
        open_bytes(suite.encrypt(plaintext, key.public_key(), info=info), private_keys=[private], info=info)
        == plaintext
    )


def test_padding_leaves_few_sizes_and_costs_little():
    sizes = np.unique(np.geomspace(512, SHARD_BYTES_MAX, 20_000).astype(int)).tolist()
    assert all(size <= padded_size(size) <= min(size * 1.07, SHARD_BYTES_MAX) for size in sizes)
    assert len({padded_size(size) for size in range(1, 2**16)}) < 120
    assert len(seal(CHAT)) == 512


PLAIN = zstandard.decompress(encode_body(CHAT))


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, len(PLAIN) - 1), st.binary(max_size=3)), max_size=3), st.booleans())
def test_a_changed_body_is_refused_or_consistent(edits, before_compression):
    data = bytearray(PLAIN if before_compression else zstandard.compress(PLAIN))
    for place, replacement in edits:
        data[place : place + len(replacement)] = replacement
    with contextlib.suppress(MalformedError):
        batch = decode_body(zstandard.compress(data) if before_compression else bytes(data))
        assert content([decode_body(encode_body(batch))]) == content([batch])


@pytest.mark.parametrize("lie", ["rows", "contents", "trailing"])
def test_a_body_that_would_decompress_past_the_limit_is_refused_before_it_does(lie):
    length = int.from_bytes(PLAIN[:4], "little")
    contents = msgspec.msgpack.decode(PLAIN[4 : 4 + length])
    contents[6][0] = 2**30 if lie == "rows" else 2
    packed = msgspec.msgpack.encode(contents)
    body = zstandard.compress(
        (2**27 if lie == "contents" else len(packed)).to_bytes(4, "little") + packed + bytes(2**27), 1
    )
    tracemalloc.start()
    try:
        with pytest.raises(MalformedError, match=r"over|longer"):
            decode_body(body)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@given(st.lists(st.integers(0, 9), max_size=5), st.integers(1, 7))
def test_splitting_a_batch_keeps_its_content(lengths, rows_max):
    batch = random_batch(SAY, lengths, 0)
    parts = list(batch.split(rows_max))
    assert content(parts) == content([batch])
    assert all(part.rows <= rows_max for part in parts)
