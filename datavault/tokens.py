"""Erasure tokens. A shard carries the tag of a token that only its recorder can derive; showing the token erases it.

Each shard has a token of its own, so tags link no two shards until the player asks to be forgotten.
"""

import hashlib
import hmac
from collections.abc import Iterable

_SEARCH_STEP_MAX = 4000


def erasure_token(secret: bytes, counter: int) -> bytes:
    """The token of a player's shard number `counter`, counted from 0."""
    return hmac.digest(secret, b"peerloom/1/erasure token\0" + counter.to_bytes(8, "big"), "sha256")


def erasure_tag(token: bytes) -> bytes:
    return hashlib.sha256(b"peerloom/1/erasure tag\0" + token).digest()


class TagSearch:
    """Finds where a secret's used tags end, from `start` on. They end before `gap` unused ones in a row.

    Its owner looks up `next_tags()` and passes the result to `learn`, until there are no more tags.
    """

    def __init__(self, secret: bytes, start: int, gap: int) -> None:
        self.end = start  # The counter after the last used tag.
        self._secret, self._start, self._gap, self._seen = secret, start, gap, start

    @property
    def done(self) -> bool:
        return self._seen >= self.end + self._gap

    def next_tags(self) -> list[bytes]:
        """More at a time as more are found, so that a long history takes few questions."""
        stop = self.end + max(self._gap, min(self.end - self._start, _SEARCH_STEP_MAX))
        return [] if self.done else [erasure_tag(erasure_token(self._secret, n)) for n in range(self._seen, stop)]

    def learn(self, used: Iterable[object]) -> None:
        """Whether each of the last `next_tags()` is in use."""
        for is_used in used:
            self._seen += 1
            if is_used:
                self.end = self._seen
