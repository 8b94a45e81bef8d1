"""An HPKE sender (RFC 9180) whose ephemeral keys follow from a seed, so that a run repeats byte for byte.

`cryptography`'s sender cannot be handed a source of randomness, so the key schedule (sections 4.1 and 5.1) is written
out here, for the suite that shards use. `cryptography` still opens every message.
"""

import hmac
import random

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from peerloom.netflow.base.seams import HpkeSender

_KEM_ID = b"KEM\x00\x20"
_SUITE_ID = b"HPKE\x00\x20\x00\x01\x00\x03"


def _extract(suite: bytes, salt: bytes, label: bytes, material: bytes) -> bytes:
    return hmac.digest(salt, b"HPKE-v1" + suite + label + material, "sha256")


def _expand(suite: bytes, key: bytes, label: bytes, info: bytes, length: int) -> bytes:
    """One block of HKDF, so `length` is at most 32."""
    return hmac.digest(key, length.to_bytes(2, "big") + b"HPKE-v1" + suite + label + info + b"\x01", "sha256")[:length]


def seeded_sender(rng: random.Random) -> HpkeSender:
    def send(plaintext: bytes, recipient: X25519PublicKey, info: bytes) -> bytes:
        ephemeral = X25519PrivateKey.from_private_bytes(rng.randbytes(32))
        encapsulated = ephemeral.public_key().public_bytes_raw()
        extracted = _extract(_KEM_ID, b"", b"eae_prk", ephemeral.exchange(recipient))
        shared = _expand(_KEM_ID, extracted, b"shared_secret", encapsulated + recipient.public_bytes_raw(), 32)
        context = b"\0" + _extract(_SUITE_ID, b"", b"psk_id_hash", b"") + _extract(_SUITE_ID, b"", b"info_hash", info)
        secret = _extract(_SUITE_ID, shared, b"secret", b"")
        cipher = ChaCha20Poly1305(_expand(_SUITE_ID, secret, b"key", context, 32))
        return encapsulated + cipher.encrypt(_expand(_SUITE_ID, secret, b"base_nonce", context, 12), plaintext, None)

    return send
