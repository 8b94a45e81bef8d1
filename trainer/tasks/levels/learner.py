"""Teaches one generator, a short step at a time, as `trainer.learning.Learner` does other models.

New data buys a number of training steps, and when they are spent the learner rests.
"""

import functools
import hashlib
import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.tasks import user_code
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.levels.evaluator import LevelEvaluator
from peerloom.trainer.tasks.levels.judging import referee_for, settings_of
from peerloom.trainer.tasks.levels.packaging import LevelPackager
from peerloom.trainer.tasks.levels.training import PRACTICE_EVERY_STEPS, RESULTS, LevelTrainer
from peerloom.trainer.training.base import STEP_S, BaseLearner
from peerloom.trainer.training.checkpoint import CheckpointHeader, Checkpoints
from peerloom.trainer.training.curves import Curves
from peerloom.trainer.training.process_group import ProcessGroup
from peerloom.trainer.training.progress import Progress

log = logging.getLogger(__name__)

WARM_UP_SHARE = 0.25  # Of `steps`, on examples alone. Before that, failures are too plain to teach anything.
REVISION_SHARE = 0.1  # Of `steps`: what a change of settings buys, and the most that feedback buys at once.
STEPS_PER_FEEDBACK = 10
CHECKPOINT_EVERY_STEPS = 250


class LevelSchedule(msgspec.Struct):
    steps: int = 0
    due: int = 0  # The step at which to rest.
    offered_at: int = 0
    examples: int = 0  # How many have bought steps, like the next.
    played: int = 0
    phrases: tuple[str, ...] = ()


