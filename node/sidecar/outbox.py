"""The device's database: sealed shards and erasure tokens on their way out, and how far the spool has been sealed.

Sealing is random, so a shard sealed twice would be stored twice. Ciphertext, cursor and open episodes are
therefore committed together. Every method blocks, and threads must take turns.
"""

import contextlib
import logging
import random
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import sqlite_utils

from peerloom.netflow.base.disk import Disk, is_damage
from peerloom.netflow.base.errors import MalformedError, PeerloomError
from peerloom.netflow.base.migrations import Migration, migrate
from peerloom.netflow.base.seams import HpkeSender
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Trust
from peerloom.node.sidecar.batch_builder import BatchBuilder, Changes
from peerloom.node.sidecar.forgetting import plan_erasure, start_of_run
from peerloom.node.sidecar.salvage import salvage, set_aside
from peerloom.node.sidecar.sealing.sealer import Sealer
from peerloom.node.sidecar.sealing.sequences import add_checksums
from peerloom.node.spool.erasure_key import DATABASE_NAME, KEY_NAME, TagSequence, load_key
from peerloom.node.spool.outside import OpenEpisode, player_of
from peerloom.node.spool.players import DEVICE_PLAYER
from peerloom.node.spool.privacy import ErasureRequest
from peerloom.node.spool.reader import START, SpoolReader, SpoolRecord
from peerloom.node.spool.records import BEGIN, Position, spool_folder

log = logging.getLogger(__name__)

_FREE_PAGES_MAX = 2048  # Past 8 MiB of free space, an empty outbox gives it back.

_FORMAT_1 = """
CREATE TABLE IF NOT EXISTS progress (format INTEGER NOT NULL, segment TEXT NOT NULL, offset INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS open_episodes (slot INTEGER PRIMARY KEY, episode BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS shards (id INTEGER PRIMARY KEY AUTOINCREMENT, player BLOB, shard BLOB);
CREATE INDEX IF NOT EXISTS shards_by_player ON shards (player);
CREATE TABLE IF NOT EXISTS tokens (id INTEGER PRIMARY KEY AUTOINCREMENT, token BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS sealing_players (player BLOB PRIMARY KEY, secret BLOB, shards INTEGER);
CREATE TABLE IF NOT EXISTS sealing_pseudonyms (key BLOB, made_at REAL);
INSERT INTO progress SELECT 1, '', 0 WHERE NOT EXISTS (SELECT * FROM progress);
"""


def _format_2(db: sqlite_utils.Database) -> None:
    add_checksums(db)
    # Erasures that have yet to ask the network for the shards of other copies of this home. A player is `idle`
    # if everyone is being erased, and they are not known to have played since their last erasure.
    db.execute("CREATE TABLE searches (player BLOB, request TEXT, idle INTEGER, PRIMARY KEY (player, request))")
    # Identifies this copy of the home, and where the spool that came with it ends. The offset is -1 once it has sealed.
    db.execute("CREATE TABLE copy (identity TEXT, segment TEXT, offset INTEGER)")
    db.execute("UPDATE progress SET format = 2")  # Peerloom 0.2 looks here, and then leaves the outbox alone.


MIGRATIONS: tuple[Migration, ...] = (_FORMAT_1, _format_2)


