"""How a recording node tells its players apart. These ids never leave it."""

import hashlib
import unicodedata

DEVICE_PLAYER = bytes(16)


def player_id(name: str | None) -> bytes:
    """16 bytes for a named player, or for whoever plays on this device when `name` is None."""
    if name is None:
        return DEVICE_PLAYER
    composed = unicodedata.normalize("NFC", str(name))  # However "é" was typed, erasure must find it.
    return hashlib.sha256(b"peerloom/1/player\0" + composed.encode(errors="surrogatepass")).digest()[:16]