class LevelLearner(BaseLearner):
    def __init__(
        self, name: str, spec: ModelSpec, catalog: Catalog, folder: Path, *, project_folder: Path, seed: int = 0
    ) -> None:
        self.name, self.spec, self._settings, self._catalog = name, spec, settings_of(spec), catalog
        self._referee = referee_for(spec, catalog, project_folder)
        self._checkpoints, self._curves = Checkpoints(folder, ProcessGroup(alone=True)), Curves(folder / "curves")
        self._coach = LevelTrainer(self._settings, self._referee, self._checkpoints.rows_folder, seed)
        self._packager = LevelPackager(self._coach.optimizer.average)
        self.library = LevelDataset(name, spec, catalog, self._referee)
        self.judge = LevelEvaluator(self.library, self._referee).judge
        legend = self._referee.legend
        code = user_code.source(self._settings.judge, project_folder)[1]
        self._terms = {
            "network": repr((legend.shape, legend.tiles, legend.pieces, legend.traits, self._settings.width)),
            "settings": hashlib.sha256(encode(self._settings) + code).hexdigest(),
        }
        self._plan, self._progress, self._generation = LevelSchedule(), Progress(), 0
        self._start = self._resume()
        self._saved_at = self._plan.steps
        self._counted: int | None = None  # The seq of the last shard that bought steps.
        self._losses: list[float] = []
        self._state, self.idle = "filling", False
        log.info("model %r: %s", name, self._start)

    def step(self) -> Candidate | None:
        deadline, library, plan = time.monotonic() + STEP_S, self.library, self._plan
        library.follow()
        self.idle = False
        while library.work():
            if time.monotonic() > deadline:
                self._state = "filling"
                return None
        self._take_news()
        if not len(library.examples):
            self._state, self.idle = "no data", True
            return None
        self._state, stop = "training", min(plan.due, plan.offered_at + self._settings.release_every_steps)
        while plan.steps < stop:
            self._train()
            if time.monotonic() > deadline:
                return None
        if (plan.steps > plan.offered_at or self._progress.unoffered) and (candidate := self.offer()):
            return candidate
        if plan.steps >= plan.due:
            self._state, self.idle = "idle", True
        return None

    def status(self) -> dict[str, Any]:
        library, progress, phrases = self.library, self._progress, self._referee.legend.phrases
        return {
            "state": self._state,
            "start": self._start,
            "task": self.spec.task,
            "steps": self._plan.steps,
            "steps_due": self._plan.due,
            "samples": len(library.examples) + len(library.played),
            "examples": len(library.examples),
            "unplayable_examples": library.unplayable_examples,
            "played": len(library.played),
            "practised": self._coach.practised,
            "replay": dict(zip(RESULTS, self._coach.replay.levels.tolist(), strict=True)),
            "liking": {phrases[number - 1]: round(gain, 3) for number, gain in library.taste.by_phrase().items()},
            "judge_error": self._referee.error,
            **progress.status(),
        }

    def checkpoint(self) -> None:
        """No level is saved. The replay buffer soon fills again, from the vault and from practice."""
        self._generation, self._saved_at = self._generation + 1, self._plan.steps
        self._plan.phrases = self._referee.legend.phrases
        arrays = {**self._coach.optimizer.weights(), "plan": np.frombuffer(encode(self._plan), np.uint8)}
        self._checkpoints.write(CheckpointHeader(self._generation, self._terms, self._progress), arrays, {})

    def held_shards(self, cids: Collection[bytes]) -> dict[str, set[bytes]]:
        holders = self.library.holders() | {"replay": set(self._coach.replay.sources().tolist())}
        asked = {seq: cid for seq, cid in self.library.cids.items() if cid in cids}
        return {name: {asked[seq] for seq in asked.keys() & seqs} for name, seqs in holders.items()}

    def _buffers(self) -> BalancedBuffers:
        return self._coach.replay

    def _take_news(self) -> None:
        library, plan, steps = self.library, self._plan, self._settings.steps
        while library.fresh:
            self._coach.remember(library.fresh.pop())
        if library.erased:
            self._coach.replay.erase(np.array(library.erased))
            library.erased.clear()
            self._progress.unoffered |= self._progress.unsettled  # A candidate that waits carries examples.
        if library.read != self._counted and len(library.examples):
            if self._counted is None:  # Seqs do not outlast a restart, since a rebuilt catalog numbers shards anew.
                examples = max(len(library.examples) - plan.examples, 0)
                played = max(len(library.played) - plan.played, 0)
            else:
                examples, played = library.newer_than(self._counted)
            left = plan.due - plan.steps + steps * examples / len(library.examples)
            left = max(left, min(left + STEPS_PER_FEEDBACK * played, REVISION_SHARE * steps))
            plan.due, self._counted = plan.steps + round(min(left, steps)), library.read
            plan.examples, plan.played = len(library.examples), len(library.played)

    def _train(self) -> None:
        plan, settings, examples = self._plan, self._settings, self.library.examples
        if settings.practice and plan.steps >= WARM_UP_SHARE * settings.steps and not plan.steps % PRACTICE_EVERY_STEPS:
            self._coach.practise(examples)
        self._losses.append(self._coach.train(examples, self.library.taste))
        plan.steps += 1
        if plan.steps >= self._saved_at + CHECKPOINT_EVERY_STEPS:
            self.checkpoint()

    def offer(self) -> Candidate | None:
        """The averaged weights as they are now, unless they cannot be exported."""
        plan, progress = self._plan, self._progress
        pack = functools.partial(self._packager.pack, self._referee.legend, self.library.examples)
        plan.offered_at, progress.unoffered = plan.steps, True
        if not (exported := self._try_export(pack, time.monotonic())):
            return None
        version, samples = exported
        score = self.judge(version)
        assert score is not None
        progress.scores = score.means()
        if self._losses:
            self._curves.add(progress, plan.steps, float(np.mean(self._losses)), progress.scores)
            self._losses.clear()
        dataset = self._catalog.commit(f"Training of {self.name}, at step {plan.steps}")
        progress.note_candidate()
        self.checkpoint()
        settings = {"task": self.spec.task, "steps": plan.steps, "width": self._settings.width}
        return Candidate(version, samples, dict(progress.scores), settings, dataset.name)

    def _resume(self) -> str:
        try:
            if (found := self._checkpoints.read()) is None:
                return "new"
            header, arrays = found
            self._generation = header.generation
            if header.settings.get("network") != self._terms["network"]:
                return "adopted a change of the grid, tiles, inputs or width, which needs a new model"
            plan = self._plan = decode(arrays["plan"].tobytes(), LevelSchedule)
        except MalformedError as error:
            return f"new, because {error}"
        self._coach.optimizer.restore(arrays, plan.steps)
        self._referee.legend = msgspec.structs.replace(self._referee.legend, phrases=plan.phrases)
        self._progress = header.progress
        self._progress.unoffered |= self._progress.unsettled
        if header.settings == self._terms:
            return f"resumed at step {plan.steps}"
        plan.due = max(self._settings.steps, plan.steps + round(REVISION_SHARE * self._settings.steps))
        return f"resumed at step {plan.steps}, and adopted a change of the settings or the judge"
