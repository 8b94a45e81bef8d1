"""Payloads and their chunks on disk, one file for each, named by CID. Edges, devices and the registry all use it."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.disk import Disk


class PayloadStore:
    """Every method blocks. Other files may share the folder if their suffix differs."""

    def __init__(self, folder: Path, disk: Disk, suffix: str = ".bin") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._disk, self._suffix = folder, disk, suffix

    def put(self, data: bytes, *, durable: bool = True) -> bytes:
        """Returns the CID."""
        cid = cid_of(data)
        self._disk.write(self.path(cid), data, durable=durable)
        return cid

    def get(self, cid: bytes) -> bytes | None:
        """None if the file is missing or damaged."""
        try:
            data = self.path(cid).read_bytes()
        except FileNotFoundError:
            return None
        return data if cid_of(data) == cid else None

    def read_all(self) -> dict[bytes, bytes]:
        """Every undamaged payload, by CID."""
        found = ((path, cid_of(data := path.read_bytes()), data) for path in self._files())
        return {cid: data for path, cid, data in found if path == self.path(cid)}

    def discard(self, cids: Iterable[bytes]) -> None:
        _delete(map(self.path, cids))

    def prune(self, keep: Iterable[bytes]) -> None:
        """Delete every other payload."""
        kept = set(map(self.path, keep))
        _delete(path for path in self._files() if path not in kept)

    def path(self, cid: bytes) -> Path:
        return self._folder / f"{cid[4:].hex()}{self._suffix}"

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"*{self._suffix}"))


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # A later prune tries again.
            path.unlink()
