"""Reading what is left of a damaged database."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path


def is_damage(error: BaseException) -> bool:
    """SQLite raises a subclass for a disk that is full or busy, which leaves the file sound."""
    return type(error) is sqlite3.DatabaseError


def salvage(damaged: Path, target: sqlite3.Connection, tables: Iterable[str]) -> set[str]:
    """Copy the rows that can still be read. Returns the tables that may have lost some."""
    partial = set()
    with closing(sqlite3.connect(damaged, timeout=60)) as source:
        for table in tables:
            for order in ("ASC", "DESC"):  # A scan stops at the first bad page, so another starts from the far end.
                try:
                    for row in source.execute(f"SELECT * FROM {table} ORDER BY rowid {order}"):
                        target.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
                    break
                except sqlite3.DatabaseError as error:
                    if error.sqlite_errorcode & 255 in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR):
                        raise
                    partial.add(table)
    return partial
