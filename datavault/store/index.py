"""A database that is only an index: when it is missing or corrupt, it is made again from the files beside it.

Threads take turns through a lock, and processes through SQLite's. Each use first checks that the file is still the
one that was opened, since two processes with different indexes would overwrite each other's blobs.
"""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from peerloom.datavault.exchange.batches import batches
from peerloom.netflow.base.disk import Disk, is_damage
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.migrations import Migration, migrate

LIST_MAX = 1000  # Values in one statement's list.
_CACHE_KIB = 16 * 2**10  # CIDs and tags are random, so each blob touches pages of its own.

logger = logging.getLogger(__name__)


class StorageError(PeerloomError):
    """This machine's disk is full or failing. Nothing of the failed change was kept."""


class Participant(Protocol):
    """Files that change with the index's transactions, as in a two-phase commit."""

    def prepare(self) -> None: ...
    def abort(self) -> None: ...
    def committed(self) -> None: ...


class StoreIndex:
    def __init__(
        self, folder: Path, disk: Disk, migrations: Sequence[Migration], recover: Callable[[bool], None]
    ) -> None:
        """The database opens at its first use, and again whenever its file has been replaced.

        Each time, `recover(is_new)` brings it up to date with the files, in the transaction that migrates it.
        """
        self.folder = folder
        self.disk = disk
        self.participant: Participant  # Set by the BlobStore that is made on this index.
        self._migrations = migrations
        self._recover = recover
        self._path = folder / "index.db"
        self._lock = threading.RLock()
        self._depth = 0
        self._inode: int | None = None
        self._closed = False

    def open(self) -> None:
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
        with self._lock:
            if self._depth and self._sql.in_transaction:
                yield
                return
        with self.reading():
            self._sql.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.participant.prepare()
                self._sql.execute("COMMIT")
            except BaseException:
                try:
                    self.participant.abort()
                finally:
                    self._sql.rollback()
                raise
            self.participant.committed()

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.reading():
            return self._sql.execute(query, values).fetchall()

    def column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(query, *values)]

    @contextmanager
    def cursor(self, query: str) -> Iterator[sqlite3.Cursor]:
        with self.reading(), closing(self._sql.execute(query)) as rows:
            yield rows

    def rows_among(self, query: str, among: Sequence[object], *values: object) -> list[Any]:
        """Run a query whose `%s` stands for the list `among`, after its other values."""
        return [row for part in _in_parts(query, among, values) for row in self.rows(*part)]

    def found_among(self, query: str, among: Sequence[object], *values: object) -> set[Any]:
        """The first column of `rows_among`."""
        return {row[0] for row in self.rows_among(query, among, *values)}

    def value(self, query: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        with self.reading():
            row = self._sql.execute(query, values).fetchone()
        return row and row[0]

    def change(self, statement: str, *values: object) -> int:
        """Run one statement, and return how many rows it changed."""
        with self.writing():
            return self._sql.execute(statement, values).rowcount

    def change_among(self, statement: str, among: Sequence[object], *values: object) -> int:
        """As `change`, with a list as in `rows_among`."""
        if not among:
            return 0
        with self.writing():
            return sum(self._sql.execute(part[0], part[1:]).rowcount for part in _in_parts(statement, among, values))

    def change_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.writing():
            self._sql.executemany(statement, rows)

    def insert(self, into: str, rows: Iterable[Sequence[object]]) -> int:
        """Run `into VALUES ...`, and return the last rowid.

        Many rows share a statement, since a worker thread waits for the interpreter lock after each one.
        """
        last_id = 0
        with self.writing():
            for part in batches(rows, count=LIST_MAX):
                marks = ",".join([f"({','.join('?' * len(part[0]))})"] * len(part))
                values = [value for row in part for value in row]
                last_id = self._sql.execute(f"{into} VALUES {marks}", values).lastrowid or 0
        return last_id

    def setting(self, name: str) -> Any:
        return self.value("SELECT value FROM settings WHERE name = ?", name)

    def set_setting(self, name: str, value: object) -> None:
        self.change("REPLACE INTO settings VALUES (?, ?)", name, value)

    def check(self) -> None:
        """Read the whole index, and rebuild it if any page is damaged."""
        with self._lock:
            try:
                if self.value("PRAGMA integrity_check(1)") != "ok":
                    self._discard()
            except StorageError:
                if self._inode is not None:
                    raise
            self.open()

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
        self._sql: sqlite3.Connection = database.conn
        self._inode = self._path.stat().st_ino
        try:
            self._sql.execute("PRAGMA temp_store = MEMORY")  # Or each long statement keeps its undo log in a file.
            self._sql.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            with self.writing():
                self._recover(migrate(database, str(self._path), self._migrations) == 0)
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._inode is not None:
            self._sql.close()
            self._inode = None

    def _discard(self) -> None:
        logger.warning("%s is corrupt, and will be rebuilt from the blobs", self._path)
        self._disconnect()
        self._path.unlink(missing_ok=True)


def _in_parts(statement: str, among: Sequence[object], values: Sequence[object]) -> Iterator[tuple[Any, ...]]:
    """For each part of a long list: the statement with as many placeholders, and then its values."""
    for start in range(0, len(among), LIST_MAX):
        part = among[start : start + LIST_MAX]
        yield statement % ",".join("?" * len(part)), *values, *part
