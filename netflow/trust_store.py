"""`network.json`, and the newest trust that a home has seen, which it keeps in a file of the same format."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.netflow.base.wire import Message, check_format
from peerloom.netflow.charter import Bundle, Trust

NETWORK_FILE_FORMAT = 1


class _NetworkFile(Message):
    format: int
    name: str  # For people. Programs use the signed copy.
    bundle: Bundle


def network_file_bytes(trust: Trust) -> bytes:
    document = _NetworkFile(NETWORK_FILE_FORMAT, trust.charter.name, trust.bundle)
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def read_network_file(path: Path) -> Trust:
    try:
        document = msgspec.json.decode(patiently(path.read_text, encoding="utf-8-sig"), type=_NetworkFile)
        check_format("it", document.format, NETWORK_FILE_FORMAT)
        return Trust.verified(document.bundle)
    except OSError as error:
        raise UsageError(f"cannot read the network file {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, PeerloomError) as error:
        raise UsageError(f"{path} is not a valid network file: {error}") from error


class TrustStore:
    """Holds `current`, the newest verified charter. An older one never replaces it."""

    def __init__(self, path: Path, disk: Disk, shipped: Trust | None = None) -> None:
        """Open the file at `path`. `shipped` starts a new one, and advances an older one."""
        self.path = path
        self._disk = disk
        self.listeners: list[Callable[[], None]] = []  # Called after each advance.
        if shipped is not None and not path.exists():
            disk.write(path, network_file_bytes(shipped))
        self.current = read_network_file(path)
        if shipped is not None:
            if shipped.network != self.current.network:
                raise UsageError(
                    f"{path.parent} belongs to another network ({self.current.charter.name!r}, "
                    f"id {self.current.network.hex()[:12]}); use a separate home for each network"
                )
            self.offer(shipped.bundle)

    def offer(self, bundle: Bundle, *, must_save: bool = True) -> bool:
        """Adopt `bundle` if it is newer. Raises UntrustedError or MalformedError if it is not genuine.

        Unless `must_save`, it is adopted even when the disk is full: a revocation cannot wait for space.
        """
        newest = self.current.advanced(bundle)
        if newest is self.current:
            return False
        # Another process of this home, such as `network invite`, may have written a newer one still.
        with contextlib.suppress(UsageError):  # A damaged file is replaced.
            newest = newest.advanced(read_network_file(self.path).bundle)
        with contextlib.suppress(*() if must_save else (OSError,)):
            self._disk.write(self.path, network_file_bytes(newest))
        self.current = newest
        for listener in list(self.listeners):
            listener()
        return True

    def reload(self) -> bool:
        """Adopt what another process has written to the file."""
        return self.offer(read_network_file(self.path).bundle, must_save=False)
