"""Checks a blob that comes from a peer. Nothing from the network is stored without passing `admit`."""

from peerloom.datavault.exchange import signed
from peerloom.datavault.exchange.blob import CHUNK_MARK, NO_TAG, Blob, BlobKind, token_blob
from peerloom.datavault.shard import read_header
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.charter import Trust

TOKEN_BYTES = 32


def shard_blob(data: bytes) -> Blob:
    return Blob(BlobKind.SHARD, cid_of(data), read_header(data).tag, data)


def admit(kind: BlobKind, data: bytes, trust: Trust, *, replaced_keys: bool = False) -> Blob:
    """Name and check `data`. Raises MalformedError or UntrustedError."""
    if kind == BlobKind.SHARD:
        return shard_blob(data)
    if kind in (BlobKind.ORDER, BlobKind.RECORD):
        return signed.verified(kind, data, trust, replaced_keys=replaced_keys)
    if kind == BlobKind.TOKEN and len(data) == TOKEN_BYTES:
        return token_blob(data)
    if kind == BlobKind.CHUNK and data.startswith(CHUNK_MARK):
        return Blob(kind, cid_of(data), NO_TAG, data)
    raise MalformedError(f"not a valid {kind.name.lower()}")
