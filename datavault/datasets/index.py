"""The catalog's database, and the changes of a shard's state. All of it can be rebuilt from the vault.

    absent       a dataset version names it, and the vault has not shown it yet
    waiting      it is in the vault, and has not been opened
    indexed      it has been judged; `working` says whether it is in the current dataset
    quarantined  it does not open, or breaks the schema
    erased, retired

Each entry into the current dataset and each exit from it takes the next `seq`, so a reader can follow both.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from peerloom.datavault.datasets.records import is_kept
from peerloom.netflow.base.migrations import migrate
from peerloom.netflow.base.wire import decode

if TYPE_CHECKING:
    from sqlite_utils import Database

_TABLES = """
CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID;
CREATE TABLE shards (
    id INTEGER PRIMARY KEY, cid BLOB UNIQUE, state TEXT, size INTEGER DEFAULT 0,
    stream TEXT, samples INTEGER DEFAULT 0, episodes INTEGER DEFAULT 0, cleaning BLOB,
    seq INTEGER UNIQUE, working INTEGER DEFAULT 0,
    named INTEGER DEFAULT 0,      -- some version holds it
    committed INTEGER DEFAULT 0,  -- the newest version holds it
    reason TEXT, detail TEXT, judged_with INTEGER,  -- of a quarantine
    logged INTEGER                -- where the log tells of its erasure or retirement
);
CREATE INDEX shards_by_state ON shards (state, judged_with);
CREATE INDEX shards_by_stream ON shards (stream, seq);
CREATE INDEX shards_new ON shards (id) WHERE working AND NOT committed;
CREATE INDEX shards_by_log ON shards (logged) WHERE state IN ('erased', 'retired');
CREATE INDEX shards_lost ON shards (id) WHERE committed AND state IN ('erased', 'retired');
CREATE TABLE pieces (  -- the segments of a cleaned shard
    shard INTEGER, number INTEGER, episode BLOB, start INTEGER, stop INTEGER, end TEXT, ending BLOB,
    PRIMARY KEY (shard, number)
) WITHOUT ROWID;
CREATE INDEX pieces_by_episode ON pieces (episode, stop, start, end);
CREATE TABLE openings (
    episode BLOB PRIMARY KEY, samples INTEGER, digest INTEGER, replay INTEGER
) WITHOUT ROWID;
CREATE INDEX openings_by_digest ON openings (digest, replay);
CREATE TABLE drops (shard INTEGER, reason TEXT, count INTEGER, PRIMARY KEY (shard, reason)) WITHOUT ROWID;
CREATE TABLE totals (
    stream TEXT PRIMARY KEY, shards INTEGER, samples INTEGER, episodes INTEGER, bytes INTEGER
) WITHOUT ROWID;
CREATE TABLE removals (seq INTEGER PRIMARY KEY, cid BLOB);
CREATE TABLE log (position INTEGER PRIMARY KEY, version INTEGER UNIQUE, id TEXT, name TEXT, summary BLOB);
CREATE INDEX log_by_name ON log (name);
CREATE INDEX log_by_id ON log (id);
CREATE TABLE spans (  -- a shard is in the versions from `since` up to, not including, `until`
    shard INTEGER, since INTEGER, until INTEGER, PRIMARY KEY (shard, since)
) WITHOUT ROWID;
CREATE INDEX spans_by_since ON spans (since);
CREATE INDEX spans_by_until ON spans (until) WHERE until IS NOT NULL;
CREATE TABLE trainings (
    version INTEGER, model TEXT, hash TEXT, PRIMARY KEY (version, model, hash)
) WITHOUT ROWID;
"""


def _add_kept_and_left_out(database: "Database") -> None:
    database.execute("ALTER TABLE log ADD COLUMN kept INTEGER DEFAULT 0")  # Retention leaves this version's shards.
    database.execute("CREATE INDEX log_kept ON log (version) WHERE kept")
    for number, name, summary in database.execute("SELECT version, name, summary FROM log WHERE version").fetchall():
        kept = is_kept(None, name != f"v{number}", decode(summary, dict)["message"])
        database.execute("UPDATE log SET kept = ? WHERE version = ?", (kept, number))
    database.execute("ALTER TABLE shards ADD COLUMN left_out INTEGER DEFAULT 0")  # By a rollback or an exclusion.
    database.execute("UPDATE shards SET left_out = 1 WHERE named AND NOT committed")
    database.execute("CREATE INDEX shards_left_out ON shards (id) WHERE committed AND left_out")


def held_by(version: int | None) -> str:
    """The condition under which the version with this number, or else the current dataset, holds a row of `shards`."""
    if version is None:
        return "working"
    return (
        f"EXISTS (SELECT 1 FROM spans WHERE spans.shard = shards.id AND since <= {version:d} "
        f"AND (until IS NULL OR until > {version:d}))"
    )


class CatalogIndex:
    """One connection. Its owner lets one thread use it at a time."""

    def __init__(self, database: "Database") -> None:
        self._database = database
        self.connection: sqlite3.Connection = database.conn
        self.execute = self.connection.execute

    def migrate(self, now: float) -> None:
        # Readers keep their place, so a rebuilt index must number its shards above all those of the old one.
        start = f"INSERT INTO marks VALUES ('seq', {int(now) * 100_000});"
        migrate(self._database, "the dataset index", [_TABLES + start, _add_kept_and_left_out])

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        with self.connection:
            yield

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.execute(sql, parameters).fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        """The first value of the first row, or None."""
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    def mark(self, name: str) -> int:
        return int(self.value("SELECT value FROM marks WHERE name = ?", name) or 0)

    def set_mark(self, name: str, value: int) -> None:
        self.execute("REPLACE INTO marks VALUES (?, ?)", (name, value))

    def shard(self, cid: bytes) -> tuple[int, str]:
        """The id and state of a shard, which is `absent` if it was unknown."""
        known = self.rows("SELECT id, state FROM shards WHERE cid = ?", cid)
        row = known or self.rows("INSERT INTO shards (cid, state) VALUES (?, 'absent') RETURNING id, state", cid)
        return row[0][0], row[0][1]

    def next_seq(self) -> int:
        seq = self.mark("seq") + 1
        self.set_mark("seq", seq)
        return seq

    def enter(self, shard: int) -> None:
        """Put a shard into the current dataset, if it is indexed, not left out and not there."""
        if self.value("SELECT state = 'indexed' AND NOT working AND NOT left_out FROM shards WHERE id = ?", shard):
            self.execute("UPDATE shards SET working = 1, seq = ? WHERE id = ?", (self.next_seq(), shard))
            self._count(shard, 1)

    def leave(self, shard: int) -> None:
        """Take a shard out of the current dataset, if it is there."""
        if self.execute("UPDATE shards SET working = 0 WHERE id = ? AND working", (shard,)).rowcount:
            self.execute("INSERT INTO removals SELECT ?, cid FROM shards WHERE id = ?", (self.next_seq(), shard))
            self._count(shard, -1)

    def unindex(self, shard: int, state: str) -> None:
        """Delete all that was learned from a shard's content, but its counts."""
        if state == "erased" and self.value("SELECT state = 'indexed' AND NOT working FROM shards WHERE id = ?", shard):
            # Whoever trains on an older version may hold it too.
            self.execute("INSERT INTO removals SELECT ?, cid FROM shards WHERE id = ?", (self.next_seq(), shard))
        self.leave(shard)
        self.execute("DELETE FROM openings WHERE episode IN (SELECT episode FROM pieces WHERE shard = ?)", (shard,))
        self.execute("DELETE FROM pieces WHERE shard = ?", (shard,))
        self.execute("DELETE FROM drops WHERE shard = ?", (shard,))
        self.execute("UPDATE shards SET state = ?, detail = NULL, judged_with = NULL WHERE id = ?", (state, shard))

    def _count(self, shard: int, sign: int) -> None:
        self.execute(
            "INSERT INTO totals SELECT stream, :sign, :sign * samples, :sign * episodes, :sign * size "
            "FROM shards WHERE id = :shard ON CONFLICT DO UPDATE SET shards = shards + :sign, "
            "samples = samples + excluded.samples, episodes = episodes + excluded.episodes, "
            "bytes = bytes + excluded.bytes",
            {"sign": sign, "shard": shard},
        )
