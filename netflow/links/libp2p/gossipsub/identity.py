"""Our keys as py-libp2p's objects."""

from libp2p.crypto.ed25519 import Ed25519PrivateKey
from libp2p.peer.id import ID

from peerloom.netflow.links.libp2p.identity import id_of
from peerloom.netflow.signing import SigningKey


def private_key(key: SigningKey) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_bytes(key.seed)


def peer_id(key: bytes) -> ID:
    return ID(id_of(key))
