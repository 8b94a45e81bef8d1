"""Brings a database to the format that this release reads. Every SQLite schema in Peerloom is made and changed here.

A database's format is its `user_version`: the number of migrations that it has had. A released migration is never
edited; a change of schema is a new one at the end of the list. All pending migrations run in one transaction, so
after a crash the database is whole in its old format, and of several processes that open it only one migrates.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from peerloom.netflow.base.errors import MalformedError

if TYPE_CHECKING:
    from sqlite_utils import Database

Migration = str | Callable[["Database"], object]  # An SQL script, or a function that changes only the database.


def migrate(db: "Database", what: str, migrations: Sequence[Migration]) -> int:
    """Apply the migrations that `db` has not had, and return the format that it was in: 0 if it is new.

    `what` names the database in the error for a format from a later release. Inside the caller's transaction, the
    migrations are committed with it.
    """
    if (found := _format(db, what, len(migrations))) == len(migrations):
        return found
    if not db.conn.in_transaction:
        db.execute("BEGIN IMMEDIATE")  # Another process may be migrating, so the format is read again under the lock.
        with db.conn:
            return migrate(db, what, migrations)
    for migration in migrations[found:]:
        if isinstance(migration, str):
            db.executescript(migration)  # Unlike sqlite3's own, it does not commit first.
        else:
            migration(db)
    db.execute(f"PRAGMA user_version = {len(migrations)}")
    return found


def _format(db: "Database", what: str, newest: int) -> int:
    found = int(db.execute("PRAGMA user_version").fetchone()[0])
    if not 0 <= found <= newest:
        raise MalformedError(f"{what} has format {found}, and this release of Peerloom reads formats up to {newest}")
    return found
