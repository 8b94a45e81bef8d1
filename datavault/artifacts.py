"""Artifacts: public bytes of any size, such as a model's snapshot, held in chunks by every edge.

Each chunk is salted, so two artifacts never share one. Dropping an artifact is then final and harms no other.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from peerloom.datavault.exchange.blob import CHUNK_MARK
from peerloom.netflow.base.cid import Cid, cid_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Bytes16, Count, Message

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

CHUNK_BYTES = 2**20
CHUNKS_MAX = 4096
SALT_BYTES = 16


class Artifact(Message):
    chunks: Annotated[tuple[Cid, ...], Meta(max_length=CHUNKS_MAX)]
    size: Count
    salt: Bytes16


def cut_chunks(data: bytes, salt: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield CHUNK_MARK + salt + data[start : start + CHUNK_BYTES]


def artifact_of(data: bytes, salt: bytes) -> Artifact:
    """What `put_artifact` returns for this salt, so that it can be signed before it is sent."""
    return Artifact(tuple(map(cid_of, cut_chunks(data, salt))), len(data), salt)


async def fetch_chunk(peer: "Peer", cid: bytes) -> bytes:
    """One chunk from any edge, verified against its CID."""
    # Releases name artifacts, and reading a release must not load libp2p.
    from peerloom.datavault.client import edges_for
    from peerloom.netflow.blobs import fetch_blob

    return await fetch_blob(peer, cid, edges_for(peer))


async def fetch_artifact(peer: "Peer", artifact: Artifact) -> bytes:
    """The artifact's bytes, each chunk verified against its CID."""
    return await join_chunks(artifact, lambda cid: fetch_chunk(peer, cid))


async def join_chunks(artifact: Artifact, verified_chunk: Callable[[bytes], Awaitable[bytes]]) -> bytes:
    parts = []
    for cid in artifact.chunks:
        chunk = await verified_chunk(cid)
        if not chunk.startswith(CHUNK_MARK):
            raise MalformedError("the artifact names a blob that is not a chunk")
        parts.append(memoryview(chunk)[len(CHUNK_MARK) + SALT_BYTES :])
    if sum(map(len, parts)) != artifact.size:
        raise MalformedError(f"the artifact's chunks do not add up to {artifact.size} bytes")
    return b"".join(parts)
