"""What the studio signs for the vault: orders, and the sealed records of its history.

Only the current release key counts. After a rotation the studio signs its records and standing orders again, so what
it really said stays valid, and whatever a thief signs with the old key does not. A record keeps its body's hash.

A store keeps one record for each tag. A record in a slot has that slot's tag, so it replaces the one before it.
"""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta

from peerloom.datavault.exchange.blob import Blob, BlobKind
from peerloom.netflow.base.cid import Cid, cid_of
from peerloom.netflow.base.errors import UntrustedError, UsageError
from peerloom.netflow.base.wire import Bytes32, Count, Message, check_format, decode, encode
from peerloom.netflow.charter import Trust
from peerloom.netflow.signing import SigningKey, unverified_payload, verify

SIGNED_FORMAT = 1
ORDER_BLOBS_MAX = 10_000

_PURPOSES = {BlobKind.ORDER: "vault order", BlobKind.RECORD: "vault record"}

Action = Literal["archive", "retire", "drop", "restore"]  # All but the last take blobs off the edges.
Slot = tuple[Count, Count]  # Which slot, and the record's number in it.


class SignedBlob(Message):
    epoch: Count  # The number of the root that brought in the signing key.
    body: bytes
    format: int = SIGNED_FORMAT
    slot: Slot | None = None

    @property
    def tag(self) -> bytes:
        return hashlib.sha256(b"peerloom/1/slot %d" % self.slot[0] if self.slot else self.body).digest()

    @property
    def order(self) -> tuple[int, int]:
        """Of the records with one tag, the highest is kept."""
        return self.epoch, self.slot[1] if self.slot else 0


class VaultOrder(Message):
    """Of the orders that name a blob, the one with the highest epoch and number holds."""

    number: Count
    action: Action
    blobs: Annotated[tuple[tuple[Cid, Bytes32], ...], Meta(max_length=ORDER_BLOBS_MAX)]  # CID and erasure tag.


def sign(kind: BlobKind, body: bytes, key: SigningKey, trust: Trust, slot: Slot | None = None) -> Blob:
    if key.public != trust.root.release_key:
        raise UsageError("this home's release key is not the network's current one; restore the newest key backup")
    signed = SignedBlob(trust.release_epoch, body, slot=slot)
    data = key.sign(_PURPOSES[kind], trust.network, encode(signed))
    return Blob(kind, cid_of(data), signed.tag, data)


def opened(data: bytes) -> SignedBlob:
    """The content of an envelope that was verified when it was stored."""
    signed = decode(unverified_payload(data), SignedBlob)
    check_format("a vault order or record", signed.format, SIGNED_FORMAT)
    return signed


def verified(kind: BlobKind, data: bytes, trust: Trust, *, replaced_keys: bool = False) -> Blob:
    signed = opened(data)
    oldest = 1 if replaced_keys else trust.release_epoch
    if not oldest <= signed.epoch <= trust.release_epoch:
        raise UntrustedError(f"the {_PURPOSES[kind]} is not signed by the current release key")
    verify(trust.roots[signed.epoch - 1].release_key, _PURPOSES[kind], trust.network, data)
    if kind == BlobKind.ORDER:
        decode(signed.body, VaultOrder)
    return Blob(kind, cid_of(data), signed.tag, data)
