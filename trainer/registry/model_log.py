"""The model log, in SQLite. Each entry holds the model's whole state after it. Only transient ones are ever deleted.

The database's write lock is the registry's lock, so the trainer and any number of commands never share a number.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from peerloom.datavault.artifacts import Artifact
from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.migrations import migrate
from peerloom.netflow.base.wire import Bytes16, Message, check_format, decode, encode
from peerloom.node.models.version import Hash, Signature
from peerloom.node.releases.format import Release, Step
from peerloom.trainer.registry.rollout.comparison import Comparison
from peerloom.trainer.registry.rollout.state import ModelReleaseState

HISTORY_FORMAT = 1
BACKUPS_MAX = 64  # Large payloads of one model on the edges, beside those that its release lists. Two whole chains.

Action = Literal[
    "publish", "register", "promote", "rollback", "pin", "unpin", "schedule", "activate", "experiment", "re-sign"
]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    seq INTEGER PRIMARY KEY, id BLOB UNIQUE, model TEXT, version TEXT, source TEXT, withdrawn TEXT, body BLOB
);
CREATE INDEX IF NOT EXISTS entries_model ON entries (model, seq);
CREATE INDEX IF NOT EXISTS entries_version ON entries (model, version) WHERE version IS NOT NULL;
CREATE INDEX IF NOT EXISTS entries_source ON entries (model, source) WHERE source IS NOT NULL;
CREATE INDEX IF NOT EXISTS entries_withdrawn ON entries (model) WHERE withdrawn IS NOT NULL;
CREATE TABLE IF NOT EXISTS heads (model TEXT PRIMARY KEY, envelope BLOB, pushed BLOB);
CREATE TABLE IF NOT EXISTS snapshots (version TEXT PRIMARY KEY, step BLOB);
CREATE TABLE IF NOT EXISTS uploads (salt BLOB PRIMARY KEY, model TEXT, snapshot BLOB);
CREATE INDEX IF NOT EXISTS uploads_snapshots ON uploads (model) WHERE snapshot IS NOT NULL;
CREATE TABLE IF NOT EXISTS backups (seq INTEGER PRIMARY KEY, model TEXT, artifact BLOB UNIQUE);
CREATE TABLE IF NOT EXISTS dropped (salt BLOB PRIMARY KEY);
CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER);
"""


class VersionRecord(Message):
    """What is known of one version."""

    origin: Step  # The step that first made it.
    parent: Hash | None  # The stable version when it was published.
    source: Hash  # The candidate, which a lossy diff only approaches.
    signature: Signature
    parameters: int
    weight_bytes: int
    dataset_version: str
    settings: dict[str, Any]
    scores: dict[str, float]
    fidelity: dict[str, float]
    hint: float = 1.0  # For the search for the next diff.
    rival: Hash | None = None  # A version that played better, though not significantly, and is still the one to match.
    transient: bool = False  # One of a stream of versions, which is forgotten once it is old.

    @property
    def hash(self) -> str:
        return self.origin.target


class LogEntry(Message):
    id: Bytes16
    model: str
    at: float
    action: Action
    reason: str
    epoch: int
    number: int  # Of the release that states it.
    state: ModelReleaseState
    record: VersionRecord | None = None  # Of a version that this entry adds.
    withdrawn: Hash | None = None
    comparison: Comparison | None = None
    format: int = HISTORY_FORMAT

    @property
    def order(self) -> tuple[int, int]:
        return self.epoch, self.number

    def states(self, release: Release) -> bool:
        return (self.order, self.state.plan) == (release.order, release.plan)


class NewestRelease(NamedTuple):
    envelope: bytes  # The newest release.
    pushed: bytes | None  # The newest that an edge has taken.


def parse_entry(body: bytes) -> LogEntry:
    entry = decode(body, LogEntry)
    check_format("an entry of the model log", entry.format, HISTORY_FORMAT)
    return entry


