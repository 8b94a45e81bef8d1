"""For a process that does not own a home's outbox: whose play the home has, and asking for an erasure.

It only reads the spool and the outbox, so their owner may be sealing meanwhile.
"""

import contextlib
import random
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import Count, Message, decode
from peerloom.node.spool.erasure_key import DATABASE_NAME, read_sequences
from peerloom.node.spool.memory import DeviceMemory
from peerloom.node.spool.players import DEVICE_PLAYER, player_id
from peerloom.node.spool.privacy import ErasureRequest, PrivacyRequests
from peerloom.node.spool.reader import START, SpoolReader, SpoolRecord
from peerloom.node.spool.records import BEGIN, Begin, Position, spool_folder

_POLL_S = 0.1


class OpenEpisode(Message):
    """A row of the outbox's table of episodes that have not ended."""

    begin: Begin  # With the latest context.
    offset: Count = 0  # The rows sealed so far.


def player_of(record: SpoolRecord) -> bytes | None:
    try:
        return decode(record.payload, Begin).player
    except MalformedError:
        return None


def request_erasure(
    home: Path, player: str | None, timeout_s: float, take_over: Callable[[float], bool | None]
) -> bool:
    """Leave a request for the outbox's owner to carry out. True once the network has accepted it.

    `take_over` is called with the seconds that remain. It returns the result, or None to go on waiting.
    """
    if not spool_folder(home).exists():
        return True  # Nothing was ever recorded here.
    privacy = PrivacyRequests(home, Disk())
    privacy.ask_erasure(ErasureRequest(None if player is None else player_id(player), None), random.SystemRandom())
    deadline = time.monotonic() + timeout_s
    while (accepted := take_over(max(0.0, deadline - time.monotonic()))) is None:
        if erasures_accepted(home):
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return accepted


def erasures_accepted(home: Path) -> bool:
    """Whether every request so far has been carried out, here and on the network."""
    return not PrivacyRequests(home, Disk()).erasures() and not _tokens_wait(home)


def _tokens_wait(home: Path) -> bool:
    with (
        contextlib.suppress(sqlite3.DatabaseError),  # Its owner is making or rebuilding it.
        contextlib.closing(sqlite3.connect(spool_folder(home) / DATABASE_NAME, timeout=60)) as connection,
    ):
        return (
            connection.execute("SELECT 1 FROM tokens UNION ALL SELECT 1 FROM searches LIMIT 1").fetchone() is not None
        )
    return True


def knows_player(home: Path, player: str) -> bool:
    """Whether anything was recorded or remembered under this name, even if it is erased by now."""
    wanted = player_id(player)
    return _has_player(home, lambda found: found == wanted)


def has_named_players(home: Path) -> bool:
    return _has_player(home, lambda found: found not in (None, DEVICE_PLAYER))


def _has_player(home: Path, matches: Callable[[bytes | None], bool]) -> bool:
    if any(map(matches, DeviceMemory(home).players())):
        return True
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
