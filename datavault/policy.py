"""How a network keeps its shards: the project file's `[vault]` table, published as the charter's "vault" section.

The charter is public, so nothing secret belongs here. The archive's address stays with the studio.
"""

import functools
from typing import Annotated

from msgspec import Meta

from peerloom.netflow.base.wire import Message, check_format, decode
from peerloom.netflow.charter import Trust

POLICY_FORMAT = 1

_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_HexKey = Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")]


class VaultPolicy(Message):
    copies: Annotated[int, Meta(ge=2, le=16)] = 3
    repair_grace_s: Annotated[float, Meta(ge=0, le=1e9)] = 300.0  # Outlasts a reboot.
    announce_s: Annotated[float, Meta(ge=0.05, le=3600)] = 1.0  # How long new shards gather before the shuffle.
    scrub_mb_per_s: _Positive = 4.0  # A terabyte in three days.
    edge_quota_gb: _Positive | None = None
    upload_mb_per_s: _Positive = 4.0  # For one address, or one ticket, at one edge.
    require_tickets: bool = False
    ticket_keys: Annotated[tuple[_HexKey, ...], Meta(max_length=8)] = ()  # Issuers besides the studio itself.
    keep_days: _Positive | None = None
    keep_gb: _Positive | None = None
    format: int = POLICY_FORMAT


def policy_of(trust: Trust) -> VaultPolicy:
    return _decoded(trust.charter.sections.get("vault"))


def quorum_of(trust: Trust) -> int:
    """How many edges must hold a blob before it is acknowledged."""
    return 1 if len(trust.edges) <= 1 else 2


@functools.lru_cache(maxsize=16)
def _decoded(section: bytes | None) -> VaultPolicy:
    policy = decode(section, VaultPolicy) if section else VaultPolicy()
    check_format("the vault policy", policy.format, POLICY_FORMAT)
    return policy
