import contextlib
import dataclasses
import struct
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from peerloom.netflow.base import wire
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models import Port, Signature, Version, apply_update, encode_snapshot
from peerloom.node.models.graph import ELEMENT_TYPES
from peerloom.node.models.updates.deltas import RANK_MAX, STEP_MAX, Delta, Levels, add_delta, expand
from peerloom.node.models.updates.payload import encode_update
from peerloom.node.models.updates.rans import LEVELS, MAGNITUDE_MAX, decode_numbers, encode_numbers

SIGNATURE = Signature((Port("x", "float32", (2,)),), (Port("y", "float32", ()),))
GOLDEN = Path(__file__).with_name("golden")


def version(**tensors):
    return Version(b"graph", tensors, SIGNATURE, {"y": b"1234"}, {"x": (-1.0, 2.0)})


def pattern(shape, modulus):
    """Numbers around zero that depend on no random generator."""
    return (np.arange(np.prod(shape)) ** 2 * 7919 % modulus - modulus // 2).reshape(shape)


def signed(*values):
    return np.array(values, np.int8).tobytes()


BASE = version(
    whole=(pattern((4, 6), 1009) / 997).astype(np.float32),
    thin=(pattern((8, 2, 5), 1013) / 991).astype(np.float32),
    half=(pattern((7,), 101) / 97).astype(np.float16),
    exact=(pattern((5,), 103) / 89).astype(np.float32),
    count=np.array(7),
    same=np.ones(3, np.float32),
)
CHANGES = {
    "whole": (
        Delta(-131, signed(0, 1, -3, 2), signed(1, 0, 0, -1, 5, 2), b"", (Levels(17, 1, signed(2, 0, 0, -2)),)),
        [pattern((4, 6), 41)],
    ),
    "thin": (
        Delta(-405, b"", signed(*range(-5, 5)), signed(0, 7, 3), (Levels(20), Levels(31, 2))),
        [pattern((8, 3), 11), pattern((3, 10), 60001)],
    ),
    "half": (Delta(-100, b"", b"", b"", (Levels(15),)), [pattern((1, 7), 3)]),
}
NEXT = version(
    **BASE.tensors
    | {name: add_delta(BASE.tensors[name], *change) for name, change in CHANGES.items()}
    | {"exact": -BASE.tensors["exact"], "count": np.array(9)}
)
DIFF = encode_update(BASE, NEXT, CHANGES)


def test_golden_vectors_rebuild_to_their_hashes():
    base = apply_update(None, (GOLDEN / "snapshot").read_bytes())
    rebuilt = apply_update(base, (GOLDEN / "diff").read_bytes())
    assert base.hash == BASE.hash == "e626f7b1b86dfe2ae28b2a4f4ecb1ed5ec3c1256e5df1385eb3f362e3579c485"
    assert rebuilt.hash == NEXT.hash == "006d8c02cc4fae3a7543a0ec43e1d7cf9c7b19232e8337ff435c2c47a5644d16"
    assert (rebuilt.probes, rebuilt.ranges) == (NEXT.probes, NEXT.ranges)


def test_the_largest_product_is_exact():
    """Against Python's own integers, with every factor and weight at its limit."""
    rng = np.random.default_rng(0)
    left, right = (MAGNITUDE_MAX - rng.integers(0, 9, shape) for shape in ((3, RANK_MAX), (RANK_MAX, 3)))
    weights = [STEP_MAX - index % 2 for index in range(RANK_MAX)]
    exact = (left.astype(object) * [(2 + w % 2) << (w // 2) for w in weights]) @ right.astype(object)
    assert exact.max() < 2**53
    found = expand(Delta(0, b"", b"", signed(*weights)), [left, right])
    assert found.tobytes() == b"".join(struct.pack("<f", value) for value in exact.flat)


@given(st.data(), st.sampled_from(sorted(ELEMENT_TYPES)), arrays.array_shapes(min_dims=0, min_side=0, max_side=9))
def test_lossless_updates_keep_every_bit_of_every_dtype(data, dtype, shape):
    old, new = (version(t=data.draw(arrays.arrays(dtype, shape)), last=np.zeros(1)) for _ in range(2))
    held = apply_update(None, encode_snapshot(old))
    rebuilt = apply_update(held, encode_update(old, new)).tensors["t"]
    assert (rebuilt.tobytes(), rebuilt.dtype, rebuilt.shape) == (new.tensors["t"].tobytes(), dtype, shape)


@given(
    st.lists(
        st.tuples(st.integers(-2, 2) | st.integers(-MAGNITUDE_MAX, MAGNITUDE_MAX), st.integers(0, LEVELS - 1)),
        min_size=1,
        max_size=200,
    ),
    st.integers(1, 300),
)
def test_numbers_survive_entropy_coding(pairs, steps):
    numbers, levels = np.array(pairs, np.int16).T
    assert np.array_equal(decode_numbers(*encode_numbers(numbers, levels, steps), levels), numbers)


@pytest.mark.parametrize("spread", [0.2, 0.5, 3, 200])
def test_entropy_coding_comes_within_three_percent_of_the_entropy(spread):
    numbers = np.rint(np.random.default_rng(0).normal(0, spread, 200_000)).astype(np.int16)
    levels = np.zeros(len(numbers), np.int16)
    tables, coded = encode_numbers(numbers, levels, 10_000)
    counts = np.unique(numbers, return_counts=True)[1]
    assert 8 * len(wire.encode(coded)) < 1.03 * -(counts * np.log2(counts / len(numbers))).sum()
    assert np.array_equal(decode_numbers(tables, coded, levels), numbers)


def test_no_flipped_bit_gives_other_weights():
    for bit in range(0, 8 * len(DIFF), 3):
        flipped = bytearray(DIFF)
        flipped[bit // 8] ^= 1 << bit % 8
        with contextlib.suppress(MalformedError):
            assert apply_update(BASE, bytes(flipped)).hash == NEXT.hash


def with_head(payload, edit):
    body = wire.decode(payload[1:], list)
    body[1] = zstandard.compress(edit(zstandard.decompress(body[1])))
    return payload[:1] + wire.encode(body)


@settings(max_examples=400)
@given(st.sampled_from([DIFF, encode_snapshot(BASE)]), st.integers(0, 400), st.binary(min_size=1, max_size=2))
def test_a_head_with_any_damage_gives_the_same_weights_or_is_refused(payload, at, patch):
    damaged = with_head(payload, lambda head: head[: at % len(head)] + patch + head[at % len(head) + len(patch) :])
    with contextlib.suppress(MalformedError):
        assert apply_update(BASE, damaged).hash in (BASE.hash, NEXT.hash)


@given(st.binary(max_size=60))
def test_other_bytes_are_refused(data):
    with pytest.raises(MalformedError):
        apply_update(BASE, data)


@pytest.mark.parametrize("base", [None, NEXT])
def test_a_diff_names_the_base_that_it_needs(base):
    with pytest.raises(MalformedError, match=BASE.hash[:8]):
        apply_update(base, DIFF)


def test_sizes_past_the_limits_are_refused_before_memory_is_taken():
    def claim_terabytes(head):
        fields = wire.decode(head, list)
        fields[1]["tensors"][0][2] = [2**20, 2**20]
        return wire.encode(fields)

    with pytest.raises(MalformedError, match="limit"):
        apply_update(None, with_head(encode_snapshot(BASE), claim_terabytes))
    with pytest.raises(MalformedError, match="limit"):
        apply_update(BASE, with_head(DIFF, lambda _: bytes(2**26)))
    with pytest.raises(MalformedError, match="format 2"):
        apply_update(BASE, b"\2" + DIFF[1:])


def test_the_hash_covers_graph_signature_names_and_weights_only():
    state = Signature(SIGNATURE.inputs, SIGNATURE.outputs, batched=False)
    renamed = {name.upper(): tensor for name, tensor in BASE.tensors.items()}
    changes = [{}, {"graph": b"other"}, {"signature": state}, {"tensors": renamed}, {"tensors": NEXT.tensors}]
    assert len({dataclasses.replace(BASE, **change).hash for change in changes}) == len(changes)
    assert dataclasses.replace(BASE, probes={}, ranges={}).hash == BASE.hash
