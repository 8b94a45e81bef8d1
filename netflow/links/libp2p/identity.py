"""Between our Ed25519 keys and libp2p's peer ids, which contain the key whole."""

from libp2p.crypto.ed25519 import Ed25519PrivateKey
from libp2p.peer.id import ID

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.signing import SigningKey

_KEY_PREFIX = bytes([0x08, 0x01, 0x12, 0x20])  # Protobuf: type Ed25519, then 32 bytes.
_ID_PREFIX = bytes([0x00, 0x24]) + _KEY_PREFIX  # Multihash: identity, 36 bytes.


def private_key(key: SigningKey) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_bytes(key.seed)


def peer_id(key: bytes) -> ID:
    return ID(_ID_PREFIX + key)


def key_of(id_bytes: bytes) -> bytes:
    if len(id_bytes) != len(_ID_PREFIX) + 32 or not id_bytes.startswith(_ID_PREFIX):
        raise MalformedError("the peer id is not that of an Ed25519 key")
    return id_bytes[len(_ID_PREFIX) :]
