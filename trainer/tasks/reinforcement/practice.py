"""What runs in an actor's process: the studio's function, with a node that has no sidecar and no network.

The trainer orders a number of samples from a version. Once they are recorded, the call that recorded the last of them
waits for the next order, so the function needs no loop of any particular shape. This loads no torch.
"""

import itertools
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peerloom.datavault.batch import concatenate
from peerloom.datavault.datasets.cleaning import fit_rows
from peerloom.datavault.schema import Schema, Stream
from peerloom.datavault.shard.body import encode_body
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message, decode, encode
from peerloom.node.game.episode import Episode
from peerloom.node.game.episode_writer import EpisodeState, EpisodeWriter
from peerloom.node.game.stream_layout import StreamLayout
from peerloom.node.models import Model
from peerloom.node.models.episodes import OpenEpisodes
from peerloom.node.models.model import Fallback
from peerloom.node.models.slot import ModelSlot
from peerloom.node.models.store import unpack_version
from peerloom.node.sidecar.batch_builder import BatchBuilder
from peerloom.node.spool.outside import OpenEpisode
from peerloom.node.spool.reader import START, SpoolRecord
from peerloom.node.spool.records import ROWS
from peerloom.trainer import user_code
from peerloom.trainer.playing.process import ParentConnection
from peerloom.trainer.playing.slots import empty_slot, load_into

OPPONENT = "/opponent"  # Among a context's versions, the past one that was drawn last. No model has such a name.
REPORT_EVERY_S = 1.0  # A slow game sends what it has this often.
RECORDS_MAX = 2048  # In one report. Each may begin a segment, of which a shard's body holds only so many.
RECORD_BYTES_MAX = 2**24


class ActorSetup(Message):
    model: str
    function: str
    stream: str
    schema: Schema
    first_seed: int


class PracticeOrder(Message):
    """Versions are packed. Those of other models, and past ones, are sent only once."""

    samples: int
    newest: bytes
    models: dict[str, bytes]
    league: dict[int, bytes | None]


class ActorReport(Message):
    body: bytes  # As a shard's. Empty if nothing was recorded.
    waits: bool  # For the next order.
    wanted: tuple[str, ...]  # The other models that the function has asked for.
    missing: str = ""  # The one without which it cannot go on.


class PracticeNode:
    """The part of a `MicroNode` that a game's loop uses, and `past_version`."""

    def __init__(self, setup: ActorSetup, parent: ParentConnection) -> None:
        self.schema, self._setup, self._parent = setup.schema, setup, parent
        self._other_seats: set[str] = set()
        self._episodes, self._rng = OpenEpisodes(), random.Random(setup.first_seed)
        self._slot = self._new_slot(setup.model)
        self._slots: dict[str, ModelSlot] = {setup.model: self._slot}
        self._models: dict[tuple[str, Fallback | None], Model] = {}
        self._league: dict[int, bytes | ModelSlot] = {}
        self._layouts: dict[str, StreamLayout] = {}
        self.policy_calls = self._slot.calls
        self.versions = _VersionsInUse(self._slot)
        self._spool = _MemorySpool(self.schema.stream(setup.stream), self._rng, self._report)
        self._writer = EpisodeWriter(self._spool, random.SystemRandom(), "actor", self.versions)  # type: ignore[arg-type]
        self._ignored = EpisodeWriter(self._spool, self._rng, "", None)  # type: ignore[arg-type]  # It has no consent.
        self._writer.allow(True)
        self._take(parent.receive())

    def model(self, name: str, fallback: Fallback | None = None, *, outputs: object = None) -> Model:
        """The newest version of the model in training, or another model's stable version.

        With no fallback, it waits until that model has one.
        """
        if name not in self._slots:
            self._slots[name] = self._new_slot(name)
            self._report(missing="" if fallback else name)
        if (name, fallback) not in self._models:
            self._models[name, fallback] = Model(self._slots[name], fallback)
        return self._models[name, fallback]

    def past_version(self) -> Model:
        """An earlier version of the model in training, drawn at random. Episodes from now on are rated against it."""
        rounds = self._rng.choice(list(self._league))
        if isinstance(slot := self._league[rounds], bytes):
            version = unpack_version(slot, "a past version")
            slot = self._league[rounds] = self._new_slot(f"{self._setup.model}@{rounds}")
            load_into(slot, version)
        self.versions.play_against(rounds)
        return Model(slot)

    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode:
        """If `player` is the `name` of another model or of a past version, the episode is theirs, and is dropped."""
        if stream not in self._layouts:
            self._layouts[stream] = StreamLayout(self.schema.stream(stream), self.schema.version)
        writer = self._writer if stream == self._setup.stream and player not in self._other_seats else self._ignored
        episode = Episode(writer, EpisodeState(self._layouts[stream], b"", bool(bot)))
        self._episodes.begin(episode, stream, player)
        return episode

    def _new_slot(self, name: str) -> ModelSlot:
        slot = empty_slot(name)
        slot.episodes, slot.stream = self._episodes, self._setup.stream
        self._other_seats |= {name} - {self._setup.model}
        return slot

    def _report(self, missing: str = "") -> None:
        """Send what has been recorded, and take up a new order if there is one. With none left to fill, wait."""
        self._send(missing)
        self._take(self._parent.receive(None if missing or self._spool.wanted <= 0 else 0))
        while missing and self._slots[missing].answering is None:
            self._send(missing)
            self._take(self._parent.receive())

    def _send(self, missing: str) -> None:
        others, waits = tuple(self._slots)[1:], self._spool.wanted <= 0 or bool(missing)
        self._parent.send(encode(ActorReport(self._spool.drain(), waits, others, missing)))

    def _take(self, message: bytes | None) -> None:
        newest = None
        while message is not None:
            order, message = decode(message, PracticeOrder), self._parent.receive(0)
            for name, packed in order.models.items():
                load_into(self._slots[name], unpack_version(packed, f"the model {name!r}"))
            self._league = {rounds: packed or self._league[rounds] for rounds, packed in order.league.items()}
            self._spool.wanted, newest = order.samples, order.newest
        if newest:
            load_into(self._slot, unpack_version(newest, "the newest version"))


