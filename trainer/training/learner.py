"""Teaches one model, a short step at a time. It blocks, and one thread drives it.

Under torchrun every rank has a Learner and makes the same calls. The first rank judges, decides and offers candidates.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.models import Version
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.candidate import Candidate, Score
from peerloom.trainer.data.buffers import BalancedBuffers, Phase
from peerloom.trainer.data.examples import SOURCE, Array, source_of
from peerloom.trainer.tasks.deployed import Packager
from peerloom.trainer.tasks.held_out import examples_of
from peerloom.trainer.training.base import STEP_S, BaseLearner
from peerloom.trainer.training.batch_loader import BatchLoader
from peerloom.trainer.training.changes import change_between, settings_of
from peerloom.trainer.training.checkpoint import CheckpointHeader, Checkpoints
from peerloom.trainer.training.curves import Curves
from peerloom.trainer.training.process_group import ProcessGroup
from peerloom.trainer.training.progress import GAIN_MIN, LOOK_STEPS_MIN, Progress
from peerloom.trainer.training.state import TrainState

log = logging.getLogger(__name__)

UNJUDGED_ROWS = 1024


class Learner(BaseLearner):
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        catalog: Catalog,
        folder: Path,
        *,
        project_folder: Path,
        seed: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name, self.spec, self._catalog, self._clock = name, spec, catalog, clock
        self._team, self.examples = ProcessGroup(), examples_of(spec, catalog)
        self._settings = settings_of(self.examples, project_folder, self._team.size)
        self._checkpoints, self._curves = Checkpoints(folder, self._team), Curves(folder / "curves")
        self.student = TrainState(self.examples, project_folder, seed, self._team)
        self._packager = Packager(self.student.best, self.examples)
        self._progress = Progress(look_every=min(LOOK_STEPS_MIN, spec.training.first_release_steps))
        self._generation, self._start = 0, "new"
        self.feed = self._resume(
            lambda: BatchLoader(self.examples, catalog, self._checkpoints.rows_folder, self._team, seed, clock)
        )
        self.student.join_team()
        self._best: tuple[int, Score] | None = None  # With the state of the held-out rows that it was found on.
        self._losses: list[float] = []
        self._offered_at = clock() if self.student.steps else -math.inf
        self._saved_at, self._saved = clock(), self._mark()
        self._samples = 0
        self.idle = self._replaying = False

    def step(self) -> Candidate | None:
        deadline = self._clock() + STEP_S
        if erased := bool(self._team.gather([self.feed.follow()]).any()):
            self._progress.unoffered |= self._progress.unsettled  # A candidate that waits carries held-out samples.
            self._progress.samples_passed = 0  # What is left may teach something else, as after a rollback.
            self.student.last_rows = np.zeros(2, self.examples.dtype)
        while self._train(is_late=self._clock() > deadline):
            pass
        rested = self._progress.look_is_due(self.student.steps) and self._look()
        candidate = self._offer() if self._team.leads else None
        waited = self._clock() - self._saved_at >= self.spec.training.checkpoint_every_s
        settled = self.idle and self._saved[0] and not self._progress.owes_candidate
        if self._team.gather([erased or rested or settled or (waited and self._mark() != self._saved)]).any():
            self.checkpoint()
        return candidate

    def judge(self, version: Version) -> Score | None:
        return self.feed.held_out.judge(version)

    def status(self) -> dict[str, Any]:
        progress = self._progress
        state = "passes" if self.feed.is_replaying else "training"
        if self.idle or self.feed.pace.phase is Phase.FILLING:
            state = "no data" if not self._samples else "filling" if self.feed.pace.phase is Phase.FILLING else "idle"
        return {
            "state": state,
            "start": self._start,
            "task": self.spec.task,
            "device": str(self.student.live.device),
            "ranks": self._team.size,
            "steps": self.student.steps,
            "samples": self._samples,
            "held_out_samples": len(self.feed.held_out),
            "passes": round(float(progress.passes), 1),
            "suspect_share": round(self.student.live.suspicion.share, 3),
            **progress.status(),
            "buffers": self.feed.status(),
        }

    def checkpoint(self) -> None:
        self._generation += 1
        header = CheckpointHeader(self._generation, self._settings, self._progress)
        self._checkpoints.write(header, self.student.snapshot(), self.feed.snapshot())
        self.feed.buffers.rotate()
        self._saved_at, self._saved = self._clock(), self._mark()

    def held_shards(self, cids: Collection[bytes]) -> dict[str, set[bytes]]:
        holders = self.feed.holders() | {"last_batch": self.student.last_rows[SOURCE]}
        with contextlib.suppress(MalformedError):  # None has been written yet.
            holders["checkpoint"] = self.feed.saved_sources(self._checkpoints.read_samples(self._generation))
        by_source = {source_of(cid): cid for cid in cids}
        return {
            name: {by_source[source] for source in by_source.keys() & sources.tolist()}
            for name, sources in holders.items()
        }

    def _buffers(self) -> BalancedBuffers:
        return self.feed.buffers

    def _mark(self) -> tuple[bool, int, int]:
        return self._progress.owes_candidate, self.student.steps, self.feed.samples

    def _train(self, *, is_late: bool) -> bool:
        """Train on one lesson, if any rank has one. Returns whether to go straight on."""
        feed, progress, team = self.feed, self._progress, self._team
        lesson = feed.next(passes=progress.passing)
        own = [lesson is not None, feed.busy, feed.is_replaying, feed.samples, len(feed.held_out), is_late]
        ready, busy, replaying, samples, judged, late = team.gather(own).T
        self._samples = int(samples.sum()) or int(judged[0]) * (self.spec.benchmark is None)
        self._replaying, was_passing = bool(replaying.all()), progress.passing
        progress.notice(self._samples, self.student.steps)
        self.idle = not (ready.any() or busy.any() or progress.passing > was_passing)
        if ready.any():
            shares = ready * (samples + 1 if self._replaying else 1)  # Or a rank with few shards would count more.
            weight = float(shares[team.rank] * team.size / shares.sum())
            self._losses.append(self.student.train(lesson, weight, int(ready.argmax())))
            if self._replaying:
                progress.passes += float(ready.sum()) * self.spec.training.batch_size / max(self._samples, 1)
        return not (self.idle or late[0] or progress.look_is_due(self.student.steps))

    def _resume(self, new_feed: Callable[[], BatchLoader]) -> BatchLoader:
        has_samples = self._team.leads and self._resume_student()
        told = self._team.tell(encode((self._generation, has_samples, self._progress)))
        self._generation, has_samples, self._progress = decode(told, tuple[int, bool, Progress])
        try:
            if has_samples:
                feed = new_feed()
                feed.restore(self._checkpoints.read_samples(self._generation))
                return feed
        except MalformedError as error:
            self._start += f"; the buffers are filled again, because {error}"
        finally:
            log.info("model %r: %s", self.name, self._start)
        self._checkpoints.discard_samples()
        return new_feed()

    def _resume_student(self) -> bool:
        """Take up the checkpoint as far as today's settings allow. Returns whether its samples are still of use."""
        try:
            if (found := self._checkpoints.read()) is None:
                return False
        except MalformedError as error:
            self._start = f"new, because {error}"
            return False
        header, weights = found
        self._generation, change = header.generation, change_between(header.settings, self._settings)
        adopted = f"adopted a change of {', '.join(change.keys)}"
        if change.needs_new_model or not self.student.restore(weights):
            self._start = f"{adopted}, which needs a new model"
            return False
        self._progress = header.progress
        self._progress.unoffered |= self._progress.unsettled
        self._start = f"resumed at step {self.student.steps}" + f", and {adopted}" * bool(change.keys)
        if change.keys:
            self._progress.samples_passed = 0
        return not change.needs_new_samples

    def _judging_rows(self) -> Array:
        """The held-out rows or, until an episode is held out, some of those that the model trains on."""
        held, others = self.feed.held_out.rows, self.feed.replay.rows
        others = others if len(others) else self.student.last_rows
        return held if len(held) else others[:: len(others) // UNJUDGED_ROWS + 1]

    def _look(self) -> bool:
        """Judge the average, and keep it if it is the best. Returns whether passes have now stopped."""
        progress, student, size = self._progress, self.student, self.spec.training.batch_size * self._team.size
        exhausted = False
        if self._team.leads:
            rows, judged = self._judging_rows(), bool(len(self.feed.held_out))
            student.finish_average(rows)
            found, state = student.score(student.average, rows), self.feed.held_out.changes
            if progress.improved_at and (self._best is None or self._best[0] != state or not judged):
                self._best = state, student.score(student.best, rows)
            measure = student.live.stopping_measure(next(iter(found.totals)))
            gain = None if self._best is None else found.gain_over(self._best[1], measure)
            if self._best is None or gain is None or gain.mean > GAIN_MIN:
                student.keep_average()
                self._best, progress.improved_at, progress.unoffered = (state, found), student.steps, True
            progress.scores = self._best[1].means() if judged else {}
            self._curves.add(progress, student.steps, float(np.nan_to_num(np.mean(self._losses))), found.means())
            progress.plan_look(student.steps, self._samples, len(rows), size, self.spec.training.first_release_steps)
            exhausted = self._replaying and progress.is_exhausted(
                student.steps, steps_a_pass=self._samples / size, judged=judged
            )
        self._losses.clear()
        verdict = self._team.gather([exhausted, progress.look_every])[0]
        exhausted, progress.look_every = bool(verdict[0]), int(verdict[1])
        progress.looked_at = student.steps
        if exhausted:
            progress.passing = False
            student.return_to_best()
        return exhausted

    def _offer(self) -> Candidate | None:
        progress, settings = self._progress, self.spec.training
        due = self._clock() - self._offered_at >= settings.release_every_s
        resting = self.idle and self.feed.pace.phase is Phase.SHORT
        if not progress.unoffered or not (resting or (due and progress.looked_at >= settings.first_release_steps)):
            return None
        if not (exported := self._try_export(lambda: self._packager.pack(self._judging_rows()), self._clock())):
            return None
        dataset = self._catalog.commit(f"Training of {self.name}, at step {progress.improved_at}")
        progress.note_candidate()
        self._offered_at = self._clock()
        described = {key: msgspec.json.decode(value) for key, value in self._settings.items() if key != "fields"}
        return Candidate(*exported, dict(progress.scores), described, dataset.name)