class ModelLog:
    def __init__(self, path: Path, disk: Disk) -> None:
        self._path = path
        self._db = disk.database(path)
        self._turn = threading.RLock()
        migrate(self._db, f"the model log {path}", [_SCHEMA])

    def close(self) -> None:
        with self._turn:
            self._db.close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A transaction that locks out every other writer."""
        with self._turn:
            self._run("BEGIN IMMEDIATE")
            try:
                yield
                self._run("COMMIT")
            finally:
                if self._db.conn.in_transaction:
                    self._run("ROLLBACK")

    def append(self, entry: LogEntry) -> bool:
        """Returns False if the entry is here already."""
        version, source = (entry.record.hash, entry.record.source) if entry.record else (None, None)
        values = entry.id, entry.model, version, source, entry.withdrawn, encode(entry)
        for step in entry.state.snapshots:
            self._run("INSERT OR IGNORE INTO snapshots VALUES (?, ?)", step.target, encode(step))
        return bool(self._run("INSERT OR IGNORE INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING 1", *values))

    def forget(self, entry: LogEntry) -> list[Step]:
        """Delete the entry of a transient version. Returns the steps whose payloads nothing else uses."""
        assert entry.record is not None
        version = entry.record.hash
        self._run("DELETE FROM entries WHERE id = ?", entry.id)
        if any(self.find(model, version) for model in self.models()):
            return []
        snapshots = self._run("DELETE FROM snapshots WHERE version = ? RETURNING step", version)
        return [entry.record.origin, *(decode(step, Step) for (step,) in snapshots)]

    def has(self, entry: LogEntry) -> bool:
        return bool(self._run("SELECT 1 FROM entries WHERE id = ?", entry.id))

    def models(self) -> list[str]:
        # One index look-up for each model, however long the log is.
        query = """WITH RECURSIVE names(name) AS (SELECT min(model) FROM entries
            UNION ALL SELECT (SELECT min(model) FROM entries WHERE model > name) FROM names WHERE name IS NOT NULL)
            SELECT name FROM names WHERE name IS NOT NULL"""
        return [name for (name,) in self._run(query)]

    def entries(self, model: str) -> Iterator[LogEntry]:
        """Newest first, in pages that grow, so a caller that stops early pays for little more than it took."""
        query = "SELECT seq, body FROM entries WHERE model = ? AND seq < ? ORDER BY seq DESC LIMIT ?"
        before, page = 2**62, 1
        while rows := self._run(query, model, before, page):
            yield from (parse_entry(body) for _, body in rows)
            before, page = rows[-1][0], 4 * page

    def last(self, model: str) -> LogEntry | None:
        return next(self.entries(model), None)

    def newest(self, model: str) -> str:
        """The version that was added last."""
        if newest := next((entry.record.hash for entry in self.entries(model) if entry.record), None):
            return newest
        raise UsageError(f"{model!r} has no versions")

    def count(self, model: str) -> int:
        return int(self._run("SELECT count(*) FROM entries WHERE model = ?", model)[0][0])

    def after(self, seq: int) -> list[tuple[int, LogEntry]]:
        rows = self._run("SELECT seq, body FROM entries WHERE seq > ? ORDER BY seq", seq)
        return [(seq, parse_entry(body)) for seq, body in rows]

    def find(self, model: str, version: str) -> VersionRecord | None:
        """The record of this version, or of the version that was made from this candidate."""
        query = "SELECT body FROM entries WHERE model = ? AND {} = ? LIMIT 1"
        rows = self._run(query.format("version"), model, version) or self._run(query.format("source"), model, version)
        return parse_entry(rows[0][0]).record if rows else None

    def record(self, model: str, prefix: str) -> VersionRecord:
        """The record of the one version whose hash starts with `prefix`."""
        prefix = prefix.strip().lower()
        query = "SELECT body FROM entries WHERE model = ? AND version >= ? AND version < ? LIMIT 2"
        rows = self._run(query, model, prefix, prefix + "g") if len(prefix) >= 4 else []
        if len(rows) != 1:
            problem = "several versions that start with" if rows else "no version"
            raise UsageError(f"{model!r} has {problem} {prefix!r}; give 4 or more digits of a hash in `model log`")
        record = parse_entry(rows[0][0]).record
        assert record is not None
        return record

    def withdrawn(self, model: str) -> list[str]:
        query = "SELECT withdrawn FROM entries WHERE model = ? AND withdrawn IS NOT NULL"
        return [version for (version,) in self._run(query, model)]

    def snapshot(self, version: str) -> Step | None:
        rows = self._run("SELECT step FROM snapshots WHERE version = ?", version)
        return decode(rows[0][0], Step) if rows else None

    def heads(self) -> dict[str, NewestRelease]:
        return {model: NewestRelease(*rest) for model, *rest in self._run("SELECT * FROM heads ORDER BY model")}

    def set_head(self, model: str, envelope: bytes) -> None:
        self._run("INSERT INTO heads VALUES (?1, ?2, NULL) ON CONFLICT DO UPDATE SET envelope = ?2", model, envelope)

    def drop_head(self, model: str) -> None:
        """Forget the model's newest signed release, so that its state is signed again."""
        self._run("DELETE FROM heads WHERE model = ?", model)

    def set_pushed(self, model: str, envelope: bytes) -> None:
        query = "UPDATE heads SET pushed = ?2 WHERE model = ?1 AND (envelope = ?2 OR pushed IS NOT envelope)"
        self._run(query, model, envelope)

    def is_uploaded(self, artifact: Artifact) -> bool:
        return bool(self._run("SELECT 1 FROM uploads WHERE salt = ?", artifact.salt))

    def set_uploaded(self, model: str, step: Step) -> None:
        """Note how long the edges are to keep it.

        A version's first snapshot stays for good. Large diffs are backups, and so are the snapshots that they can be
        rebuilt from. A snapshot among small diffs, which all stay, is of use only while a release lists it.
        """
        artifact, origin = step.artifact, self.record(model, step.target).origin
        assert artifact is not None
        is_backup = origin.base is not None and origin.artifact is not None
        with self.locked():
            shortcut = encode(artifact) if step != origin and not is_backup else None
            self._run("INSERT OR IGNORE INTO uploads VALUES (?, ?, ?)", artifact.salt, model, shortcut)
            if is_backup:
                self._run("INSERT OR IGNORE INTO backups VALUES (NULL, ?, ?)", model, encode(artifact))

    def expendable(self, model: str) -> list[Artifact]:
        """What the edges need not keep, unless the release lists it."""
        rows = self._run("SELECT snapshot FROM uploads WHERE model = ? AND snapshot IS NOT NULL", model)
        rows += self._run(
            "SELECT artifact FROM backups WHERE model = ? ORDER BY seq DESC LIMIT -1 OFFSET ?", model, BACKUPS_MAX
        )
        return [decode(artifact, Artifact) for (artifact,) in rows]

    def is_dropped(self, step: Step) -> bool:
        """Whether the edges were ordered to delete this payload. They never take it again, so no release lists it."""
        return step.artifact is not None and bool(self._run("SELECT 1 FROM dropped WHERE salt = ?", step.artifact.salt))

    def set_dropped(self, artifact: Artifact) -> None:
        self._run("INSERT OR IGNORE INTO dropped VALUES (?)", artifact.salt)

    def forget_upload(self, artifact: Artifact) -> None:
        self._run("DELETE FROM backups WHERE artifact = ?", encode(artifact))
        self._run("DELETE FROM uploads WHERE salt = ?", artifact.salt)

    def counter(self, name: str) -> int:
        rows = self._run("SELECT value FROM counters WHERE name = ?", name)
        return int(rows[0][0]) if rows else 0

    def set_counter(self, name: str, value: int) -> None:
        self._run("INSERT OR REPLACE INTO counters VALUES (?, ?)", name, value)

    def _run(self, sql: str, *values: object) -> list[Any]:
        try:
            with self._turn:
                return list(self._db.conn.execute(sql, values))
        except sqlite3.OperationalError as error:
            raise StorageError(f"cannot use the model log {self._path}: {error}") from error
