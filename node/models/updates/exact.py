"""Lossless coding: the difference of the bit patterns, split into byte planes, under zstandard."""

from collections.abc import Iterator, Sequence

import numpy as np
import zstandard

from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models.version import Array, TensorSpec, raw_bytes

_OWN_BLOCK_BYTES = 512  # A longer plane is worth a Huffman table of its own.
# Weights hold almost no repeats, and looking for short ones costs both time and size.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=10)


def encode_exact(pairs: Sequence[tuple[Array | None, Array]]) -> bytes:
    """Code each tensor against its old values, or on its own where there are none."""
    if not pairs:
        return b""
    stream = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj(sum(new.nbytes for _, new in pairs))
    parts = []
    for old, new in pairs:
        bits = _bits(new)
        if old is not None:
            change = (bits - _bits(old)).view(f"i{new.itemsize}")
            # Small changes of either sign become small numbers.
            bits = (change << 1) ^ (change >> 8 * new.itemsize - 1)
        for plane in bits.view(np.uint8).reshape(-1, new.itemsize).T:
            parts.append(stream.compress(plane.tobytes()))
            if len(plane) >= _OWN_BLOCK_BYTES:
                parts.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*parts, stream.flush()])


def decode_exact(data: bytes, pairs: Sequence[tuple[Array | None, TensorSpec]]) -> Iterator[Array]:
    size = sum(spec.size_bytes for _, spec in pairs)
    planes = np.frombuffer(decompress(data, size) if pairs else data, np.uint8)
    if len(planes) != size:
        raise MalformedError(f"the update holds {len(planes)} bytes of exact weights, and its tensors take {size}")
    for old, spec in pairs:
        width = np.dtype(spec.dtype).itemsize
        joined = np.empty((spec.size_bytes // width, width), np.uint8)
        for index in range(width):
            joined[:, index], planes = planes[: len(joined)], planes[len(joined) :]
        bits = joined.reshape(-1).view(f"u{width}")
        if old is not None:
            bits = _bits(old) + ((bits >> 1) ^ -(bits & 1))
        yield bits.view(spec.dtype).reshape(spec.shape)


def decompress(data: bytes, size_bytes_max: int) -> bytes:
    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= size_bytes_max:
            raise MalformedError(f"a part of the update unpacks to {size} bytes, and the limit is {size_bytes_max}")
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise MalformedError(f"a part of the update is damaged: {error}") from error


def same_bits(old: Array, new: Array) -> bool:
    return old is new or np.array_equal(_bits(old), _bits(new))


def _bits(tensor: Array) -> Array:
    return np.frombuffer(raw_bytes(tensor), f"u{tensor.itemsize}")
