"""Seals one player's samples into shards, and keeps the secrets that can erase them.

The Sealer never commits. Its caller commits each shard together with the counter that tagged it, so that after
a crash no tag is used twice and no token is unknown.
"""

import random
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from peerloom.datavault.batch import Batch, Cut
from peerloom.datavault.shard import SHARD_RAW_BYTES, ShardTooLargeError, seal_shard
from peerloom.datavault.tokens import erasure_tag, erasure_token
from peerloom.netflow.base.seams import HpkeSender
from peerloom.netflow.charter import Trust
from peerloom.node.sidecar.sealing.anonymize import anonymize
from peerloom.node.sidecar.sealing.sequences import TagSequences
from peerloom.node.spool.players import DEVICE_PLAYER

if TYPE_CHECKING:
    import sqlite_utils

PSEUDONYM_KEY_LIFE_S = 30 * 86_400


def _halves(batch: Batch) -> list[Batch]:
    """Smaller batches with the same content. The smallest is one row, or one ending."""
    segments = batch.segments
    if len(segments) > 1:
        cuts = [Cut(number, 0, segment.rows, True) for number, segment in enumerate(segments)]
        return [batch.select(cuts[: len(cuts) // 2]), batch.select(cuts[len(cuts) // 2 :])]
    middle = (batch.rows + 1) // 2
    assert middle, "the schema's limits let any one ending fit a shard"
    return [batch.select([Cut(0, 0, middle, False)]), batch.select([Cut(0, middle, batch.rows, True)])]


class Sealer:
    def __init__(
        self,
        db: "sqlite_utils.Database",
        rng: random.Random,
        key: bytes | None = None,
        sender: HpkeSender | None = None,
    ) -> None:
        """`key` is the home's erasure key. Without one, players' secrets are in `db` alone."""
        self.sequences = TagSequences(db, key or rng.randbytes(32))
        self._db = db
        self._rng = rng
        self._sender = sender
        db.execute("CREATE TABLE IF NOT EXISTS sealing_pseudonyms (key BLOB, made_at REAL)")

    def seal(self, batch: Batch, player: bytes, trust: Trust, now: float) -> list[bytes]:
        """As many shards as the batch needs, in order, sealed to the data key that `trust` names."""
        sequence = self.sequences.get(player)
        shards = list(self.seal_under(batch, sequence.secret, sequence.used, trust, now))
        self.sequences.put(replace(sequence, used=sequence.used + len(shards)))
        return shards

    def seal_under(self, batch: Batch, secret: bytes, counter: int, trust: Trust, now: float) -> Iterator[bytes]:
        """As `seal`, for a caller that can derive the player's secret again and so stores none."""
        batch = anonymize(batch, self._pseudonym_key(now))
        pending = list(batch.split(max(1, SHARD_RAW_BYTES // batch.stream.row_bytes)))[::-1]
        while pending:
            part, tag = pending.pop(), erasure_tag(erasure_token(secret, counter))
            try:
                yield seal_shard(
                    part, network=trust.network, data_key=trust.root.data_key, tag=tag, sender=self._sender
                )
                counter += 1
            except ShardTooLargeError:
                pending += _halves(part)[::-1]

    def forget(self, player: bytes) -> list[bytes]:
        """The tokens of the shards that were sealed for this player since their last erasure."""
        if player == DEVICE_PLAYER:  # On a server, the other players' pseudonyms carry on.
            self._db.execute("DELETE FROM sealing_pseudonyms")
        return self.sequences.forget(player)

    def _pseudonym_key(self, now: float) -> bytes:
        row = self._db.execute("SELECT key, made_at FROM sealing_pseudonyms").fetchone()
        if row and abs(now - row[1]) < PSEUDONYM_KEY_LIFE_S:  # A clock that jumps back must not keep a key for ever.
            return bytes(row[0])
        key = self._rng.randbytes(32)
        self._db.execute("DELETE FROM sealing_pseudonyms")
        self._db.execute("INSERT INTO sealing_pseudonyms VALUES (?, ?)", [key, now])
        return key
