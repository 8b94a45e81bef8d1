"""Between our Ed25519 keys and libp2p's peer ids, which contain the key whole."""

from peerloom.netflow.base.errors import MalformedError

_KEY_PREFIX = bytes([0x08, 0x01, 0x12, 0x20])  # Protobuf: type Ed25519, then 32 bytes.
_MULTIHASH_PREFIX = bytes([0x00, 0x24])  # Identity, 36 bytes.


def encode_key(key: bytes) -> bytes:
    """libp2p's PublicKey message, which has only one valid encoding."""
    return _KEY_PREFIX + key


def decode_key(message: bytes) -> bytes:
    if len(message) != len(_KEY_PREFIX) + 32 or not message.startswith(_KEY_PREFIX):
        raise MalformedError("the peer's key is not an Ed25519 key")
    return message[len(_KEY_PREFIX) :]


def id_of(key: bytes) -> bytes:
    return _MULTIHASH_PREFIX + encode_key(key)


def key_of(id_bytes: bytes) -> bytes:
    if not id_bytes.startswith(_MULTIHASH_PREFIX):
        raise MalformedError("the peer id is not that of an Ed25519 key")
    return decode_key(id_bytes[len(_MULTIHASH_PREFIX) :])
