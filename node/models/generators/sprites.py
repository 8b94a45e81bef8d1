"""Draws a character from the pictures of its parts. It needs only NumPy, since a game may have no imaging library."""

import struct
import zlib
from typing import Annotated

import msgspec
import numpy as np

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Message
from peerloom.node.models.generators.sampling import Array
from peerloom.node.models.generators.slots import Record

SIDE_MAX = 512

Pixels = Annotated[int, msgspec.Meta(ge=1, le=SIDE_MAX)]


class SpriteSheet(Message):
    height: Pixels
    width: Pixels
    pictures: dict[str, dict[str, bytes]]  # By slot, back to front, and part: RGBA, compressed with zlib.

    def draw(self, record: Record) -> Array:
        """RGBA, with each part laid over those before it."""
        canvas: Array = np.zeros((self.height, self.width, 4), np.float32)  # Premultiplied by alpha until the end.
        for slot, parts in self.pictures.items():
            if (data := parts.get(record.get(slot, ""))) is not None:
                layer = self._pixels(data) / np.float32(255)
                layer[..., :3] *= layer[..., 3:]
                canvas = layer + canvas * (1 - layer[..., 3:])
        canvas[..., :3] /= np.maximum(canvas[..., 3:], 1e-6)
        return np.asarray(np.rint(255 * canvas), np.uint8)

    def _pixels(self, data: bytes) -> Array:
        try:
            pixels = zlib.decompressobj().decompress(data, self.height * self.width * 4)
            return np.frombuffer(pixels, np.uint8).reshape(self.height, self.width, 4)
        except (zlib.error, ValueError) as error:
            raise MalformedError(f"a part's picture is not valid: {error}") from error


def as_png(sprite: Array) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">2I5B", sprite.shape[1], sprite.shape[0], 8, 6, 0, 0, 0)  # Eight bits each of RGBA.
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in sprite))  # Each row begins with "no filter".
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
