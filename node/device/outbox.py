"""The device's database: sealed shards and erasure tokens on their way out, and how far the spool has been sealed.

Sealing is random, so a shard sealed twice would be stored twice. Ciphertext, cursor and open episodes are
therefore committed together. Every method blocks, and threads must take turns.
"""

import logging
import random
from collections import Counter
from pathlib import Path

from peerloom.netflow.charter import Trust
from peerloom.netflow.disk import Disk
from peerloom.netflow.errors import PeerloomError
from peerloom.netflow.wire import check_format, decode, encode
from peerloom.node.capture.records import Position, spool_folder
from peerloom.node.capture.wishes import Erasure
from peerloom.node.device.forgetting import plan_erasure
from peerloom.node.device.gathering import Changes, Gathering, OpenEpisode
from peerloom.node.device.reader import SpoolReader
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
    def __init__(self, home: Path, disk: Disk, rng: random.Random) -> None:
        folder = spool_folder(home)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.spool = SpoolReader(folder, disk)
        self._rng = rng
        self._db = disk.database(folder / DATABASE_NAME)
        with self._db.atomic():
            for statement in _TABLES:
                self._db.execute(statement)
            self._sealer = Sealer(self._db, rng)
        found, segment, offset = self._db.execute("SELECT * FROM progress").fetchone()
        check_format("the outbox", found, OUTBOX_FORMAT)
        self.cursor: Position = (segment, offset)
        rows = self._db.execute("SELECT slot, episode FROM open_episodes")
        self._opened = {slot: decode(episode, OpenEpisode) for slot, episode in rows}
        self._count()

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
            self.spool.release(self.cursor)
        if gathering.exhausted:
            self.spool.wipe(self.cursor)
        return counts

    def erase(self, erasure: Erasure) -> None:
        """Erase a player here, and queue the tokens that erase them everywhere else."""
        spans, changes = plan_erasure(erasure, self._opened, self.spool.records(self.cursor), self._rng)
        self.spool.release(self.cursor)
        self.spool.wipe(self.cursor)
        self.spool.blank(spans)
        with self._db.atomic():
            for player in list(self._sealer.players()) if erasure.player is None else [erasure.player]:
                self._db.execute("DELETE FROM shards WHERE player = ?", [player])
                tokens = [(token,) for token in self._sealer.forget(player)]
                self._db.conn.executemany("INSERT INTO tokens (token) VALUES (?)", tokens)
            self._store(changes)
        self._adopt(changes)
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log still holds what was deleted.

    def next_shards(self, count_max: int, bytes_max: int) -> dict[int, bytes]:
        """The oldest, by id."""
        shards = {}
        for number, shard in self._db.execute("SELECT id, shard FROM shards ORDER BY id LIMIT ?", [count_max]):
            shards[number] = shard
            bytes_max -= len(shard)
            if bytes_max <= 0:
                break
        return shards

    def remove_shards(self, ids: list[int]) -> None:
        with self._db.atomic():
            self._db.conn.executemany("DELETE FROM shards WHERE id = ?", [(number,) for number in ids])
        self._count()
        if not self.shards and self._db.execute("PRAGMA freelist_count").fetchone()[0] > _FREE_PAGES_MAX:
            self._db.execute("VACUUM")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def next_tokens(self, count_max: int) -> dict[int, bytes]:
        return dict(self._db.execute("SELECT id, token FROM tokens ORDER BY id LIMIT ?", [count_max]))

    def remove_tokens(self, last_id: int) -> None:
        with self._db.atomic():
            self._db.execute("DELETE FROM tokens WHERE id <= ?", [last_id])
        self._count()

    def close(self) -> None:
        self._db.close()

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
        self._count()

    def _count(self) -> None:
        query = "SELECT count(*), total(length(shard)), min(id), max(id) FROM shards"
        shards, size, oldest, newest = self._db.execute(query).fetchone()
        self.shards: int = shards
        self.bytes = int(size)
        self.oldest_id: int | None = oldest
        self.newest_id: int = newest or 0
        self.tokens: int = self._db.execute("SELECT count(*) FROM tokens").fetchone()[0]