class _VersionsInUse:
    """What an `EpisodeWriter` asks of a `ModelLoader`. A new version is named only once it has answered a call, since
    a vector of environments records many steps after one."""

    def __init__(self, slot: ModelSlot) -> None:
        self._slot, self._epoch = slot, 0
        self._versions = {slot.name: ""}

    @property
    def epoch(self) -> int:
        if (noted := self._slot.noted) and noted.hash != self._versions[self._slot.name]:
            self._versions[self._slot.name], self._epoch = noted.hash, self._epoch + 1
        return self._epoch

    def context(self) -> dict[str, Any]:
        return {"versions": self._versions}

    def play_against(self, rounds: int | None) -> None:
        self._versions.pop(OPPONENT, None)
        self._versions |= {} if rounds is None else {OPPONENT: str(rounds)}
        self._epoch += 1


class _MemorySpool:
    """What an `EpisodeWriter` asks of a `SpoolWriter`. It calls `on_due` when it is time to `drain` it."""

    refusal = ""

    def __init__(self, stream: Stream, rng: random.Random, on_due: Callable[[], None]) -> None:
        self.wanted = 0  # Samples.
        self._stream, self._rng, self._on_due = stream, rng, on_due
        self._records: list[SpoolRecord] = []
        self._opened: dict[int, OpenEpisode] = {}
        self._bytes, self._due_at = 0, time.monotonic() + REPORT_EVERY_S

    def append(self, label: int, payload: bytes) -> bool:
        self._records.append(SpoolRecord(label & 255, label >> 8, bytes(payload), "", 0))
        self._bytes += len(payload)
        if label & 255 == ROWS:
            self.wanted -= max(1, len(payload) // self._stream.row_bytes)
            is_full = len(self._records) >= RECORDS_MAX or self._bytes >= RECORD_BYTES_MAX
            if self.wanted <= 0 or is_full or time.monotonic() > self._due_at:
                self._on_due()
                self._due_at = time.monotonic() + REPORT_EVERY_S
        return True

    def drain(self) -> bytes:
        builder = BatchBuilder(self._opened, START, self._rng)
        builder.take(self._records, 2**62)
        self._opened = {slot: each for slot, each in (self._opened | builder.changes).items() if each}
        self._records, self._bytes = [], 0
        if builder.empty:
            return b""
        batch, unfit = concatenate([batch for _, batch in builder.batches()]), Counter[str]()
        if not fit_rows(batch, batch.columns, unfit).all():
            raise UsageError(f"it recorded samples that the dataset would quarantine: {dict(+unfit)}")
        return encode_body(batch)


def main() -> None:
    parent = ParentConnection()
    setup = decode(parent.receive() or b"", ActorSetup)
    function = user_code.load(setup.function, Path.cwd())
    node = PracticeNode(setup, parent)
    for seed in itertools.count(setup.first_seed):
        node.versions.play_against(None)
        try:
            function(node, seed)
        except BaseException as error:
            error.add_note(f"{setup.function} was called with the seed {seed}")
            raise
