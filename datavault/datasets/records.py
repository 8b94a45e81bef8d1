"""The entries of the dataset log, as the vault stores them. The vault signs, seals and orders them.

A version lists only how it differs from its parent, and its id is the CID of its record.
"""

import re

from peerloom.datavault.datasets.cleaning import Cleaning
from peerloom.netflow.base.cid import Cid
from peerloom.netflow.base.wire import Message

LOG = "datasets"
RECORD_FORMAT = 1
RECORD_BYTES = 2**20  # A change that is larger takes several records.

_TRAINER_MESSAGE = r"(Training of \S+, at step \d+|Refinement of \S+)( \(part \d+ of \d+\))?"


class Counts(Message):
    shards: int = 0
    samples: int = 0
    episodes: int = 0

    def plus(self, samples: int, episodes: int, sign: int = 1) -> "Counts":
        """With one more shard, or one less."""
        return Counts(self.shards + sign, self.samples + sign * samples, self.episodes + sign * episodes)


class VersionShard(Message, array_like=True):
    """A shard as a version holds it."""

    cid: Cid
    stream: str
    samples: int
    episodes: int  # Those that no earlier shard has a part of.
    cleaning: Cleaning


class Commit(Message, tag="commit"):
    format: int
    at: float
    parent: str  # The id of the version before, or "".
    name: str  # Chosen by the user, or "".
    message: str
    counts: dict[str, Counts]  # By stream, after the change.
    added: list[VersionShard]
    removed: list[Cid]
    kept: bool | None = None  # Whether retention must leave its shards. None in a record of version 0.2.0 or earlier.


def is_kept(kept: bool | None, named: bool, message: str) -> bool:
    """Whether retention keeps a version. In a record of 0.2.0, only the message shows that the trainer made it."""
    return named or (not re.fullmatch(_TRAINER_MESSAGE, message) if kept is None else kept)


class Removal(Message, tag="removal"):
    """Shards have left the vault, and so every version."""

    format: int
    at: float
    state: str  # "erased" or "retired".
    shards: list[Cid]
    samples: int


class Training(Message, tag="training"):
    format: int
    at: float
    model: str
    hash: str
    dataset: str  # A version's id.


Record = Commit | Removal | Training
