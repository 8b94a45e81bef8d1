"""HPKE (RFC 9180) in base mode, with X25519, HKDF-SHA256 and ChaCha20-Poly1305, as `cryptography` implements it."""

import functools
from collections.abc import Iterable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.seams import HpkeSender

OVERHEAD_BYTES = 32 + 16  # The encapsulated key in front, and the authentication tag behind.

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


@functools.lru_cache(maxsize=64)  # Loading a key costs as much as using it.
def _private_key(private: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(private)


def data_public_key(private: bytes) -> bytes:
    return _private_key(private).public_key().public_bytes_raw()


def seal_bytes(plaintext: bytes, *, data_key: bytes, info: bytes, sender: HpkeSender | None = None) -> bytes:
    """Encrypt to the public `data_key`. `info` names the purpose, and must be given again to open it.

    `sender` is `Seams.hpke_sender`, which only a simulation sets.
    """
    try:
        return (sender or _SUITE.encrypt)(plaintext, X25519PublicKey.from_public_bytes(data_key), info)
    except ValueError:
        raise MalformedError("the data key is not a usable X25519 key") from None


def open_bytes(sealed: bytes, *, private_keys: Iterable[bytes], info: bytes) -> bytes:
    """Decrypt with whichever key fits, trying the last first. Raises MalformedError if none does."""
    for private in reversed(list(private_keys)):
        try:
            return _SUITE.decrypt(sealed, _private_key(private), info=info)
        except (InvalidTag, ValueError):
            continue
    raise MalformedError("it does not open with any data key: it is damaged, or sealed for another network")
