"""The chunks of large payloads, kept on disk until their version is stored, so that a download outlasts a restart."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from peerloom.datavault.artifacts import fetch_chunk
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.peer import Peer

_SUFFIX = ".chunk"


class ChunkCache:
    """A chunk that cannot be written or read back, as on a full disk, only costs its download."""

    def __init__(self, folder: Path, peer: Peer) -> None:
        self._folder, self._peer = folder, peer

    async def get(self, cid: bytes) -> bytes:
        """The verified chunk, from the disk or else from an edge."""
        chunk = await self._peer.seams.offload(self._read, cid)
        if chunk is None:
            chunk = await fetch_chunk(self._peer, cid)
            await self._peer.seams.offload(self._write, cid, chunk)
        return chunk

    def discard(self, cids: Iterable[bytes]) -> None:
        for cid in cids:
            with contextlib.suppress(OSError):
                self._path(cid).unlink()

    def prune(self, keep: Iterable[bytes]) -> None:
        """Delete every other chunk."""
        for path in sorted(set(self._folder.glob(f"*{_SUFFIX}")) - set(map(self._path, keep))):
            with contextlib.suppress(OSError):
                path.unlink()

    def _read(self, cid: bytes) -> bytes | None:
        try:
            chunk = self._path(cid).read_bytes()
        except OSError:
            return None
        return chunk if cid_of(chunk) == cid else None

    def _write(self, cid: bytes, chunk: bytes) -> None:
        with contextlib.suppress(OSError):
            self._peer.seams.disk.write(self._path(cid), chunk, durable=False)

    def _path(self, cid: bytes) -> Path:
        return self._folder / f"{cid.hex()}{_SUFFIX}"
