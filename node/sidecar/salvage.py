"""Replaces a damaged outbox by what can still be read of it. A crash on the way leaves the damaged one in place."""

import logging
import random
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import sqlite_utils

from peerloom.netflow.base.disk import Disk, is_damage, patiently
from peerloom.node.spool.records import SET_ASIDE_SUFFIX

log = logging.getLogger(__name__)

_SECRETS = {"sealing_players", "tokens", "searches"}
_PASSING = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR)


def salvage(path: Path, create: Callable[[Path, int], sqlite_utils.Database], disk: Disk, rng: random.Random) -> None:
    """`create` makes an empty outbox of a format. The damaged one is set aside if erasure secrets could not be read."""
    fresh = path.with_suffix(".new")
    patiently(fresh.unlink, missing_ok=True)
    with (
        closing(sqlite3.connect(path, timeout=60)) as source,
        closing(create(fresh, _format(source))) as db,
        db.atomic(),
    ):
        tables = set(db.table_names()) - {"sqlite_sequence"}
        partial = {table for table in sorted(tables) if not _copy(source, db.conn, table)}
        db.execute("DELETE FROM progress WHERE rowid < (SELECT max(rowid) FROM progress)")
        if "progress" in partial:  # Their offsets belong to the cursor.
            db.execute("DELETE FROM open_episodes")
        # Once sent, these could never be erased.
        db.execute("DELETE FROM shards WHERE player NOT IN (SELECT player FROM sealing_players)")
    if partial & _SECRETS:
        set_aside(path, disk, rng)
    for suffix in ("-wal", "-shm"):
        patiently(path.with_name(path.name + suffix).unlink, missing_ok=True)
    patiently(fresh.replace, path)
    disk.sync(path.parent)
    log.error("the outbox was damaged and is rebuilt; tables that lost rows: %s", sorted(partial))


def set_aside(path: Path, disk: Disk, rng: random.Random) -> None:
    """Keep a copy of an outbox that has lost secrets. While it is there, `forget` reports the loss."""
    disk.write(path.with_name(f"outbox-{rng.randbytes(4).hex()}{SET_ASIDE_SUFFIX}"), path.read_bytes())


def _format(source: sqlite3.Connection) -> int:
    try:
        return int(source.execute("PRAGMA user_version").fetchone()[0])
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        return 0


def _copy(source: sqlite3.Connection, target: sqlite3.Connection, table: str) -> bool:
    """False if rows may be missing."""
    whole = True
    for order in ("ASC", "DESC"):  # A scan stops at the first bad page, so another starts from the far end.
        try:
            for row in source.execute(f"SELECT * FROM {table} ORDER BY rowid {order}"):
                if None in row:  # How zeros read.
                    whole = False
                else:
                    target.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
            return whole
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 255 in _PASSING:
                raise
            whole = False
    return False
