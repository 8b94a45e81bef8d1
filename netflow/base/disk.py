"""Every write that must survive a crash goes through a Disk, so that simnet can fill it or lose what was not synced."""

import contextlib
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from peerloom.netflow.base.errors import UsageError

if TYPE_CHECKING:
    import sqlite_utils

SQLITE_VERSION_MIN = (3, 35)  # The first with RETURNING.
IN_USE_WAIT_S = 2.0 if sys.platform == "win32" else 0.0  # As long as Go's tools wait.

P = ParamSpec("P")
T = TypeVar("T")


def patiently(action: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Replace, delete or read a file that another process may be using.

    Windows refuses to replace or delete a file that is open, and to open one that is being replaced. Our own readers
    and virus scanners let go within moments, so there the action is tried again for a while.
    """
    waited_s, pause_s = 0.0, 0.001
    while True:
        try:
            return action(*arguments, **options)
        except PermissionError:
            if waited_s >= IN_USE_WAIT_S:
                raise
        time.sleep(pause_s)
        waited_s, pause_s = waited_s + pause_s, min(2 * pause_s, 0.05)


def sync_descriptor(descriptor: int) -> None:
    """Wait until an open file's content is on the storage medium."""
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Some file systems, such as SMB shares, offer nothing stronger.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def is_damage(error: BaseException) -> bool:
    """Whether a database's file is corrupt. SQLite raises a subclass for a full or busy disk, which leaves it sound."""
    return type(error) is sqlite3.DatabaseError


class Disk:
    def write(self, path: Path, data: bytes | Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        """Replace a file whole: a reader sees the old bytes or the new. Only its owner can read it."""
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".part")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
            if durable:
                self.sync(Path(temporary))
            patiently(Path(temporary).replace, path)
        except BaseException:
            patiently(Path(temporary).unlink, missing_ok=True)
            raise
        if durable:
            self.sync(path.parent)

    def sync(self, path: Path) -> None:
        """Make a file's content, or a folder's list of names, survive a power cut."""
        folder = path.is_dir()
        if folder and os.name == "nt":
            return  # Windows cannot open a folder to sync it.
        descriptor = patiently(os.open, path, os.O_RDONLY if folder else os.O_RDWR)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)

    def database(self, path: Path) -> "sqlite_utils.Database":
        """Open a database that several processes may share. Threads must take turns with it. Commits are synced."""
        import sqlite_utils  # Too slow an import for the game's process, which opens no database.

        if sqlite3.sqlite_version_info < SQLITE_VERSION_MIN:
            needed = ".".join(map(str, SQLITE_VERSION_MIN))
            raise UsageError(
                f"Peerloom needs SQLite {needed} or later, and this Python has {sqlite3.sqlite_version}: "
                "upgrade the system's SQLite library, or use a Python that brings its own"
            )
        connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA fullfsync=ON")  # For macOS, as in `sync_descriptor`. Others ignore it.
        connection.execute("PRAGMA secure_delete=ON")  # Erased rows must not linger in free pages.
        return sqlite_utils.Database(connection, execute_plugins=False)

    def free_bytes(self, path: Path) -> int:
        return shutil.disk_usage(path).free
