"""Shards for benchmarks of the edges, which cannot tell ciphertext from noise."""

import random

from peerloom.datavault.shard.envelope import _MARK, SHARD_FORMAT


def noise_shard(size: int, rng: random.Random) -> bytes:
    """A shard's clear header, with a random tag, and random bytes up to `size`."""
    return _MARK + bytes([SHARD_FORMAT]) + rng.randbytes(size - len(_MARK) - 1)
