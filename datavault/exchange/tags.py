"""Asking the network which erasure tags are in use. A home's own count may have been restored from a backup."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta

from peerloom.netflow.base.wire import Bytes32, Count, Message
from peerloom.netflow.methods import Method

TAGS_MAX = 1000  # In one query.


class TagState(IntEnum):
    """Where edges disagree, the highest holds."""

    UNKNOWN = 0
    USED = 1  # A shard has it, or had it until it was retired or archived.
    ERASED = 2  # Its token has been shown.


class TagQuery(Message):
    tags: Annotated[tuple[Bytes32, ...], Meta(max_length=TAGS_MAX)]
    everywhere: bool = False  # Ask the other edges too. Each knows every token, but only its own shards.


class TagStates(Message):
    states: Annotated[bytes, Meta(max_length=TAGS_MAX)]  # A TagState for each tag.
    edges: Count  # How many answered.


TAGS = Method("vault/tags/1", TagQuery, TagStates, "anyone")
