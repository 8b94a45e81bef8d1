"""Erasing a player from imports.

The studio stores neither names nor secrets for them. A player's secret in one import is derived from the first
data key, that import's random salt and the name. The salts are records in the vault, so a studio that was
recovered from its key backup can still erase.
"""

import functools
import hmac
from collections.abc import Callable

from peerloom.datavault.tokens import erasure_tag, erasure_token
from peerloom.netflow.base.wire import Bytes16, Count, Message, check_format, decode, encode
from peerloom.node.spool.players import player_id
from peerloom.node.studio import Studio

IMPORT_FORMAT = 1
_LOG = "imports"


class _Import(Message):
    format: int
    salt: Bytes16
    shards_max: Count  # The most that any one player has.


def derive(studio: Studio, purpose: bytes, material: bytes) -> bytes:
    """32 bytes that only the studio can work out, and that a rotation of its keys does not change."""
    return hmac.digest(studio.keys.data[0], b"peerloom/1/import " + purpose + b"\0" + material, "sha256")


def player_secret(studio: Studio, salt: bytes, player: str | None) -> bytes:
    return derive(studio, b"secret", salt + player_id(player))


def record_import(studio: Studio, salt: bytes, shards_max: int) -> None:
    studio.vault.add_record(_LOG, encode(_Import(IMPORT_FORMAT, salt, shards_max)))


def _imports(studio: Studio) -> list[_Import]:
    records = [decode(payload, _Import) for payload in studio.vault.records(_LOG)]
    for record in records:
        check_format("an import record", record.format, IMPORT_FORMAT)
    return records


def import_salts(studio: Studio) -> list[bytes]:
    return [record.salt for record in _imports(studio)]


def first_tag(studio: Studio, salt: bytes, player: str | None) -> bytes:
    """The tag of a player's first shard in one import."""
    return erasure_tag(erasure_token(player_secret(studio, salt, player), 0))


def erased_players(studio: Studio) -> Callable[[str], bool]:
    """Returns a function that says whether a player has been erased from some import."""
    salts = import_salts(studio)

    @functools.cache
    def is_erased(player: str) -> bool:
        return bool(
            salts and studio.vault.mirror.tombstones.erased([first_tag(studio, salt, player) for salt in salts])
        )

    return is_erased


def forget(studio: Studio, player: str | None) -> int:
    """Erase what every import holds of a player, and return how many shards that was. None is the rows with no player.

    They are gone here at once, and from the edges after the vault's next sync.
    """
    studio.catalog.refresh()
    mirror, tokens = studio.vault.mirror, []
    for record in _imports(studio):
        secret = player_secret(studio, record.salt, player and player.strip())
        by_tag = {erasure_tag(token): token for token in (erasure_token(secret, n) for n in range(record.shards_max))}
        known = mirror.known_tags(list(by_tag))
        tokens += [by_tag[tag] for tag in sorted(known - mirror.tombstones.erased(list(known)))]
    if tokens:
        studio.vault.add_tokens(tokens)
        studio.catalog.refresh()
    return len(tokens)
