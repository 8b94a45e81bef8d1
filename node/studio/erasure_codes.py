"""Erasing a player whose home is gone, by the code that their game showed them."""

from peerloom.datavault.tokens import TagSearch, erasure_tag, erasure_token
from peerloom.node.studio.studio import Studio

_GAP = 4096  # Far more than a device looks ahead, since the mirror is at hand.


def forget_secret(studio: Studio, secret: bytes) -> int | None:
    """Erase the shards that the mirror knows under a player's secret, and return how many. None if it never had any.

    They are gone here at once, and from the edges after the vault's next sync.
    """
    mirror, search = studio.vault.mirror, TagSearch(secret, 0, _GAP)
    live: set[bytes] = set()
    while tags := search.next_tags():
        known = mirror.known_tags(tags)
        live |= known - mirror.tombstones.erased(list(known))
        search.learn(tag in known for tag in tags)
    if live:
        *used, unused = (erasure_token(secret, counter) for counter in range(search.end + 1))
        # As on a device, the token of one unused tag tells any surviving copy of the home of the erasure.
        studio.vault.add_tokens([*(token for token in used if erasure_tag(token) in live), unused])
        studio.catalog.refresh()
    return len(live) if search.end else None
