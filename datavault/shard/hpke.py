"""HPKE (RFC 9180) in base mode, with X25519, HKDF-SHA256 and ChaCha20-Poly1305.

`cryptography` opens every message. Its sender cannot be handed a source of randomness, which a repeatable
simulation needs, so the sender's key schedule (sections 4.1 and 5.1) is written out here.
"""

import functools
import hmac
import random
from collections.abc import Iterable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from peerloom.netflow.base.errors import MalformedError

OVERHEAD_BYTES = 32 + 16  # The encapsulated key in front, and the authentication tag behind.

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_KEM_ID = b"KEM\x00\x20"
_SUITE_ID = b"HPKE\x00\x20\x00\x01\x00\x03"


def _extract(suite: bytes, salt: bytes, label: bytes, material: bytes) -> bytes:
    return hmac.digest(salt, b"HPKE-v1" + suite + label + material, "sha256")


def _expand(suite: bytes, key: bytes, label: bytes, info: bytes, length: int) -> bytes:
    """One block of HKDF, so `length` is at most 32."""
    return hmac.digest(key, length.to_bytes(2, "big") + b"HPKE-v1" + suite + label + info + b"\x01", "sha256")[:length]


@functools.lru_cache(maxsize=64)  # Loading a key costs as much as using it.
def _private_key(private: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(private)


def data_public_key(private: bytes) -> bytes:
    return _private_key(private).public_key().public_bytes_raw()


def seal_bytes(plaintext: bytes, *, data_key: bytes, info: bytes, rng: random.Random) -> bytes:
    """Encrypt to the public `data_key`. `info` names the purpose, and must be given again to open it."""
    ephemeral = X25519PrivateKey.from_private_bytes(rng.randbytes(32))
    encapsulated = ephemeral.public_key().public_bytes_raw()
    try:
        agreed = ephemeral.exchange(X25519PublicKey.from_public_bytes(data_key))
    except ValueError:
        raise MalformedError("the data key is not a usable X25519 key") from None
    extracted = _extract(_KEM_ID, b"", b"eae_prk", agreed)
    shared = _expand(_KEM_ID, extracted, b"shared_secret", encapsulated + data_key, 32)
    context = b"\0" + _extract(_SUITE_ID, b"", b"psk_id_hash", b"") + _extract(_SUITE_ID, b"", b"info_hash", info)
    secret = _extract(_SUITE_ID, shared, b"secret", b"")
    cipher = ChaCha20Poly1305(_expand(_SUITE_ID, secret, b"key", context, 32))
    return encapsulated + cipher.encrypt(_expand(_SUITE_ID, secret, b"base_nonce", context, 12), plaintext, None)


def open_bytes(sealed: bytes, *, private_keys: Iterable[bytes], info: bytes) -> bytes:
    """Decrypt with whichever key fits, trying the last first. Raises MalformedError if none does."""
    for private in reversed(list(private_keys)):
        try:
            return _SUITE.decrypt(sealed, _private_key(private), info=info)
        except (InvalidTag, ValueError):
            continue
    raise MalformedError("it does not open with any data key: it is damaged, or sealed for another network")
