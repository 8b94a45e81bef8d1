"""Content identifiers: CIDv1, raw codec, SHA-256. They are 36 bytes in programs, and base32 text for people."""

import base64
import hashlib
from typing import Annotated

import msgspec

from peerloom.netflow.base.errors import MalformedError

_PREFIX = bytes([0x01, 0x55, 0x12, 0x20])

Cid = Annotated[bytes, msgspec.Meta(min_length=36, max_length=36)]


def cid_of(data: bytes | bytearray | memoryview) -> bytes:
    return _PREFIX + hashlib.sha256(data).digest()


def cid_text(cid: bytes) -> str:
    return "b" + base64.b32encode(cid).decode().rstrip("=").lower()


def parse_cid(text: str) -> bytes:
    try:
        cid = base64.b32decode(text[1:].upper() + "======")
    except ValueError:
        cid = b""
    if len(cid) != 36 or not cid.startswith(_PREFIX) or cid_text(cid) != text:
        raise MalformedError(f"{text[:80]!r} is not a CID")
    return cid


def check_cid(cid: bytes, data: bytes | bytearray | memoryview) -> None:
    if cid_of(data) != cid:
        raise MalformedError(f"the bytes do not match {cid_text(cid)}")
