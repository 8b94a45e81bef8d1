"""Erasure tokens. A shard carries the tag of a token that only its recorder can derive; showing the token erases it.

Each shard has a token of its own, so tags link no two shards until the player asks to be forgotten.
"""

import hashlib
import hmac


def erasure_token(secret: bytes, counter: int) -> bytes:
    """The token of a player's shard number `counter`, counted from 0."""
    return hmac.digest(secret, b"peerloom/1/erasure token\0" + counter.to_bytes(8, "big"), "sha256")


def erasure_tag(token: bytes) -> bytes:
    return hashlib.sha256(b"peerloom/1/erasure tag\0" + token).digest()
