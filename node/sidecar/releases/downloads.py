"""The chunks of large payloads, kept on disk until their version is stored, so that a download outlasts a restart."""

import contextlib
import functools
from pathlib import Path

from peerloom.datavault.artifacts import fetch_chunk
from peerloom.netflow.peer import Peer
from peerloom.node.releases.payload_store import PayloadStore


class ChunkCache:
    """A chunk that cannot be written or read back, as on a full disk, only costs its download."""

    def __init__(self, folder: Path, peer: Peer) -> None:
        self.store = PayloadStore(folder, peer.seams.disk, ".chunk")
        self._peer = peer

    async def get(self, cid: bytes) -> bytes:
        """The verified chunk, from the disk or else from an edge."""
        with contextlib.suppress(OSError):
            if (chunk := await self._peer.seams.offload(self.store.get, cid)) is not None:
                return chunk
        chunk = await fetch_chunk(self._peer, cid)
        with contextlib.suppress(OSError):
            await self._peer.seams.offload(functools.partial(self.store.put, chunk, durable=False))
        return chunk