class Outbox:
    cursor: Position
    newest_id: int
    searching: bool  # Some erasure has yet to ask the network.

    def __init__(self, home: Path, disk: Disk, rng: random.Random, sender: HpkeSender | None = None) -> None:
        folder = spool_folder(home)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.spool = SpoolReader(folder, disk)
        self.rebuilt = False
        self._path, self._disk, self._rng = folder / DATABASE_NAME, disk, rng
        self._sender = sender
        self._key = load_key(home, disk, rng)
        self._inherited = START
        try:
            self._open()
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            self.rebuild()

    def begin_run(self, recording: bool) -> None:
        """Note which play may be older than an erasure that another copy of this home has made.

        That is all from before this run. If the home is known to have been copied before an earlier run, only the
        play that came with the copy is.
        """
        start = start_of_run(self.spool, self._path.parent, recording)
        key_file = (self._path.parent / KEY_NAME).stat()
        identity = f"{key_file.st_ino}/{key_file.st_ctime_ns}"  # The file never changes, and no copy keeps both.
        known, segment, offset = self._db.execute("SELECT * FROM copy").fetchone() or (None, "", -1)
        self._inherited = (segment, offset) if known == identity and offset >= 0 else start
        if known != identity:
            with self._db.atomic():
                self._db.execute("DELETE FROM copy")
                self._db.execute("INSERT INTO copy VALUES (?, ?, ?)", [identity, *(start if known else ("", -1))])

    def gather(self, bytes_max: int) -> BatchBuilder:
        builder = BatchBuilder(self._opened, self.cursor, self._rng)
        builder.take(self.spool.records(self.cursor), bytes_max)
        return builder

    def seal(self, builder: BatchBuilder, trust: Trust, now: float) -> Counter[str]:
        """Move what was gathered from the spool to the outbox. Returns what happened, by count."""
        counts = Counter(builder.faults)
        if builder.cursor != self.cursor:
            with self._db.atomic():
                for player, batch in builder.batches():
                    try:
                        shards = self._sealer.seal(batch, player, trust, now)
                    except PeerloomError as error:  # Kept, they would block all later play.
                        log.error("dropped %d samples that cannot be sealed: %s", batch.rows, error)
                        counts["samples_unsealable"] += batch.rows
                        continue
                    counts["samples_sealed"] += batch.rows
                    rows = [(player, shard) for shard in shards]
                    self._db.conn.executemany("INSERT INTO shards (player, shard) VALUES (?, ?)", rows)
                self._db.execute("UPDATE progress SET segment = ?, offset = ?", builder.cursor)
                self._store(builder.changes)
                if not builder.empty:
                    self._db.execute("UPDATE copy SET offset = -1 WHERE offset >= 0")
            self.cursor = builder.cursor
            self._adopt(builder.changes)
            self._recount(*self._totals("id > ?", self.newest_id))
            self.spool.release(self.cursor)
        if builder.exhausted:
            self.spool.wipe(self.cursor)
        return counts

    def erase(self, erasure: ErasureRequest, request: str = "") -> None:
        """Erase a player here, queue the tokens that this home knows of, and queue a search for any others."""
        changes, spooled = self._blank(erasure)
        sequences = self._sealer.sequences
        with self._db.atomic():
            for player in sorted(spooled):
                sequences.put(sequences.get(player))
            for player in sorted({DEVICE_PLAYER, *sequences.players()}) if erasure.player is None else [erasure.player]:
                self._queue(tokens := self._sealer.forget(player))
                idle = erasure.player is None and player != DEVICE_PLAYER and not tokens and player not in spooled
                self._db.execute("INSERT OR IGNORE INTO searches VALUES (?, ?, ?)", [player, request, idle])
            removed = self._remove("true") if erasure.player is None else self._remove("player = ?", erasure.player)
            self._store(changes)
        self._adopt(changes)
        self._recount(*removed)
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The log still holds what was deleted.

    def drop_inherited(self, player: bytes) -> None:
        """Another copy of this home has erased the player. Drop what may have been recorded before that."""
        changes, _ = self._blank(ErasureRequest(player, self._inherited))
        with self._db.atomic():
            self._store(changes)
        self._adopt(changes)

    def sequences(self, players: Iterable[bytes]) -> list[TagSequence]:
        return [self._sealer.sequences.get(player) for player in players]

    def next_searches(self, after: bytes, count_max: int) -> list[tuple[TagSequence, bool]]:
        """The players who are being erased, and whether each is idle."""
        query = "SELECT player, min(idle) FROM searches WHERE player > ? GROUP BY player ORDER BY player LIMIT ?"
        rows = self._db.execute(query, [after, count_max]).fetchall()
        return [(self._sealer.sequences.get(player), bool(idle)) for player, idle in rows]

    def advance(self, ends: dict[bytes, int], final: bool = False) -> list[str]:
        """Skip the tags that the network already has, and queue their tokens for players who are being erased.

        `final` ends those erasures. Returns the requests whose player neither this home nor the network knew.
        """
        sequences = self._sealer.sequences
        unmatched: list[str] = []
        with self._db.atomic():
            for player, end in ends.items():
                requests = dict(self._db.execute("SELECT request, idle FROM searches WHERE player = ?", [player]))
                if not end and not sequences.find(player):
                    unmatched += requests if final and player != DEVICE_PLAYER else []
                elif requests and (end > sequences.get(player).used or not all(requests.values())):
                    self._db.execute("UPDATE searches SET idle = 0 WHERE player = ?", [player])
                    # The token of one unused tag tells each other copy of the home of the erasure, when it next seals.
                    self._queue(sequences.skip_erasing(player, end + final))
                else:
                    sequences.skip(player, end)
                if final:
                    self._db.execute("DELETE FROM searches WHERE player = ?", [player])
        self._recount()
        return unmatched

    def next_shards(self, count_max: int, bytes_max: int) -> dict[int, bytes]:
        """The oldest shards, by id, up to either limit."""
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
        """Replace a damaged database by what can still be read of it."""
        self.close()
        salvage(self._path, lambda fresh, found: self._connect(fresh, max(1, found)), self._disk, self._rng)
        self._open()
        self.rebuilt = True

    def close(self) -> None:
        if hasattr(self, "_db"):
            self._db.close()

    def _connect(self, path: Path, format: int) -> sqlite_utils.Database:
        db = self._disk.database(path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(db.close)
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
            migrate(db, "the outbox", MIGRATIONS[:format])
            on_failure.pop_all()
        return db

    def _open(self) -> None:
        self._db = self._connect(self._path, len(MIGRATIONS))
        self._sealer = Sealer(self._db, self._rng, self._key, self._sender)
        with self._db.atomic():
            if not self._sealer.sequences.repair():
                set_aside(self._path, self._disk, self._rng)
        self.cursor = self._db.execute("SELECT segment, offset FROM progress").fetchone()
        self._opened: dict[int, OpenEpisode] = {}
        for slot, episode in self._db.execute("SELECT slot, episode FROM open_episodes"):
            with contextlib.suppress(MalformedError):  # Its later rows are then counted as orphaned.
                self._opened[slot] = decode(episode, OpenEpisode)
        self.shards = self.bytes = 0
        self._recount(*self._totals("true"))

    def _blank(self, erasure: ErasureRequest) -> tuple[Changes, set[bytes]]:
        """Erase from the spool. Returns the changes to the open episodes, and the players who had any play."""
        players: set[bytes | None] = {episode.begin.player for episode in self._opened.values()}

        def records() -> Iterator[SpoolRecord]:
            for record in self.spool.records(self.cursor):
                if record.kind == BEGIN:
                    players.add(player_of(record))
                yield record

        spans, changes = plan_erasure(erasure, self._opened, records(), self._rng)
        self.spool.release(self.cursor)
        self.spool.wipe(self.cursor)
        self.spool.blank(spans)
        return changes, {player for player in players if player and erasure.player in (None, player)}

    def _queue(self, tokens: Iterable[bytes]) -> None:
        self._db.conn.executemany("INSERT INTO tokens (token) VALUES (?)", [(token,) for token in tokens])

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
        # Last, since another thread that sees no search must see the tokens that it left.
        self.searching = self._db.execute("SELECT 1 FROM searches LIMIT 1").fetchone() is not None

    def _ids(self, table: str) -> tuple[int, int]:
        """The first and the last. With no rows, the first is the greater."""
        query = f"SELECT (SELECT min(id) FROM {table}), (SELECT max(id) FROM {table})"
        first, last = self._db.execute(query).fetchone()
        return first or 1, last or 0
