"""Whose play a home has recorded. It only reads, so another process may be sealing meanwhile."""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import decode
from peerloom.node.sidecar.batch_builder import OpenEpisode
from peerloom.node.sidecar.forgetting import player_of
from peerloom.node.spool.erasure_key import DATABASE_NAME, read_sequences
from peerloom.node.spool.players import DEVICE_PLAYER, player_id
from peerloom.node.spool.reader import START, SpoolReader
from peerloom.node.spool.records import BEGIN, Position, spool_folder


def knows_player(home: Path, player: str) -> bool:
    """Whether anything was recorded under this name, even if it is erased by now."""
    wanted = player_id(player)
    return _has_player(home, lambda found: found == wanted)


def has_named_players(home: Path) -> bool:
    return _has_player(home, lambda found: found not in (None, DEVICE_PLAYER))


def _has_player(home: Path, matches: Callable[[bytes | None], bool]) -> bool:
    spool, scanned = SpoolReader(spool_folder(home), Disk()), None
    while True:
        try:
            cursor, players = _sealed(home)
        except (sqlite3.DatabaseError, MalformedError):
            return True  # Nothing can be ruled out until the outbox is rebuilt.
        if any(map(matches, players)):
            return True
        if cursor == scanned:
            return False
        if any(record.kind == BEGIN and matches(player_of(record)) for record in spool.records(cursor)):
            return True
        scanned = cursor


def _sealed(home: Path) -> tuple[Position, set[bytes]]:
    """How far the spool is sealed, and whose play lies before that."""
    database = spool_folder(home) / DATABASE_NAME
    if not database.exists():
        return START, set()
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'progress'").fetchone():
            return START, set()  # Its first owner is making it.
        cursor = connection.execute("SELECT segment, offset FROM progress").fetchone()
        opened = connection.execute("SELECT episode FROM open_episodes")
        players = {decode(episode, OpenEpisode).begin.player for (episode,) in opened}
    return cursor, players | {sequence.player for sequence in read_sequences(home)}
