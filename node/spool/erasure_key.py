"""A home's erasure key, and the players' secrets that come from it.

The key never changes, so a copy of the home from any day derives the same secret for a player, even for one whom
it has not met yet. The game's process may import this file.
"""

import contextlib
import hmac
import logging
import random
import sqlite3
from pathlib import Path

from xxhash import xxh3_64_digest

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.wire import Count, Message, decode, encode
from peerloom.node.spool.erasure_codes import SECRET_BYTES, code_of
from peerloom.node.spool.players import player_id
from peerloom.node.spool.records import spool_folder

log = logging.getLogger(__name__)

KEY_NAME = "erasure.key"
DATABASE_NAME = "outbox.db"
_CHECKSUM_BYTES = 8


class TagSequence(Message, array_like=True):
    """What a home knows of one player's erasure tags. Another copy of the home may have counted further."""

    player: bytes
    secret: bytes
    used: Count = 0  # The counter of the next tag.
    erased: Count = 0  # The tokens below this counter have been shown, or are queued.


def protect(data: bytes) -> bytes:
    """Two copies, each with a checksum."""
    return (data + xxh3_64_digest(data)) * 2


def recover(stored: object) -> bytes | None:
    """What `protect` was given, unless both copies are damaged."""
    if isinstance(stored, bytes):
        for copy in (stored[: len(stored) // 2], stored[len(stored) // 2 :]):
            if xxh3_64_digest(copy[:-_CHECKSUM_BYTES]) == copy[-_CHECKSUM_BYTES:]:
                return copy[:-_CHECKSUM_BYTES]
    return None


def pack_sequence(sequence: TagSequence) -> bytes:
    return protect(encode(sequence))


def unpack_sequence(stored: object) -> TagSequence | None:
    data = recover(stored)
    return None if data is None else decode(data, TagSequence)


def derive_secret(key: bytes, player: bytes) -> bytes:
    return hmac.digest(key, b"peerloom/1/erasure secret\0" + player, "sha256")[:SECRET_BYTES]


def load_key(home: Path, disk: Disk, rng: random.Random) -> bytes:
    """The home's key, which is made or mended if need be."""
    path = spool_folder(home) / KEY_NAME
    stored = _read(path)
    if (key := recover(stored)) and protect(key) == stored:
        return key
    import filelock  # Too slow an import for every start of a game.

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):  # The game and its sidecar must not each make one.
        stored = _read(path)
        key = recover(stored) or rng.randbytes(32)
        if protect(key) != stored:
            if stored is not None:
                log.error("%s was damaged, and is %s", path, "mended" if recover(stored) else "replaced")
            disk.write(path, protect(key))
    return key


def erasure_code(home: Path, player: str | None) -> str:
    """The code with which the studio can erase a player's past and future play in this home. Raises OSError."""
    who = player_id(player)
    try:
        known = read_sequences(home, who)
    except sqlite3.DatabaseError as error:
        raise OSError(f"cannot read the erasure secrets in {home}: {error}") from error
    return code_of(known[0].secret if known else derive_secret(load_key(home, Disk(), random.SystemRandom()), who))


def read_sequences(home: Path, player: bytes | None = None) -> list[TagSequence]:
    """One player's or everyone's, for a process that does not own the outbox. It may not be migrated yet."""
    path = spool_folder(home) / DATABASE_NAME
    if not path.exists():
        return []
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'sealing_players'").fetchone():
            return []  # Its first owner is making it.
        where, values = ("true", []) if player is None else ("player = ?", [player])
        rows = connection.execute(f"SELECT * FROM sealing_players WHERE {where}", values).fetchall()
    found = (TagSequence(*row) if len(row) == 3 else unpack_sequence(row[1]) for row in rows)
    return [sequence for sequence in found if sequence]


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
