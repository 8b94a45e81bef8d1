"""The device's database: sealed shards and erasure tokens on their way out, and how far the spool has been sealed.

Sealing is random, so a shard sealed twice would be stored twice. Ciphertext, cursor and open episodes are
therefore committed together. Every method blocks, and threads must take turns.
"""

import contextlib
import logging
import random
import sqlite3
from collections import Counter
from pathlib import Path

import sqlite_utils

from peerloom.netflow.charter import Trust
from peerloom.netflow.disk import Disk, is_damage
from peerloom.netflow.errors import MalformedError, PeerloomError
from peerloom.netflow.wire import check_format, decode, encode
from peerloom.node.capture.spool.reader import SpoolReader
from peerloom.node.capture.spool.records import Position, spool_folder
from peerloom.node.capture.wishes import Erasure
from peerloom.node.device.forgetting import plan_erasure
from peerloom.node.device.gathering import Changes, Gathering, OpenEpisode
from peerloom.node.device.salvage import salvage
from peerloom.node.sealing.sealer import Sealer

log = logging.getLogger(__name__)

OUTBOX_FORMAT = 1
DATABASE_NAME = "outbox.db"
_FREE_PAGES_MAX = 2048  # Past 8 MiB of free space, an empty outbox gives it back.

_TABLES = (
    "CREATE TABLE IF NOT EXISTS progress (format INTEGER NOT NULL, segment TEXT NOT NULL, offset INTEGER NOT NULL)",
    "CREATE TABLE IF NOT EXISTS open_episodes (slot INTEGER PRIMARY KEY, episode BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS shards (id INTEGER PRIMARY KEY AUTOINCREMENT, player BLOB, shard BLOB)",
    "CREATE INDEX IF NOT EXISTS shards_by_player ON shards (player)",
    "CREATE TABLE IF NOT EXISTS tokens (id INTEGER PRIMARY KEY AUTOINCREMENT, token BLOB NOT NULL)",
    f"INSERT INTO progress SELECT {OUTBOX_FORMAT}, '', 0 WHERE NOT EXISTS (SELECT * FROM progress)",
)


