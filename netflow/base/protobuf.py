"""Protobuf's wire format, for the few fields of libp2p's and ONNX's messages that a device reads and writes."""

from collections.abc import Iterator

from peerloom.netflow.base.errors import MalformedError


def varint(value: int) -> bytes:
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)
    return bytes(data)


def nested(number: int, parts: list[bytes | memoryview]) -> list[bytes | memoryview]:
    """A field that holds `parts`, which are not copied."""
    return [varint(number << 3 | 2), varint(sum(map(len, parts))), *parts]


def encode(*numbered: tuple[int, bytes]) -> bytes:
    """A message whose fields are all bytes or text."""
    return b"".join(part for number, value in numbered for part in nested(number, [value]))


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise MalformedError("a number is cut short")


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview, memoryview]]:
    """Each field's number, its value, and all its bytes."""
    start = 0
    while start < len(message):
        tag, end = _read_varint(message, start)
        value: int | memoryview
        if tag >= 2**32 or tag & 7 not in (0, 1, 2, 5):  # Protobuf would cut a longer tag, and read another field.
            raise MalformedError("a field has an unknown type")
        if tag & 7 == 0:
            value, end = _read_varint(message, end)
        else:
            length, end = _read_varint(message, end) if tag & 7 == 2 else (8 if tag & 7 == 1 else 4, end)
            value, end = message[end : end + length], end + length
        if end > len(message):
            raise MalformedError("a field is cut short")
        yield tag >> 3, value, message[start:end]
        start = end
