"""Shards: batches of samples, compressed by column, padded, and sealed to the studio's data key."""

from peerloom.datavault.shard.body import SEGMENTS_MAX, ShardTooLargeError
from peerloom.datavault.shard.envelope import (
    SHARD_BYTES_MAX,
    SHARD_FORMAT,
    SHARD_RAW_BYTES,
    ShardHeader,
    open_shard,
    read_header,
    seal_shard,
)
from peerloom.datavault.shard.hpke import data_public_key, open_bytes, seal_bytes

__all__ = [
    "SEGMENTS_MAX",
    "SHARD_BYTES_MAX",
    "SHARD_FORMAT",
    "SHARD_RAW_BYTES",
    "ShardHeader",
    "ShardTooLargeError",
    "data_public_key",
    "open_bytes",
    "open_shard",
    "read_header",
    "seal_bytes",
    "seal_shard",
]
