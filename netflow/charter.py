"""Who and what a network trusts: a chain of roots, and the charter that the newest root vouches for.

The network's id is the hash of its first root. Each later root is signed by the root key of the one before.
A root delegates three keys: admission signs charters, release signs models and orders, data receives shards.
Charters are ordered by root number first, so a new root outranks any number that a stolen key has signed.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta

from peerloom.netflow.base.errors import MalformedError, UntrustedError
from peerloom.netflow.base.wire import Bytes32, Count, Label, Message, check_format, decode, encode
from peerloom.netflow.signing import SigningKey, unverified_payload, verify

CHARTER_FORMAT = 1
ROOTS_MAX = 1024  # A rotation a week for twenty years.
MEMBERS_MAX = 1024
CHARTER_BYTES_MAX = 2**20

Addresses = Annotated[tuple[Annotated[str, Meta(max_length=300)], ...], Meta(max_length=8)]
Role = Literal["edge", "trainer", "worker"]


class Root(Message):
    number: Count  # From 1.
    root_key: Bytes32
    admission_key: Bytes32
    release_key: Bytes32
    data_key: Bytes32  # X25519.
    format: int = CHARTER_FORMAT


class Member(Message):
    name: Label
    role: Role
    key: Bytes32  # Also its libp2p identity.
    addresses: Addresses = ()  # Multiaddrs without a /p2p part. Those in the charter are the bootstrap addresses.


class Charter(Message):
    root_number: Count
    number: Count
    name: Label
    members: Annotated[tuple[Member, ...], Meta(max_length=MEMBERS_MAX)]
    sections: dict[Label, bytes]  # Schemas, models and policy, which netflow does not read.
    format: int = CHARTER_FORMAT


class Bundle(Message):
    """The signed form of a Trust, as peers exchange it and `network.json` holds it."""

    roots: Annotated[tuple[bytes, ...], Meta(min_length=1, max_length=ROOTS_MAX)]
    charter: Annotated[bytes, Meta(max_length=CHARTER_BYTES_MAX)]


def network_id(first_root: Root | bytes) -> bytes:
    """The id of the network that starts with this root, or with this encoding of one."""
    return hashlib.sha256(first_root if isinstance(first_root, bytes) else encode(first_root)).digest()


def sign_bundle(roots: Sequence[bytes], charter: Charter, admission: SigningKey) -> Bundle:
    network = network_id(unverified_payload(roots[0]))
    return Bundle(tuple(roots), admission.sign("charter", network, encode(charter)))


@dataclass(frozen=True)
class Trust:
    """A verified bundle. Make one only with `verified`."""

    network: bytes
    roots: tuple[Root, ...]
    charter: Charter
    bundle: Bundle

    @classmethod
    def verified(cls, bundle: Bundle) -> "Trust":
        first = unverified_payload(bundle.roots[0])
        network = network_id(first)
        signer = decode(first, Root).root_key
        roots = []
        for number, signed in enumerate(bundle.roots, start=1):
            root = decode(verify(signer, "root", network, signed), Root)
            check_format("a root", root.format, CHARTER_FORMAT)
            if root.number != number:
                raise UntrustedError(f"root {root.number} stands at place {number} of the chain")
            roots.append(root)
            signer = root.root_key
        charter = decode(verify(roots[-1].admission_key, "charter", network, bundle.charter), Charter)
        check_format("the charter", charter.format, CHARTER_FORMAT)
        if charter.root_number != len(roots):
            raise UntrustedError(f"the charter is for root {charter.root_number}, not root {len(roots)}")
        if len({member.key for member in charter.members}) != len(charter.members):
            raise MalformedError("the charter lists one key twice")
        return cls(network, tuple(roots), charter, bundle)

    def advanced(self, bundle: Bundle) -> "Trust":
        """The newer of this and `bundle`. Raises if `bundle` is forged, or of another network or chain."""
        if bundle == self.bundle:
            return self
        if network_id(unverified_payload(bundle.roots[0])) != self.network:  # First, since it is the cheap check.
            raise UntrustedError("the charter is for another network")
        other = Trust.verified(bundle)
        if any(ours != theirs for ours, theirs in zip(self.roots, other.roots, strict=False)):
            raise UntrustedError("the chain of roots contradicts the one already trusted")
        return other if other.order > self.order else self

    @property
    def root(self) -> Root:
        return self.roots[-1]

    @property
    def order(self) -> tuple[int, int]:
        return self.root.number, self.charter.number

    @property
    def release_epoch(self) -> int:
        """The number of the root that brought in the current release key."""
        retired = [root.number for root in self.roots if root.release_key != self.root.release_key]
        return max(retired, default=0) + 1

    @cached_property
    def edges(self) -> tuple[Member, ...]:
        return tuple(member for member in self.charter.members if member.role == "edge")

    def member(self, key: bytes) -> Member | None:
        return self._members.get(key)

    @cached_property
    def _members(self) -> dict[bytes, Member]:
        return {member.key: member for member in self.charter.members}
