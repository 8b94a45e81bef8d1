"""How a recording node tells its players apart. These ids never leave it."""

import hashlib
import unicodedata
from typing import Any

from msgspec.structs import force_setattr

DEVICE_PLAYER = bytes(16)


def player_id(name: str | None) -> bytes:
    """16 bytes for a named player, or for whoever plays on this device when `name` is None."""
    if name is None:
        return DEVICE_PLAYER
    composed = unicodedata.normalize("NFC", str(name))  # However "é" was typed, erasure must find it.
    return hashlib.sha256(b"peerloom/1/player\0" + composed.encode(errors="surrogatepass")).digest()[:16]


def resolve_player_name(message: Any) -> None:
    """Replace a message's `player_name` by its `player`. The C library writes the name: it has no Unicode tables."""
    if message.player_name is not None:
        force_setattr(message, "player", player_id(message.player_name))
        force_setattr(message, "player_name", None)
