"""The spool's format. The game appends records to segment files, and the sidecar reads them.

A segment is made at its full size, as zeros. It is in use once it starts with MAGIC, and finished once a later
one is in use. A record is a HEAD, then a payload. A head of zeros means "nothing yet", and a
wrong checksum at the end of the newest segment may be a record that is still being written.
"""

import os
import struct
from pathlib import Path

from peerloom.netflow.base.wire import Bytes16, Count, Message
from peerloom.node.spool.players import resolve_player_name

SPOOL_FORMAT = 2  # Format 1 had no ROW_END.
MAGIC = b"PLSPOOL" + bytes([SPOOL_FORMAT])
SUFFIX = ".spool"
SET_ASIDE_SUFFIX = ".damaged-db"

# Label, payload length, checksum. A label is a slot shifted left by eight bits, plus a kind; it seeds the checksum,
# which is the payload's XXH3. The kind is thus the record's first byte, and can be changed in one atomic write.
HEAD = struct.Struct("<QIQ")

SESSION = 1  # A game started, so episodes still open were abandoned. No payload.
BEGIN = 2  # A Begin.
CONTEXT = 3  # The Context of the episode's later rows.
ROWS = 4  # Whole rows, as the stream's RowCodec packs them.
END = 5  # An End.
BLANK = 6  # Erased. Its checksum means nothing.
# An End that a row's own buffer can hold, so a final frame is not copied once more: a row, the outcome as a row, a
# byte for each field of both that says whether it counts, and one that says whether the episode terminated.
ROW_END = 7

Position = tuple[str, int]  # A segment's name, and an offset in it. Later positions compare greater.


class Begin(Message, omit_defaults=True):
    """Carries the stream as the game declared it, so that a record outlives any change of schema."""

    episode: Bytes16
    player: bytes
    schema_version: Count
    stream: bytes  # An encoded Stream.
    context: bytes  # An encoded Context.
    player_name: str | None = None

    def __post_init__(self) -> None:
        resolve_player_name(self)


class End(Message):
    end: str
    final: dict[str, bytes]
    outcome: dict[str, bytes]


def slot_of(episode: bytes) -> int:
    """The short name by which records refer to an episode."""
    return int.from_bytes(episode[:7])


def spool_folder(home: Path) -> Path:
    return home / "spool"


def secrets_lost(home: Path) -> str | None:
    """Why some of what this home has sent cannot be erased, if so."""
    for damaged in spool_folder(home).glob(f"*{SET_ASIDE_SUFFIX}"):
        return (
            "some earlier play cannot be erased, since the outbox was damaged and its secrets were lost; "
            f"what was left of it is {damaged}, and deleting that accepts the loss"
        )
    return None


def segment_names(folder: Path) -> list[str]:
    """Oldest first."""
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(SUFFIX) and name[:12].isdecimal())  # noqa: PTH208
    except FileNotFoundError:
        return []


def segment_name(number: int, salt: bytes) -> str:
    """The salt keeps a cursor from pointing into a new segment after a power cut took the old one of that number."""
    return f"{number:012}-{salt.hex()}{SUFFIX}"
