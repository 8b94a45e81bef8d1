"""The private keys that a studio keeps online. The root key is not among them."""

from dataclasses import dataclass

from peerloom.netflow.signing import SigningKey


@dataclass
class StudioKeys:
    """A rotation updates this object and its `data` list in place, so read a key when it is needed."""

    member: SigningKey
    admission: SigningKey
    release: SigningKey
    data: list[bytes]  # X25519, oldest first. Old ones stay, so that old shards open.
