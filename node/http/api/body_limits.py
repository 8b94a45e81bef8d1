"""A limit on the values in a request's body, checked before it is parsed.

Parsing makes an object of 30 to 200 bytes from as little as one byte, so a limit on bytes alone does not bound memory.
"""

import re

from peerloom.netflow.base.errors import UsageError

VALUES_MAX = 2**22
_CONTAINER_VALUES = 4  # What a list or a map counts for, beside its own place and its content.

# A run of MessagePack values whose first byte tells their size: numbers, nil, booleans and short strings.
_PAYLOAD_BYTES = {0xCA: 4, 0xCB: 8, 0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8, 0xD0: 1, 0xD1: 2, 0xD2: 4, 0xD3: 8}
_PAYLOAD_BYTES |= {0xA0 + size: size for size in range(32)}
_SIZED = b"|".join(rb"\x%02x.{%d}" % each for each in _PAYLOAD_BYTES.items())
_SCALARS = re.compile(rb"(?:[\x00-\x7f\xc0-\xc3\xe0-\xff]++|%s)*+" % _SIZED, re.DOTALL)
# By first byte, how many bytes hold the length, and then: for long strings, bytes and extensions, the bytes that
# the length leaves out; for long lists and maps, the values in each entry.
_BLOBS = {0xC4: (1, 0), 0xC5: (2, 0), 0xC6: (4, 0), 0xC7: (1, 1), 0xC8: (2, 1), 0xC9: (4, 1)}
_BLOBS |= {0xD9: (1, 0), 0xDA: (2, 0), 0xDB: (4, 0)} | {0xD4 + power: (0, 1 + 2**power) for power in range(5)}
_CONTAINERS = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}


class TooLargeError(UsageError):
    """The samples must be sent in smaller batches."""


def check_value_count(data: bytes, *, msgpack: bool) -> None:
    """Raise TooLargeError if the body has too many values. Whether it is well formed is left to the parser."""
    if len(data) * (1 + _CONTAINER_VALUES) <= VALUES_MAX:
        return
    if (count_msgpack_values if msgpack else count_json_values)(data) > VALUES_MAX:
        raise TooLargeError(
            f"a request may hold {VALUES_MAX:,} values, where a list or a map counts as {1 + _CONTAINER_VALUES}; "
            "send smaller batches, or arrays as bytes"
        )


def count_json_values(data: bytes) -> int:
    """Punctuation inside strings counts too. Base64 has none."""
    return data.count(b",") + data.count(b":") + (1 + _CONTAINER_VALUES) * (data.count(b"[") + data.count(b"{"))


def count_msgpack_values(data: bytes) -> int:
    """From the lengths that lists and maps declare. It stops counting once past the limit."""
    count = offset = 0
    while count <= VALUES_MAX and (run := _SCALARS.match(data, offset)) and run.end() < len(data):
        first, offset = data[run.end()], run.end() + 1
        if first in _BLOBS:
            width, extra_bytes = _BLOBS[first]
            offset += width + extra_bytes + int.from_bytes(data[offset : offset + width])
        elif first in _CONTAINERS:
            width, values_each = _CONTAINERS[first]
            count += values_each * int.from_bytes(data[offset : offset + width])
            offset += width
        elif 0x80 <= first < 0xA0:
            count += (first & 15) * (2 if first < 0x90 else 1)
        else:
            break  # The body ends in the middle of a value.
        count += _CONTAINER_VALUES
    return count
