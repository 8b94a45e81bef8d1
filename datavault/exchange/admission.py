"""The one entrance for blobs that come from a peer."""

from peerloom.datavault.artifacts import CHUNK_MARK
from peerloom.datavault.exchange import signed
from peerloom.datavault.shard import read_header
from peerloom.datavault.store.blob import NO_TAG, Blob, Kind, token_blob
from peerloom.netflow.charter import Trust
from peerloom.netflow.cid import cid_of
from peerloom.netflow.errors import MalformedError

TOKEN_BYTES = 32


def shard_blob(data: bytes) -> Blob:
    return Blob(Kind.SHARD, cid_of(data), read_header(data).tag, data)


def admit(kind: Kind, data: bytes, trust: Trust, *, replaced_keys: bool = False) -> Blob:
    """Name and check `data`. Raises MalformedError or UntrustedError."""
    if kind == Kind.SHARD:
        return shard_blob(data)
    if kind in (Kind.ORDER, Kind.RECORD):
        return signed.verified(kind, data, trust, replaced_keys=replaced_keys)
    if kind == Kind.TOKEN and len(data) == TOKEN_BYTES:
        return token_blob(data)
    if kind == Kind.CHUNK and data.startswith(CHUNK_MARK):
        return Blob(kind, cid_of(data), NO_TAG, data)
    raise MalformedError(f"not a valid {kind.name.lower()}")
