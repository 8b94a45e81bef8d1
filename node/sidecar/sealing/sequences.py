"""Each player's erasure secret, and how many of its tags are used. Nothing here commits.

A player keeps one secret for good, also after an erasure: a new one would be unknown to an older copy of the home.
"""

import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from peerloom.datavault.tokens import erasure_token
from peerloom.node.spool.erasure_key import TagSequence, derive_secret, pack_sequence, unpack_sequence

if TYPE_CHECKING:
    import sqlite_utils

log = logging.getLogger(__name__)

_TABLE = "CREATE TABLE IF NOT EXISTS sealing_players (player BLOB PRIMARY KEY, sequence BLOB)"


def add_checksums(db: "sqlite_utils.Database") -> None:
    """The migration from a table of bare secrets and counts. Those secrets stay in use."""
    rows = []
    for player, secret, used in db.execute("SELECT player, secret, shards FROM sealing_players").fetchall():
        sound = isinstance(player, bytes) and isinstance(secret, bytes) and isinstance(used, int) and used >= 0
        rows.append((player, pack_sequence(TagSequence(player, secret, used)) if sound else b""))  # For `repair`.
    db.execute("DROP TABLE sealing_players")
    db.execute(_TABLE)
    db.conn.executemany("INSERT INTO sealing_players VALUES (?, ?)", rows)


class TagSequences:
    def __init__(self, db: "sqlite_utils.Database", key: bytes) -> None:
        self._db, self._key = db, key
        db.execute(_TABLE)

    def find(self, player: bytes) -> TagSequence | None:
        row = self._db.execute("SELECT sequence FROM sealing_players WHERE player = ?", [player]).fetchone()
        return unpack_sequence(row[0]) if row else None

    def get(self, player: bytes) -> TagSequence:
        return self.find(player) or TagSequence(player, derive_secret(self._key, player))

    def put(self, sequence: TagSequence) -> None:
        self._db.execute("REPLACE INTO sealing_players VALUES (?, ?)", [sequence.player, pack_sequence(sequence)])

    def players(self) -> list[bytes]:
        return [player for (player,) in self._db.execute("SELECT player FROM sealing_players ORDER BY player")]

    def forget(self, player: bytes) -> list[bytes]:
        """The tokens of the player's tags that are known to be used, and that no earlier erasure took."""
        if (sequence := self.find(player)) is None:
            return []
        self.put(replace(sequence, erased=sequence.used))
        return _tokens(sequence.secret, sequence.erased, sequence.used)

    def skip(self, player: bytes, end: int) -> None:
        """Another copy of the home has used the tags before `end`."""
        self.put(replace(self.get(player), used=end))

    def skip_erasing(self, player: bytes, end: int) -> list[bytes]:
        """As `skip`, and return the tokens of the tags that it passes."""
        sequence = self.get(player)
        self.put(replace(sequence, used=end, erased=end if sequence.erased == sequence.used else sequence.erased))
        return _tokens(sequence.secret, sequence.used, end)

    def repair(self) -> bool:
        """Rewrite each damaged row from its sound half. False if one had none, and is dropped."""
        whole = True
        for rowid, player, stored in self._db.execute("SELECT rowid, * FROM sealing_players").fetchall():
            sequence = unpack_sequence(stored)
            if sequence is None or (player, stored) != (sequence.player, pack_sequence(sequence)):
                log.error("an erasure secret was damaged, and is %s", "mended" if sequence else "lost")
                self._db.execute("DELETE FROM sealing_players WHERE rowid = ?", [rowid])
                if sequence is None:
                    whole = False
                else:
                    self.put(sequence)
        return whole


def _tokens(secret: bytes, start: int, stop: int) -> list[bytes]:
    return [erasure_token(secret, counter) for counter in range(start, stop)]
