"""The studio's processes that practise. One that fails or falls silent is reported, and started again later."""

import logging
import math
import random
from collections.abc import Callable, Iterator
from pathlib import Path

from peerloom.datavault.batch import Batch
from peerloom.datavault.shard.body import decode_body
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.models import Version
from peerloom.node.models.store import pack_version
from peerloom.trainer.playing.process import ChildEndedError, ChildProcess
from peerloom.trainer.tasks.base import Released
from peerloom.trainer.tasks.reinforcement.league import League
from peerloom.trainer.tasks.reinforcement.practice import ActorReport, ActorSetup, PracticeOrder

log = logging.getLogger(__name__)

WAIT_S = 0.1  # For a report, before the trainer's other models get a turn.
SILENCE_S_MAX = 120.0
RESTART_S = 30.0
MODELS_EVERY_S = 5.0  # How often other models' stable versions are looked up.
SEEDS = range(2**20, 2**30)  # Where an actor's seeds may begin. Those of `evaluate` are lower.


def packed(version: Version) -> bytes:
    return b"".join(pack_version(version))


class _Actor:
    def __init__(self, setup: ActorSetup, folder: Path, now: float) -> None:
        self.process = ChildProcess("peerloom.trainer.tasks.reinforcement.practice:main", folder=folder)
        self.process.send(encode(setup))
        self.heard_at, self.report = now, ActorReport(b"", waits=True, wanted=())
        self.is_playing = False
        self.models: dict[str, str] = {}  # The hash of each other model's version that it has been sent.
        self.league: set[int] = set()  # The past versions that it has been sent.


class Actors:
    def __init__(
        self,
        count: int,
        setup: Callable[[int], ActorSetup],
        folder: Path,
        released: Released,
        clock: Callable[[], float],
    ) -> None:
        """`setup` is given each new actor's first seed. The processes start at once, and load the game meanwhile."""
        self._count, self._setup, self._folder, self._released, self._clock = count, setup, folder, released, clock
        self._actors: list[_Actor] = []
        self._models: dict[str, tuple[float, Version | None]] = {}  # With when each was looked up.
        self._failed_at, self._rng = -math.inf, random.Random()
        self.problem: str | None = None
        self._start()

    @property
    def are_playing(self) -> bool:
        return any(actor.is_playing for actor in self._actors)

    def order(self, samples: int, newest: bytes, league: League) -> None:
        """Have them play about this many samples between them, instead of what is left of the last order."""
        self._start()
        for actor in self._actors:
            models = {name: self._stable(name) for name in actor.report.wanted}
            if actor.report.missing and not models[actor.report.missing]:
                self.problem = f"the actors wait for a stable version of {actor.report.missing!r}"
                continue
            news = {name: each for name, each in models.items() if each and actor.models.get(name) != each.hash}
            past = {rounds: None if rounds in actor.league else each.packed for rounds, each in league.members.items()}
            share = math.ceil(samples / len(self._actors))
            actor.process.send(
                encode(PracticeOrder(share, newest, {name: packed(each) for name, each in news.items()}, past))
            )
            actor.models |= {name: each.hash for name, each in news.items()}
            actor.league = set(past)
            if not actor.is_playing:
                actor.is_playing, actor.heard_at = True, self._clock()

    def collect(self) -> Iterator[Batch]:
        """What they have played. If there is nothing yet, it waits a moment."""
        wait_s = WAIT_S
        for actor in list(self._actors):
            try:
                while (message := actor.process.receive(wait_s * actor.is_playing)) is not None:
                    actor.report, actor.heard_at, wait_s = decode(message, ActorReport), self._clock(), 0
                    actor.is_playing = not actor.report.waits
                    if actor.report.body:
                        self.problem = None if len(self._actors) == self._count else self.problem
                        yield decode_body(actor.report.body)
                    if actor.report.waits:
                        actor.process.take_output()  # Or what the game prints would fill the disk.
                wait_s *= not actor.is_playing
                if actor.is_playing and self._clock() - actor.heard_at > SILENCE_S_MAX:
                    self._drop(actor, f"it recorded nothing for {SILENCE_S_MAX:.0f} s")
            except ChildEndedError as error:
                self._drop(actor, str(error))

    def close(self) -> None:
        while self._actors:
            self._actors.pop().process.close()

    def _start(self) -> None:
        while len(self._actors) < self._count and self._clock() - self._failed_at >= RESTART_S:
            self._actors.append(_Actor(self._setup(self._rng.choice(SEEDS)), self._folder, self._clock()))

    def _drop(self, actor: _Actor, reason: str) -> None:
        output = actor.process.take_output().strip()
        self.problem = "; ".join([f"an actor failed: {reason}", *output.splitlines()[-2:]])
        log.error("an actor failed, and is started again in %.0f s: %s\n%s", RESTART_S, reason, output)
        self._actors.remove(actor)
        actor.process.close()
        self._failed_at = self._clock()

    def _stable(self, name: str) -> Version | None:
        looked_at, version = self._models.get(name, (-math.inf, None))
        if self._clock() - looked_at >= MODELS_EVERY_S:
            try:
                version = self._released(name)
            except PeerloomError as error:
                log.warning("the actors cannot have model %r: %s", name, error)
            self._models[name] = self._clock(), version
        return version
