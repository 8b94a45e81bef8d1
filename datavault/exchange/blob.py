"""A blob is immutable bytes of one kind, named by their CID."""

from enum import IntEnum
from typing import NamedTuple

from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.cid import cid_of

NO_TAG = bytes(32)
CHUNK_MARK = b"PLch\x01"  # How a chunk of an artifact starts. The last byte is the format.


class BlobKind(IntEnum):
    """Shards are spread over the edges. Every edge holds every chunk, record, order and token."""

    SHARD = 1
    CHUNK = 2  # Part of a public artifact.
    RECORD = 3  # Part of the studio's sealed history.
    ORDER = 4
    TOKEN = 5  # An erasure token that matched a shard. It stays as that shard's tombstone.
    NOTE = 6  # The CIDs that a token erased from the studio's mirror. It is never sent.


CONTENT = (BlobKind.SHARD, BlobKind.CHUNK)  # What tokens and orders can take away. The other kinds are metadata.


class Blob(NamedTuple):
    kind: BlobKind
    cid: bytes
    tag: bytes  # The erasure tag of a shard or token. For a record or order, the hash of what was signed.
    data: bytes


def token_blob(token: bytes) -> Blob:
    return Blob(BlobKind.TOKEN, cid_of(token), erasure_tag(token), token)
