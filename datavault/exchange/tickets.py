"""Upload tickets, which a studio's login hands to its players.

A ticket has an upload allowance of its own, whatever address it comes from. It is ASCII text, and names no player.
"""

import base64
import binascii
import random

from peerloom.datavault.policy import policy_of
from peerloom.netflow.base.errors import MalformedError, UntrustedError
from peerloom.netflow.base.wire import Bytes16, Bytes32, Count, Message, check_format, decode, encode
from peerloom.netflow.charter import Trust
from peerloom.netflow.signing import SigningKey, unverified_payload, verify

TICKET_FORMAT = 1


class UploadTicket(Message):
    id: Bytes16
    issuer: Bytes32
    expires: Count  # Seconds since 1970, by the edge's clock.
    format: int = TICKET_FORMAT


def issue_ticket(key: SigningKey, network: bytes, expires: float, rng: random.Random | None = None) -> bytes:
    """`key` is the studio's member key, or one whose public half is among the policy's `ticket_keys`."""
    ticket = UploadTicket((rng or random.SystemRandom()).randbytes(16), key.public, int(expires))
    return base64.urlsafe_b64encode(key.sign("ticket", network, encode(ticket)))


def verify_ticket(text: bytes, trust: Trust, now: float) -> UploadTicket:
    try:
        signed = base64.urlsafe_b64decode(text.strip())
    except binascii.Error as error:
        raise MalformedError(f"the ticket is not base64: {error}") from error
    ticket = decode(unverified_payload(signed), UploadTicket)
    check_format("the ticket", ticket.format, TICKET_FORMAT)
    member = trust.member(ticket.issuer)
    is_studio = member is not None and member.role == "trainer"
    if not is_studio and ticket.issuer not in map(bytes.fromhex, policy_of(trust).ticket_keys):
        raise UntrustedError("the ticket's issuer is not one of this network's")
    verify(ticket.issuer, "ticket", trust.network, signed)
    if now > ticket.expires:
        raise UntrustedError("the ticket has expired")
    return ticket
