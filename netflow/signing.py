"""Ed25519 keys and signed envelopes.

An envelope is one format byte, a 64-byte signature, then the payload. The signature covers the exact payload
bytes under a purpose and a network id, so it cannot be reused for another kind of message or another network.
"""

import random

import nacl.signing
from nacl.exceptions import BadSignatureError

from peerloom.netflow.base.errors import MalformedError, UntrustedError
from peerloom.netflow.base.wire import check_format

ENVELOPE_FORMAT = 1
_PAYLOAD_START = 65


def _signed_bytes(purpose: str, network: bytes, payload: bytes) -> bytes:
    return b"peerloom/%d/%s\0%s%s" % (ENVELOPE_FORMAT, purpose.encode(), network, payload)


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        self.seed = seed
        self._key = nacl.signing.SigningKey(seed)
        self.public = bytes(self._key.verify_key)

    @classmethod
    def generate(cls, rng: random.Random) -> "SigningKey":
        return cls(rng.randbytes(32))

    def sign(self, purpose: str, network: bytes, payload: bytes) -> bytes:
        """Wrap `payload` in an envelope."""
        return bytes([ENVELOPE_FORMAT]) + self._key.sign(_signed_bytes(purpose, network, payload)).signature + payload


def unverified_payload(envelope: bytes) -> bytes:
    """The payload, for finding out which key should have signed it."""
    if len(envelope) < _PAYLOAD_START:
        raise MalformedError("a signed envelope is cut short")
    check_format("a signed envelope", envelope[0], ENVELOPE_FORMAT)
    return envelope[_PAYLOAD_START:]


def verify(public: bytes, purpose: str, network: bytes, envelope: bytes) -> bytes:
    """The payload, if `public` signed it for this purpose and network."""
    payload = unverified_payload(envelope)
    try:
        nacl.signing.VerifyKey(public).verify(_signed_bytes(purpose, network, payload), envelope[1:_PAYLOAD_START])
    except BadSignatureError:
        raise UntrustedError(f"the {purpose} is not signed by the expected key") from None
    return payload