class Outbox:
    cursor: Position
    newest_id: int

    def __init__(self, home: Path, disk: Disk, rng: random.Random) -> None:
        folder = spool_folder(home)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.spool = SpoolReader(folder, disk)
        self.rebuilt = False
        self._path, self._disk, self._rng = folder / DATABASE_NAME, disk, rng
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            self.rebuild()

    def gather(self, bytes_max: int) -> Gathering:
        gathering = Gathering(self._opened, self.cursor, self._rng)
        gathering.take(self.spool.records(self.cursor), bytes_max)
        return gathering

    def seal(self, gathering: Gathering, trust: Trust, now: float) -> Counter[str]:
        """Move what was gathered from the spool to the outbox. Returns what happened, by count."""
        counts = Counter(gathering.faults)
        if gathering.cursor != self.cursor:
            with self._db.atomic():
                for player, batch in gathering.batches():
                    try:
                        shards = self._sealer.seal(batch, player, trust, now)
                    except PeerloomError as error:  # Kept, they would block all later play.
                        log.error("dropped %d samples that cannot be sealed: %s", batch.rows, error)
                        counts["samples_unsealable"] += batch.rows
                        continue
                    counts["samples_sealed"] += batch.rows
                    rows = [(player, shard) for shard in shards]
                    self._db.conn.executemany("INSERT INTO shards (player, shard) VALUES (?, ?)", rows)
                self._db.execute("UPDATE progress SET segment = ?, offset = ?", gathering.cursor)
                self._store(gathering.changes)
            self.cursor = gathering.cursor
            self._adopt(gathering.changes)
            self._recount(*self._totals("id > ?", self.newest_id))
            self.spool.release(self.cursor)
        if gathering.exhausted:
            self.spool.wipe(self.cursor)
        return counts

    def erase(self, erasure: Erasure) -> bool:
        """Erase a player here, and queue the tokens that erase them everywhere else. False if there was nothing."""
        spans, changes = plan_erasure(erasure, self._opened, self.spool.records(self.cursor), self._rng)
        self.spool.release(self.cursor)
        self.spool.wipe(self.cursor)
        self.spool.blank(spans)
        with self._db.atomic():
            players = self._sealer.players() if erasure.player is None else [erasure.player]
            tokens = [(token,) for player in players for token in self._sealer.forget(player)]
            self._db.conn.executemany("INSERT INTO tokens (token) VALUES (?)", tokens)
            removed = self._remove("true") if erasure.player is None else self._remove("player = ?", erasure.player)
            self._store(changes)
        self._adopt(changes)
        self._recount(*removed)
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log still holds what was deleted.
        return bool(spans or changes or tokens)

    def next_shards(self, count_max: int, bytes_max: int) -> dict[int, bytes]:
        """The oldest, by id."""
        shards = {}
        for number, shard in self._db.execute("SELECT id, shard FROM shards ORDER BY id LIMIT ?", [count_max]):
            shards[number] = shard
            bytes_max -= len(shard)
            if bytes_max <= 0:
                break
        return shards

    def remove_shards(self, last_id: int) -> None:
        with self._db.atomic():
            removed = self._remove("id <= ?", last_id)
        self._recount(*removed)
        if not self.shards and self._db.execute("PRAGMA freelist_count").fetchone()[0] > _FREE_PAGES_MAX:
            self._db.execute("VACUUM")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def next_tokens(self, count_max: int) -> dict[int, bytes]:
        return dict(self._db.execute("SELECT id, token FROM tokens ORDER BY id LIMIT ?", [count_max]))

    def remove_tokens(self, last_id: int) -> None:
        with self._db.atomic():
            self._db.execute("DELETE FROM tokens WHERE id <= ?", [last_id])
        self._recount()

    def rebuild(self) -> None:
        """After damage."""
        self.close()
        salvage(self._path, lambda fresh: self._connect(fresh)[0], self._disk, self._rng)
        self.rebuilt = True
        self._open()

    def close(self) -> None:
        if hasattr(self, "_db"):
            self._db.close()

    def _connect(self, path: Path) -> tuple[sqlite_utils.Database, Sealer]:
        db = self._disk.database(path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(db.close)
            with db.atomic():
                for statement in _TABLES:
                    db.execute(statement)
                sealer = Sealer(db, self._rng)
            on_failure.pop_all()
        return db, sealer

    def _open(self) -> None:
        self._db, self._sealer = self._connect(self._path)
        if (verdict := self._db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)
        found, segment, offset = self._db.execute("SELECT * FROM progress").fetchone()
        check_format("the outbox", found, OUTBOX_FORMAT)
        self.cursor = (segment, offset)
        self._opened: dict[int, OpenEpisode] = {}
        for slot, episode in self._db.execute("SELECT slot, episode FROM open_episodes"):
            with contextlib.suppress(MalformedError):  # Its later rows are then counted as orphaned.
                self._opened[slot] = decode(episode, OpenEpisode)
        self.shards = self.bytes = 0
        self._recount(*self._totals("true"))

    def _store(self, changes: Changes) -> None:
        for slot, episode in changes.items():
            if episode is None:
                self._db.execute("DELETE FROM open_episodes WHERE slot = ?", [slot])
            else:
                self._db.execute("REPLACE INTO open_episodes VALUES (?, ?)", [slot, encode(episode)])

    def _adopt(self, changes: Changes) -> None:
        for slot, episode in changes.items():
            if episode is None:
                del self._opened[slot]
            else:
                self._opened[slot] = episode

    def _totals(self, where: str, *values: object) -> tuple[int, int]:
        """How many shards, and their bytes."""
        query = f"SELECT count(*), total(length(shard)) FROM shards WHERE {where}"
        shards, size = self._db.execute(query, values).fetchone()
        return shards, int(size)

    def _remove(self, where: str, *values: object) -> tuple[int, int]:
        """Delete shards, and return the change in the totals."""
        shards, size = self._totals(where, *values)
        self._db.execute(f"DELETE FROM shards WHERE {where}", values)
        return -shards, -size

    def _recount(self, more_shards: int = 0, more_bytes: int = 0) -> None:
        """Counting all rows afresh would make a long backlog quadratic."""
        self.shards += more_shards
        self.bytes += more_bytes
        self.oldest_id, self.newest_id = self._ids("shards")
        first, last = self._ids("tokens")
        self.tokens = last + 1 - first

    def _ids(self, table: str) -> tuple[int, int]:
        """The first and the last. With no rows, the first is the greater."""
        query = f"SELECT (SELECT min(id) FROM {table}), (SELECT max(id) FROM {table})"
        first, last = self._db.execute(query).fetchone()
        return first or 1, last or 0
