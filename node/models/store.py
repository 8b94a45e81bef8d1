"""The models folder, which the sidecar writes and the game reads: rebuilt versions, and which of them to run.

A version is stored before an assignment names it. Its file is a length, a header, and the raw tensors, each aligned.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from peerloom.netflow.base import wire
from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models.version import Hash, TensorLayout, Version, raw_bytes

VERSION_FORMAT = 1
ASSIGNMENTS_FORMAT = 1
ASSIGNMENTS_FILE = "assignments"
_ALIGNMENT = 64


class Assignment(wire.Message):
    version: Hash
    release: int
    unit: bytes = b""  # This device's pseudonym in the running experiment, if there is one.
    earlier: tuple[Hash, ...] = ()  # The last good version for each older set of inputs, newest first.


class _Assignments(wire.Message):
    format: int
    models: dict[str, Assignment]


class _Header(wire.Message):
    format: int
    layout: TensorLayout
    probes: dict[str, bytes]
    ranges: dict[str, tuple[float, float]]


def write_assignments(folder: Path, disk: Disk, assignments: Mapping[str, Assignment]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    disk.write(folder / ASSIGNMENTS_FILE, wire.encode(_Assignments(ASSIGNMENTS_FORMAT, dict(assignments))))


def read_assignments(folder: Path) -> dict[str, Assignment]:
    """Empty where none were written. Raises MalformedError for a damaged file."""
    try:
        stored = wire.decode(patiently((folder / ASSIGNMENTS_FILE).read_bytes), _Assignments)
    except FileNotFoundError:
        return {}
    wire.check_format("the assignments file", stored.format, ASSIGNMENTS_FORMAT)
    return stored.models


def pack_version(version: Version) -> list[bytes | memoryview]:
    """The parts of its file."""
    header = wire.encode(_Header(VERSION_FORMAT, version.layout, dict(version.probes), dict(version.ranges)))
    parts: list[bytes | memoryview] = []
    for part in (memoryview(len(header).to_bytes(4, "little") + header), *map(raw_bytes, version.tensors.values())):
        parts += [part, bytes(-len(part) % _ALIGNMENT)]
    return parts


def unpack_version(data: bytes, name: str) -> Version:
    """`name` is what an error calls the data."""
    offset = 4 + int.from_bytes(data[:4], "little")
    header = wire.decode(memoryview(data)[4:offset], _Header)
    wire.check_format("the stored version", header.format, VERSION_FORMAT)
    header.layout.check()
    tensors = {}
    for spec in header.layout.tensors:
        start = offset + -offset % _ALIGNMENT
        offset = start + spec.size_bytes
        if offset > len(data):
            raise MalformedError(f"{name} is cut short")
        tensors[spec.name] = np.frombuffer(memoryview(data)[start:offset], spec.dtype).reshape(spec.shape)
    return Version(header.layout.graph, tensors, header.layout.signature, header.probes, header.ranges)


class VersionStore:
    def __init__(self, folder: Path, disk: Disk | None = None) -> None:
        self._folder = folder
        self._disk = disk or Disk()

    def put(self, version: Version) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._disk.write(self._path(version.hash), pack_version(version))

    def has(self, version_hash: str) -> bool:
        return self._path(version_hash).exists()

    def get(self, version_hash: str) -> Version:
        """Raises MalformedError if the version is missing, or no longer matches its hash."""
        try:
            data = patiently(self._path(version_hash).read_bytes)
        except FileNotFoundError:
            raise MalformedError(f"version {version_hash[:12]} is not in {self._folder}") from None
        version = unpack_version(data, f"the file of version {version_hash[:12]}")
        if version.hash != version_hash:
            raise MalformedError(f"the file of version {version_hash[:12]} does not match its hash")
        return version

    def prune(self, keep: Iterable[str]) -> None:
        """Delete every other version."""
        kept = set(keep)
        for path in sorted(self._folder.glob("*.version")):
            if path.stem not in kept:
                with contextlib.suppress(PermissionError):  # Windows, while the game reads it. The next prune will do.
                    path.unlink(missing_ok=True)

    def _path(self, version_hash: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", version_hash):
            raise MalformedError(f"{version_hash[:80]!r} is not a version hash")
        return self._folder / f"{version_hash}.version"
