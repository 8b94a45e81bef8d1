"""A receipt is an edge's signed statement that some blobs are verified and synced there, or erased or retired.

One signature covers all the blobs that shared a sync.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from peerloom.datavault.exchange.methods import BATCH_BLOBS_MAX
from peerloom.netflow.base.cid import Cid
from peerloom.netflow.base.errors import UntrustedError
from peerloom.netflow.base.wire import Bytes32, Message, check_format, decode, encode
from peerloom.netflow.charter import Trust
from peerloom.netflow.signing import SigningKey, unverified_payload, verify

RECEIPT_FORMAT = 1


class Receipt(Message):
    edge: Bytes32
    cids: Annotated[tuple[Cid, ...], Meta(max_length=BATCH_BLOBS_MAX)]
    format: int = RECEIPT_FORMAT


def sign_receipt(key: SigningKey, trust: Trust, cids: Sequence[bytes]) -> bytes:
    return key.sign("receipt", trust.network, encode(Receipt(key.public, tuple(cids))))


def verify_receipt(signed: bytes, trust: Trust) -> Receipt:
    receipt = decode(unverified_payload(signed), Receipt)
    check_format("a receipt", receipt.format, RECEIPT_FORMAT)
    member = trust.member(receipt.edge)
    if member is None or member.role != "edge":
        raise UntrustedError("the receipt is not from an admitted edge")
    verify(receipt.edge, "receipt", trust.network, signed)
    return receipt
