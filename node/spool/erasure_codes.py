"""An erasure code is a player's secret as text that a person can read out or type.

It is the secret and its CRC-16, in Crockford's base 32. The check catches every wrong character, and every swap of
two neighbours.
"""

import base64
import binascii
import unicodedata

from peerloom.netflow.base.errors import UsageError

SECRET_BYTES = 13  # 104 bits, which with the check make 24 characters.
_LENGTHS = {24: SECRET_BYTES, 56: 32}  # Secrets that Peerloom 0.2 drew are longer.
_GROUP = 4
_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_RFC_4648 = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
_LOOKALIKES = str.maketrans("OIL", "011")


def _checked(secret: bytes) -> bytes:
    data = secret + bytes(-(len(secret) + 2) % 5)  # Base 32 takes five bytes at a time.
    return data + binascii.crc_hqx(data, 0xFFFF).to_bytes(2, "big")


def code_of(secret: bytes) -> str:
    text = base64.b32encode(_checked(secret)).decode().translate(str.maketrans(_RFC_4648, _ALPHABET))
    return "-".join(text[start : start + _GROUP] for start in range(0, len(text), _GROUP))


def secret_of(code: str) -> bytes:
    """Letter case, spaces and punctuation do not count, and O, I and L are read as 0, 1 and 1."""
    text = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", code))).upper().translate(_LOOKALIKES)
    if wrong := next((character for character in text if character not in _ALPHABET), None):
        raise UsageError(f"the code is mistyped: no code has the character {wrong!r}")
    if len(text) not in _LENGTHS:
        raise UsageError(f"the code has {len(text)} letters and digits, and should have 24, or 56 from an older home")
    data = base64.b32decode(text.translate(str.maketrans(_ALPHABET, _RFC_4648)))
    if _checked(secret := data[: _LENGTHS[len(text)]]) != data:
        raise UsageError("the code is mistyped: its check does not match. Ask the player for it again")
    return secret
