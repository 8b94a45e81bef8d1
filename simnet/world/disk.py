"""A disk that can fill up, and that loses in a power cut what was not synced.

Files are real, and nothing is really synced. A cut keeps a random part of whatever a file has gained since its last
sync, and may lose a file whose folder has not been synced since. A database keeps its commits and no more.
Not simulated: a deleted file that comes back, and unsynced overwriting in the middle of a file.
"""

import contextlib
import errno
import os
import random
import shutil
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

import sqlite_utils

from peerloom.netflow.base.disk import Disk

_FREE_BYTES = 10**11
_PAGES_MAX = 2**30


class SimDisk(Disk):
    def __init__(self) -> None:
        self.before_sync: Callable[[], None] = lambda: None
        self._full = 0
        self._synced: dict[Path, int] = {}  # How much of each file is safe.
        self._named: set[Path] = set()  # Files whose names are safe.
        self._databases: dict[Path, list[sqlite3.Connection]] = {}

    def write(self, path: Path, data: bytes | Iterable[bytes | memoryview], *, durable: bool = True) -> None:
        self._refuse_if_full(path)
        if durable:
            self.before_sync()
        super().write(path, data, durable=False)
        self._synced[path] = path.stat().st_size if durable else 0
        if durable:
            self.sync(path.parent)

    def sync(self, path: Path) -> None:
        self.before_sync()
        if path.is_dir():
            self._named.update(path.iterdir())
        elif (size := path.stat().st_size) != self._synced.get(path, 0):
            if size > self._synced.get(path, 0):
                self._refuse_if_full(path)
            self._synced[path] = size

    def database(self, path: Path) -> sqlite_utils.Database:
        database = super().database(path)
        database.conn.execute("PRAGMA synchronous=OFF")
        self._databases.setdefault(path, []).append(database.conn)
        self._cap(database.conn)
        return database

    def free_bytes(self, path: Path) -> int:
        return 0 if self._full else _FREE_BYTES

    def fill(self, full: bool) -> None:
        """Calls nest: the disk has room again when each `fill(True)` has had its `fill(False)`."""
        self._full += 1 if full else -1
        for connections in self._databases.values():
            for connection in connections:
                with contextlib.suppress(sqlite3.ProgrammingError):  # It has been closed.
                    self._cap(connection)

    def photograph(self, home: Path, image: Path, rng: random.Random | None) -> None:
        """Copy what would be found after the process died now, or with `rng` after the power did."""
        shutil.copytree(home, image, ignore=shutil.ignore_patterns("*-shm", "*.lock"))
        for copy in sorted(path for path in image.rglob("*") if path.is_file()):
            path = home / copy.relative_to(image)
            if rng is None or path.with_name(path.name.removesuffix("-wal")) in self._databases:
                continue
            size = copy.stat().st_size
            if path not in self._named and rng.random() < 0.5:
                copy.unlink()
            elif size > (safe := self._synced.get(path, 0)):
                os.truncate(copy, rng.randint(safe, size))

    def settle(self, home: Path) -> None:
        """Take all that is in `home` as safe, as it is after a boot."""
        self._named = set(home.rglob("*"))
        self._synced = {path: path.stat().st_size for path in self._named}

    def _cap(self, connection: sqlite3.Connection) -> None:
        connection.execute(f"PRAGMA max_page_count={1 if self._full else _PAGES_MAX}")  # Never below the pages in use.

    def _refuse_if_full(self, path: Path) -> None:
        if self._full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
