"""A shard's bytes: a clear header, then the padded body under HPKE.

The header is all that an edge can read: a mark, the format and the erasure tag. HPKE's `info` binds it and the
network's id to the body, so a body cannot be moved under another tag or into another network.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from peerloom.datavault.batch import Batch
from peerloom.datavault.shard.body import ShardTooLargeError, decode_body, encode_body
from peerloom.datavault.shard.hpke import OVERHEAD_BYTES, open_bytes, seal_bytes
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.seams import HpkeSender
from peerloom.netflow.base.wire import check_format

SHARD_FORMAT = 1
SHARD_BYTES_MAX = 4 * 2**20
SHARD_BYTES_MIN = 512  # Below this, a size would tell how many samples there are.
SHARD_RAW_BYTES = 16 * 2**20  # How much of packed rows to gather. About 160 Atari frames share the cost of the first.

_MARK = b"PLS"
_HEADER_BYTES = len(_MARK) + 1 + 32
_FRAMING_BYTES = _HEADER_BYTES + OVERHEAD_BYTES + 4


class ShardHeader(NamedTuple):
    format: int
    tag: bytes


def padded_size(size: int) -> int:
    """Padmé (Nikitin et al., 2019): at most 6.3% more at these sizes, and a size of L bytes leaks O(log log L) bits."""
    size = max(size, SHARD_BYTES_MIN)
    exponent = size.bit_length() - 1
    step = 1 << (exponent - exponent.bit_length())
    return -(-size // step) * step


def _info(network: bytes, header: bytes) -> bytes:
    return b"peerloom/shard\0" + network + header


def seal_shard(batch: Batch, *, network: bytes, data_key: bytes, tag: bytes, sender: HpkeSender | None = None) -> bytes:
    """Raises ShardTooLargeError if the batch must be split first."""
    assert len(tag) == 32
    body = encode_body(batch)
    size = padded_size(_FRAMING_BYTES + len(body))
    if size > SHARD_BYTES_MAX:
        raise ShardTooLargeError(f"the batch seals to {size:,} bytes, and a shard may have {SHARD_BYTES_MAX:,}")
    header = _MARK + bytes([SHARD_FORMAT]) + tag
    plaintext = b"".join([len(body).to_bytes(4, "little"), body, bytes(size - _FRAMING_BYTES - len(body))])
    return header + seal_bytes(plaintext, data_key=data_key, info=_info(network, header), sender=sender)


def read_header(data: bytes | bytearray | memoryview) -> ShardHeader:
    """What can be known of a whole shard without a key. Raises MalformedError."""
    if not _FRAMING_BYTES <= len(data) <= SHARD_BYTES_MAX or data[: len(_MARK)] != _MARK:
        raise MalformedError("not a shard")
    check_format("the shard", data[len(_MARK)], SHARD_FORMAT)
    return ShardHeader(SHARD_FORMAT, bytes(data[len(_MARK) + 1 : _HEADER_BYTES]))


def open_shard(
    data: bytes, network: bytes, private_keys: Iterable[bytes], fields: Collection[str] | None = None
) -> Batch:
    """The batch as its writer declared it, not yet checked against any schema. Raises MalformedError."""
    read_header(data)
    plaintext = open_bytes(data[_HEADER_BYTES:], private_keys=private_keys, info=_info(network, data[:_HEADER_BYTES]))
    length = int.from_bytes(plaintext[:4], "little")
    if length > len(plaintext) - 4:
        raise MalformedError("the shard's body is cut short")
    return decode_body(memoryview(plaintext)[4 : 4 + length], fields)
