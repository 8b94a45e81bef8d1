"""A database that is only an index: when it is missing or corrupt, it is made again from the files beside it.

Threads take turns through a lock, and processes through SQLite's. Each use first checks that the file is still the
one that was opened, since two processes with different indexes would overwrite each other's blobs.
"""

import logging
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock

from peerloom.netflow.base.disk import Disk, is_damage
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.migrations import Migration, migrate

LIST_MAX = 1000  # Values in one statement's list.
_CACHE_KIB = 16 * 2**10  # CIDs and tags are random, so each blob touches pages of its own.

logger = logging.getLogger(__name__)


class StorageError(PeerloomError):
    """This machine's disk is full or failing. Nothing of the failed change was kept."""


class StoreIndex:
    SCHEMA: ClassVar[Sequence[str]] = ("CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID",)
    MIGRATIONS: ClassVar[Sequence[Migration]] = ()  # Those after SCHEMA, which is format 1.

    def __init__(self, folder: Path, disk: Disk) -> None:
        self.folder = folder
        self.disk = disk
        self.rebuilds = 0
        self._path = folder / "index.db"
        self._lock = threading.RLock()
        self._depth = 0
        self._inode: int | None = None
        self._closed = False
        with self.reading():
            pass

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            if self._depth:
                yield
                return
            if self._closed:
                raise StorageError(f"the vault in {self.folder} is closed")
            self._depth += 1
            try:
                if not self._is_current():
                    self._open()
                yield
            except (OSError, sqlite3.DatabaseError) as error:
                if isinstance(error, sqlite3.IntegrityError | sqlite3.ProgrammingError):
                    raise
                if is_damage(error):
                    self._discard()
                raise StorageError(f"cannot use the vault in {self.folder}: {error}") from error
            finally:
                self._depth -= 1

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction, durable when the outermost one ends."""
        with self.reading():
            if self.sql.in_transaction:
                yield
                return
            self.sql.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._before_commit()
                self.sql.execute("COMMIT")
            except BaseException:
                try:
                    self._before_rollback()
                finally:
                    self.sql.rollback()
                raise
            self._after_commit()

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.reading():
            return self.sql.execute(query, values).fetchall()

    def rows_among(self, query: str, among: Sequence[object], *values: object) -> list[Any]:
        """Run a statement whose `%s` stands for the list `among`, after its other values."""
        rows = []
        for start in range(0, len(among), LIST_MAX):
            part = among[start : start + LIST_MAX]
            rows += self.rows(query % ",".join("?" * len(part)), *values, *part)
        return rows

    def value(self, query: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        with self.reading():
            row = self.sql.execute(query, values).fetchone()
        return row and row[0]

    def change(self, statement: str, *values: object) -> int:
        """Run one statement, and return how many rows it changed."""
        with self.writing():
            return self.sql.execute(statement, values).rowcount

    def setting(self, name: str) -> Any:
        return self.value("SELECT value FROM settings WHERE name = ?", name)

    def set_setting(self, name: str, value: object) -> None:
        self.change("REPLACE INTO settings VALUES (?, ?)", name, value)

    def check_index(self) -> None:
        """Read the whole index, and rebuild it if any page is damaged."""
        with self._lock:
            try:
                if self.value("PRAGMA integrity_check(1)") != "ok":
                    self._discard()
            except StorageError:
                if self._inode is not None:
                    raise
            self.value("SELECT 1")

    def _is_current(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except FileNotFoundError:
            return False

    def _open(self) -> None:
        self._disconnect()
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "index.lock"):
            try:
                self._connect()
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
                self._discard()
                self._connect()

    def _connect(self) -> None:
        if not self._path.exists():
            for suffix in ("-wal", "-shm"):
                self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)
        database = self.disk.database(self._path)
        self.sql: sqlite3.Connection = database.conn
        self._inode = self._path.stat().st_ino
        try:
            self.sql.execute("PRAGMA temp_store = MEMORY")  # Or each long statement keeps its undo log in a file.
            self.sql.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            with self.writing():
                found = migrate(database, str(self._path), [";\n".join(self.SCHEMA), *self.MIGRATIONS])
                self._opened(fresh=not found)
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._inode is not None:
            self.sql.close()
            self._inode = None

    def _discard(self) -> None:
        logger.warning("%s is corrupt, and will be rebuilt from the blobs", self._path)
        self._disconnect()
        self._path.unlink(missing_ok=True)

    def _opened(self, fresh: bool) -> None:
        """Bring the index up to date with the files, inside a transaction."""

    def _before_commit(self) -> None: ...

    def _before_rollback(self) -> None: ...

    def _after_commit(self) -> None: ...
