"""The training loop of every task. It trains one model a short step at a time, blocks, and is driven by one thread.

Under torchrun every rank has a Learner and makes the same calls. The main rank evaluates and offers candidates.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import MalformedError, PeerloomError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.models import Version
from peerloom.trainer.candidate import Candidate, Score
from peerloom.trainer.data.examples import source_of
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import Released, Task, TrainingContext
from peerloom.trainer.tasks.schedules import Progress
from peerloom.trainer.tasks.starting_weights import load_weights, start_from
from peerloom.trainer.training.checkpoint import CheckpointHeader, Checkpoints
from peerloom.trainer.training.curves import Curves
from peerloom.trainer.training.process_group import ProcessGroup
from peerloom.trainer.training.state import TrainState

log = logging.getLogger(__name__)

STEP_S = 0.3
EXPORT_RETRY_S = 30.0
PLAYING_COMMIT_EVERY_S = 3600.0  # Dataset versions stay for good, so candidates that come all the time make few.
GAIN_MIN = 0.001  # A smaller rise of the score is not an improvement.


class Learner:
    def __init__(
        self,
        task: Task[Any],
        catalog: Catalog,
        folder: Path,
        *,
        seed: int = 0,
        clock: Callable[[], float] = time.monotonic,
        released: Released = lambda model, version=None: None,
        dry_run: bool = False,
    ) -> None:
        """`seed` counts unless the project file has one. `released` reads the registry, as for `start_from`.

        A `dry_run` offers no candidate and writes no checkpoint.
        """
        seed = seed if task.spec.training.seed is None else task.spec.training.seed
        self.task, self.name, self.spec, self._schedule = task, task.name, task.spec, task.schedule
        self._catalog, self._clock, self._dry_run = catalog, clock, dry_run
        self._committed_at = -math.inf
        self._group = group = ProcessGroup(alone=not task.is_distributed)
        self._settings = task.settings(group.size)
        self._checkpoints, self._curves = Checkpoints(folder, group), Curves(folder / "curves")
        self.state = TrainState(task, seed, group)
        self._generation, self._start = 0, "new"
        self.loader = self._resume(
            TrainingContext(catalog, self._checkpoints.rows_folder, group.rank, group.size, seed, clock, released)
        )
        self.state.join_group()
        self.judge = task.judge(catalog)
        self.idle = False  # After a step: there is nothing to do until time passes or data comes.
        self.export_error: str | None = None  # Why the last export failed, if it did.
        self._best: tuple[int, Score] | None = None  # With the loader's `held_out_changes` when it was scored.
        self._losses: list[float] = []
        self._offered_at, self._export_failed_at = clock() if self.state.steps else -math.inf, -math.inf
        self._saved_at, self._saved = clock(), self._mark()
        self._samples, self._all_repeat = 0, False  # Over all ranks.

    @property
    def progress(self) -> Progress:
        return self._schedule.progress

    def step(self) -> Candidate | None:
        """Work for about `STEP_S`."""
        deadline, progress = self._clock() + STEP_S, self.progress
        if erased := bool(self._group.gather([self.loader.follow()]).any()):
            progress.unoffered |= progress.unsettled  # A candidate that waits carries samples.
            progress.epoch_samples = 0  # What is left may teach something else, as after a rollback.
        with self.state.own_randomness():
            while self._train(is_late=self._clock() > deadline):
                pass
        stopped = self._schedule.evaluation_is_due(self.state.steps) and self.evaluate()
        candidate = self._offer() if self._group.is_main and not self._dry_run else None
        waited = self._clock() - self._saved_at >= self.spec.training.checkpoint_every_s
        settled = self.idle and self._saved[0] and not progress.owes_candidate
        is_milestone = erased or stopped or settled or candidate is not None
        if self._group.gather([is_milestone or (waited and self._mark() != self._saved)]).any():
            self.checkpoint()
        return candidate

    def evaluate(self) -> bool:
        """Score the average, and keep it if it is the best. Returns whether training has now stopped early."""
        progress, steps, exhausted = self.progress, self.state.steps, False
        if not self._group.is_main:
            self._losses.clear()
        elif score := self._keep_if_best():
            self._add_to_curves(score.means())
            evaluated, held_out = int(score.weights.sum()), bool(self.loader.held_out_samples)
            exhausted = self._schedule.plan(steps, self._samples, self._group.size, evaluated, held_out=held_out)
        elif played := self.task.played_scores():
            progress.scores = played
            self._add_to_curves(played, "played")
        stops, every = self._group.gather([exhausted and self._all_repeat, progress.evaluate_every])[0]
        progress.evaluated_at, progress.evaluate_every = steps, int(every)
        if stops:
            progress.in_epochs = False
            self.state.return_to_best()
        return bool(stops)

    def pack(self) -> Candidate | None:
        """The best weights as a candidate. None if the export fails, or failed a moment ago: training goes on."""
        if self._clock() - self._export_failed_at < EXPORT_RETRY_S:
            return None
        try:
            version, samples = self.task.pack(self.state.best)
        except Exception as error:  # The studio's own module may raise anything.
            if (text := f"{type(error).__name__}: {error}") != self.export_error:
                is_unforeseen = not isinstance(error, PeerloomError)
                log.error("model %r cannot be exported, and trains on: %s", self.name, error, exc_info=is_unforeseen)
            self.export_error, self._export_failed_at = text, self._clock()
            return None
        progress, self.export_error = self.progress, None
        if self._best is None and (score := self.judge(version)):  # No evaluation of this run has scored the weights.
            progress.scores = score.means()
            self._add_to_curves(score.means())
        dataset = ""
        if not self.spec.task_entry.learns_by_playing or self._clock() - self._committed_at >= PLAYING_COMMIT_EVERY_S:
            dataset = self._catalog.commit(f"Training of {self.name}, at step {progress.improved_at}").name
            self._committed_at = self._clock()
        progress.note_candidate()
        self._offered_at = self._clock()
        settings = self.task.describe(self._settings, self.state.steps)
        return Candidate(version, samples, dict(progress.scores), settings, dataset)

    def return_to(self, version: Version) -> None:
        """Go on from a released version's weights. What no version holds, such as a value network, stays."""
        load_weights(self.state.live, version.tensors, f"version {version.hash[:12]}")
        self.state.copy_live()
        self.loader.drop_prepared()
        self.progress.unoffered = self.progress.unsettled = False
        self.checkpoint()

    def settle(self) -> None:
        """The last candidate has been released or refused. Until this is called, a restart offers it again."""
        self.progress.unsettled = False

    def status(self) -> dict[str, Any]:
        loader, state = self.loader, "passes" if self.loader.is_repeating else "training"
        if self.idle or loader.is_filling:
            state = "no data" if not (self._samples or loader.busy) else "filling" if loader.is_filling else "idle"
        return {
            "state": state,
            "start": self._start,
            "task": self.spec.task,
            "device": str(self.state.live.device),
            "ranks": self._group.size,
            "steps": self.state.steps,
            "samples": self._samples,
            **self.task.status(self.state.live),
            **self._schedule.status(),
            **loader.status(),
        }

    def checkpoint(self) -> None:
        if self._dry_run:
            return
        self._generation += 1
        header = CheckpointHeader(self._generation, self._settings, self.progress)
        self._checkpoints.write(header, self.state.snapshot() | self.task.snapshot(), self.loader.snapshot())
        self.loader.after_checkpoint()
        self._saved_at, self._saved = self._clock(), self._mark()

    def held_shards(self, cids: Collection[bytes]) -> dict[str, set[bytes]]:
        """For each thing that holds samples, in memory or on disk, those of these shards that it has rows of."""
        holders = self.loader.holders()
        with contextlib.suppress(MalformedError):  # No checkpoint has been written yet.
            holders |= self.loader.saved_holders(self._checkpoints.read_samples(self._generation))
        by_source = {source_of(cid): cid for cid in cids}
        return {
            name: {by_source[source] for source in by_source.keys() & sources.tolist()}
            for name, sources in holders.items()
        }

    def close(self, *, checkpoint: bool = True) -> None:
        try:
            if checkpoint:
                self.checkpoint()
        finally:
            self._curves.close()
            self.loader.close()

    def _mark(self) -> tuple[bool, int, int]:
        """Changes whenever there is something new to checkpoint."""
        return self.progress.owes_candidate, self.state.steps, self.loader.samples

    def _train(self, *, is_late: bool) -> bool:
        """Train on one batch, if any rank has one. Returns whether to go straight on."""
        loader, schedule, group, steps = self.loader, self._schedule, self._group, self.state.steps
        could_repeat = schedule.may_repeat(steps)
        batch = loader.next(may_repeat=could_repeat)
        own = [batch is not None, loader.busy, loader.is_repeating, loader.samples, loader.held_out_samples, is_late]
        ready, busy, repeating, samples, held_out, late = group.gather(own).T
        self._samples = int(samples.sum()) or int(held_out[0]) * (self.spec.benchmark is None)
        self._all_repeat = bool(repeating.all())
        schedule.notice(self._samples, steps, int(ready.sum()) * self._all_repeat)
        self.idle = not (ready.any() or busy.any() or schedule.may_repeat(steps) > could_repeat)
        if ready.any():
            shares = ready * (samples + 1 if self._all_repeat else 1)  # Or a rank with few shards would count more.
            weight = float(shares[group.rank] * group.size / shares.sum())
            self._losses.append(
                self.state.train(
                    loader.filler() if batch is None else batch, weight, int(ready.argmax()), self._samples
                )
            )
        return not (self.idle or late[0] or schedule.evaluation_is_due(self.state.steps))

    def _keep_if_best(self) -> Score | None:
        """Returns the average's score."""
        task, state, progress = self.task, self.state, self.progress
        state.sync_statistics()
        task.calibrate(state.average)
        score = task.evaluate(state.average)
        changes, held_out = self.loader.held_out_changes, self.loader.held_out_samples
        if score and progress.improved_at and (self._best is None or self._best[0] != changes or not held_out):
            self._best = changes, task.evaluate(state.best) or score
        gain = None
        if score and self._best:
            gain = score.gain_over(self._best[1], state.live.stopping_measure(next(iter(score.totals))))
        if gain is None or gain.mean > GAIN_MIN:
            state.keep_average()
            self._best = (changes, score) if score else None
            progress.improved_at, progress.unoffered = state.steps, True
        if self._best:
            progress.scores = self._best[1].means() if held_out else {}
        return score

    def _add_to_curves(self, scores: dict[str, float], kind: str = "held_out") -> None:
        if self._losses:
            loss = float(np.nan_to_num(np.mean(self._losses)))
            self._curves.add(self.progress, self.state.steps, loss, scores, kind)
            self._losses.clear()

    def _offer(self) -> Candidate | None:
        is_finished = self.idle and not self.loader.is_filling
        is_due = self._schedule.offer_is_due(
            self.state.steps, self._clock() - self._offered_at, has_samples=bool(self._samples), is_finished=is_finished
        )
        return self.pack() if self.progress.unoffered and is_due else None

    def _resume(self, context: TrainingContext) -> Loader:
        has_samples = self._group.is_main and self._resume_weights()
        if self._group.is_main and self.spec.start_from and not self.state.steps:
            self._start += ", " + start_from(self.state.live, self.spec, self.task.project_folder, context.released)
            self.state.copy_live()
        shared = self._group.broadcast(encode((self._generation, has_samples, self.progress)))
        self._generation, has_samples, self._schedule.progress = decode(shared, tuple[int, bool, Progress])
        try:
            if has_samples:
                loader = self.task.open(context, self.state)
                loader.restore(self._checkpoints.read_samples(self._generation))
                return loader
        except MalformedError as error:
            self._start += f"; the buffers are filled again, because {error}"
        finally:
            log.info("model %r: %s", self.name, self._start)
        self._checkpoints.discard_samples()
        return self.task.open(context, self.state)

    def _resume_weights(self) -> bool:
        """Take up the checkpoint as far as today's settings allow. Returns whether its samples are still of use."""
        try:
            if (found := self._checkpoints.read()) is None:
                return False
            header, saved = found
            self._generation, change = header.generation, self.task.change_between(header.settings, self._settings)
            adopted = f"adopted a change of {change.description}"
            if not change.needs_new_model:
                saved = self.task.restore(saved, self.state.snapshot(), header.progress)
            if change.needs_new_model or not self.state.restore(saved, optimizer=not change.needs_new_optimizer):
                self._start = f"{adopted}, which needs a new model"
                return False
        except MalformedError as error:
            self._start = f"new, because {error}"
            return False
        self._schedule.progress = header.progress
        self.progress.unoffered |= self.progress.unsettled
        self._start = f"resumed at step {self.state.steps}"
        if change.description:
            self._start += f", and {adopted}"
            self._schedule.revise(self.state.steps)
        return not change.needs_new_samples
