"""Gives each of the charter's models its turn to train, in one worker thread, and hands candidates to the registry.

One model's failure stops no other. Under torchrun it stops the process, since the other ranks would wait for ever.
Torch is loaded only when a model needs it.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import trio

from peerloom.datavault.schema import Stream, schema_of
from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.tasks import background, repeat
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Bundle
from peerloom.netflow.peer import Peer
from peerloom.node.releases.model_spec import ModelSpec, models_of, starting_models
from peerloom.node.studio import Studio
from peerloom.trainer import user_code
from peerloom.trainer.candidate import Candidate, Judge
from peerloom.trainer.registry import Decision, Registry
from peerloom.trainer.registry.released import awaited_version, released_version
from peerloom.trainer.tasks import load_task, task_class
from peerloom.trainer.training.scratch import remove_abandoned_scratch
from peerloom.trainer.user_code import project_folder_of

if TYPE_CHECKING:
    from peerloom.trainer.training.learner import Learner
    from peerloom.trainer.training.process_group import ProcessGroup
    from peerloom.trainer.training.recovery import Recovery
    from peerloom.trainer.training.retraining import Retraining

log = logging.getLogger(__name__)

RETRY_S = 30.0  # A failed model is tried again, since its cause may be a file or a dataset version that is mended.
SOURCE_WAIT_S = 600.0  # How long a model waits for the one that it starts from to finish training. A guess.
_IDLE_S = 0.5  # Other processes add to the vault too, so it is read this often even when no edge calls.
_DISK_RETRY_S = 5.0

Models = dict[str, tuple[ModelSpec, Stream]]


def leave_cores_free() -> None:
    """Call before torch loads. Its threads spin while they wait, and would starve the rest of the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(min(8, max(1, cores // 2))))


class TrainingScheduler:
    """The main rank calls `run`. The others only call `turn`, which blocks."""

    def __init__(self, studio: Studio, learns: bool = True) -> None:
        """Unless it `learns`, it only keeps the datasets up to date."""
        leave_cores_free()
        self._studio, self._folder, self._learns = studio, studio.home / "training", learns
        self._models: Models | None = None
        self._failed_at: dict[str, float] = {}
        self._waiting_since: dict[str, float] = {}  # Of models that wait for the one that they start from.
        self._group: ProcessGroup | None = None
        self._in_turn = False
        self._too_early: set[str] = set()  # Models whose candidate waits for a better one, or to become final.
        self._failed_game: dict[str, bytes | None] = {}  # The code of the game that a model's candidate failed in.
        self._submitted: set[str] = set()  # Models whose candidate is with the registry.
        self._decided: dict[str, tuple[Candidate, Decision | None]] = {}  # None if it must be submitted again.
        self._recoveries: dict[str, Recovery] = {}
        self._unreleased_erasures: dict[str, str] = {}
        self._retrainings: dict[str, Retraining] = {}  # On the main rank, for each learner.
        self.learners: dict[str, Learner] = {}
        self.candidates: dict[str, Candidate] = {}  # Each model's newest, until it is released or refused.
        self.reports: dict[str, dict[str, Any]] = {}
        self.datasets: dict[str, Any] = {}
        self.is_over = False  # The main rank has stopped.

    async def run(self, peer: Peer, registry: Registry) -> None:
        async def step() -> None:
            busy = await self._studio.seams.offload(self._refresh_and_turn, registry)
            for name, candidate in list(self.candidates.items()):
                if registry.accepts(name) and self._is_due(name):
                    learner, recovery = self.learners[name], self._recoveries.get(name)
                    candidate = dataclasses.replace(candidate, rollbacks=recovery.rollbacks if recovery else None)
                    self._submitted.add(name)
                    if learner.spec.evaluate:  # Games take long and need nothing of the learner, so training goes on.
                        nursery.start_soon(self._submit, peer, registry, name, candidate, learner.judge)
                    else:
                        await self._submit(peer, registry, name, candidate, learner.judge)
            while self._decided:
                name, decided = self._decided.popitem()
                self._conclude(name, *decided)
            if not busy:
                await trio.sleep(_IDLE_S)

        def on_disk_error(error: Exception) -> None:
            if self._is_out_of_step:
                raise error
            log.warning("training waits for the disk: %s", error)

        self._submitted, self._decided = set(), {}
        async with background() as nursery:
            await repeat(
                step, _DISK_RETRY_S, catch=(StorageError, OSError, sqlite3.OperationalError), on_error=on_disk_error
            )

    def status(self) -> dict[str, Any]:
        waiting = self._unreleased_erasures
        return {name: report | {"erasure": waiting.get(name)} for name, report in dict(self.reports).items()}

    def join_group(self) -> None:
        """Under torchrun, wait for the other ranks."""
        if self._group is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from peerloom.trainer.training.process_group import ProcessGroup

            self._group = ProcessGroup.join()

    def turn(self) -> bool:
        """One step for each model. Returns whether any has more to do."""
        self.join_group()
        self._in_turn = True
        trust = self._studio.trust_store.current
        specs = {name: spec for name, spec in models_of(trust).items() if spec.task}
        models = self._agree({name: (spec, schema_of(trust).stream(spec.stream)) for name, spec in specs.items()})
        self.is_over = models is None
        if models is not None:
            self._adopt(models)
            for name in sorted(models, key=lambda name: len(self._sources(name))):
                spec, stream = models[name]
                if self._is_main or task_class(spec).is_distributed:
                    self._try_step(name, spec, stream)
        self._in_turn = False
        return not all(learner.idle for learner in self.learners.values())

    def held_shards(self, cids: Collection[bytes]) -> dict[str, set[bytes]]:
        """Which of these shards training still has samples of, by "MODEL/HOLDER". Call it between turns."""
        return {
            f"{name}/{holder}": held
            for name, learner in self.learners.items()
            for holder, held in learner.held_shards(cids).items()
            if held
        }

    def close(self) -> None:
        if self._is_out_of_step:
            return  # The last checkpoint stands.
        if self._group is not None and not self.is_over:
            self._agree(None)
        for name in list(self.learners):
            self._stop(name)
        if self._group is not None:
            self._group.leave()

    @property
    def _is_out_of_step(self) -> bool:
        """Whether a turn failed under torchrun. The other ranks are then within it, and no collective call is safe."""
        return self._group is not None and self._in_turn

    @property
    def _is_main(self) -> bool:
        return self._group is None or self._group.is_main

    def _refresh_and_turn(self, registry: Registry) -> bool:
        self._studio.catalog.refresh()
        self.datasets = self._studio.catalog.status()
        busy, found = self._learns and self.turn(), {}
        for name, retraining in self._retrainings.items():
            if reason := registry.unreleased_erasure(name, retraining.settings):
                found[name] = reason
                if reason != self._unreleased_erasures.get(name):
                    log.warning("model %r: %s", name, reason)
        self._unreleased_erasures = found
        for name, recovery in self._recoveries.items():
            if recovery.follow(registry, stable_is_erased=name in found):
                self.candidates.pop(name, None)
        remove_abandoned_scratch(self._studio.home)
        return busy

    async def _submit(self, peer: Peer, registry: Registry, name: str, candidate: Candidate, judge: Judge) -> None:
        decision = None
        try:
            decision = await registry.submit(peer, name, candidate, judge=judge)
        except (UnreachableError, RefusedError) as error:
            log.info("the release of %r waits for the edges: %s", name, error)
            await trio.sleep(_IDLE_S)
        except (StorageError, OSError, sqlite3.OperationalError) as error:
            log.warning("the release of %r waits for the disk: %s", name, error)
            await trio.sleep(_DISK_RETRY_S)
        except PeerloomError as error:
            decision = Decision(str(error))
        self._decided[name] = candidate, decision

    def _conclude(self, name: str, candidate: Candidate, decision: Decision | None) -> None:
        """Between turns. While the candidate played its games, a newer one may have taken its place."""
        self._submitted.remove(name)
        if decision is None:
            return
        if not decision.released:
            level = logging.INFO if decision.retry or decision.version else logging.WARNING
            log.log(level, "a candidate for %r was not released: %s", name, decision.reason)
        if name in self._recoveries:
            self._recoveries[name].note(decision)
        if (waiting := self.candidates.get(name)) is None or waiting.version is not candidate.version:
            return
        if decision.failed_game:
            self._failed_game[name] = self._game_code(name)
        elif not decision.retry:
            del self.candidates[name]
            self.learners[name].settle()
        elif not waiting.is_final:
            self._too_early.add(name)

    def _is_due(self, name: str) -> bool:
        """Whether to submit the model's candidate. One that failed a game waits for an edit of the game's file."""
        is_failed = name in self._failed_game and self._failed_game[name] == self._game_code(name)
        return not (is_failed or name in self._too_early or name in self._submitted)

    def _game_code(self, name: str) -> bytes | None:
        with contextlib.suppress(UsageError):
            return user_code.source(self.learners[name].spec.evaluate or "", project_folder_of(self._studio))[1]
        return None

    def _agree(self, own: Models | None) -> Models | None:
        """Every rank follows the main rank's charter. None tells them to stop."""
        if self._group is None:
            return own
        trust = self._studio.trust_store
        shared = self._group.broadcast(encode((trust.current.bundle, own)))
        bundle, models = decode(shared, tuple[Bundle, Models | None])
        trust.offer(bundle)
        return models

    def _adopt(self, models: Models) -> None:
        if models == self._models:
            return
        for name, model in (self._models or {}).items():
            if models.get(name) != model:
                self._stop(name)
                self._failed_at.pop(name, None)
                self.reports.pop(name, None)
        self._models = models
        for folder in self._folder.glob("*"):
            if folder.name not in models:
                self._discard_samples(folder.name)

    def _try_step(self, name: str, spec: ModelSpec, stream: Stream) -> None:
        if name in self._failed_at and time.monotonic() - self._failed_at[name] < RETRY_S:
            return
        try:
            self._step(name, spec, stream)
        except Exception as error:  # The studio's own module or loss may raise anything.
            if self._group is not None:
                raise
            report = {"state": "failed", "error": f"{type(error).__name__}: {error}"}
            if report != self.reports.get(name):
                log.error("model %r stops learning: %s", name, error, exc_info=not isinstance(error, PeerloomError))
            self.reports[name], self._failed_at[name] = report, time.monotonic()
            self._stop(name, checkpoint=False)
            self._discard_samples(name)

    def _step(self, name: str, spec: ModelSpec, stream: Stream) -> None:
        if name not in self.learners and not self._start(name, spec, stream):
            return
        if self._must_retrain(name):
            from peerloom.trainer.training.retraining import discard_weights

            log.info("model %r has learned from erased samples, and is trained afresh", name)
            self._stop(name, checkpoint=False)
            if self._is_main:
                discard_weights(self._folder / name)
            if not self._start(name, spec, stream):
                return
        learner = self.learners[name]
        candidate, report = learner.step(), learner.status()
        if retraining := self._retrainings.get(name):
            if candidate:
                settings = candidate.settings | retraining.settings
                self.candidates[name] = dataclasses.replace(candidate, settings=settings, is_final=False)
                self._too_early.discard(name)
                self._failed_game.pop(name, None)
            has_finished = report["state"] == "idle" and not spec.task_entry.learns_by_playing  # It waits for play.
            is_trained = has_finished or retraining.is_out_of_training_time
            if is_trained and (waiting := self.candidates.get(name)) and not waiting.is_final:
                self.candidates[name] = dataclasses.replace(waiting, is_final=True)
                self._too_early.discard(name)
            report |= retraining.status()
        if learner.export_error:
            report |= {"state": "failed", "error": f"it trains on, but cannot be exported: {learner.export_error}"}
        self.reports[name] = report

    def _start(self, name: str, spec: ModelSpec, stream: Stream) -> bool:
        """Returns False if the model must wait."""
        self.reports.setdefault(name, {"state": "starting"})
        from peerloom.trainer.training.learner import Learner
        from peerloom.trainer.training.recovery import Recovery
        from peerloom.trainer.training.retraining import Retraining

        studio, folder, seed = self._studio, self._folder / name, self._studio.seams.rng.randrange(2**31)
        reason = self._reason_to_wait(name, spec) if self._is_main else None
        if self._main_decides(spec, reason is not None):
            self.reports[name] = {"state": "waiting", "start": reason}
            self._discard_samples(name)
            return False
        self._waiting_since.pop(name, None)
        if self._is_main:  # The other ranks take its weights.
            streams = [each.stream for each in self._sources(name)]
            self._retrainings[name] = Retraining(spec, studio.catalog, folder, studio.seams, streams)
            if source := self._retrainings.get(spec.starting_model or ""):
                self._retrainings[name].inherit(source)
        task = load_task(name, spec, stream, project_folder_of(studio))
        released = functools.partial(released_version, studio)
        self.learners[name] = Learner(task, studio.catalog, folder, seed=seed, released=released)
        if spec.task_entry.learns_by_playing:
            self._recoveries[name] = Recovery(self.learners[name], released)
        return True

    def _sources(self, name: str) -> list[ModelSpec]:
        """The trained models whose weights this one inherits, nearest first."""
        specs = {each: spec for each, (spec, _) in (self._models or {}).items()}
        return [specs[each] for each in starting_models(name, specs)]

    def _reason_to_wait(self, name: str, spec: ModelSpec) -> str | None:
        """A new model that starts from another needs a stable version of it that is fit to start from."""
        from peerloom.trainer.training.checkpoint import CHECKPOINT_FILE

        source = spec.starting_model
        if source is None or (self._folder / name / CHECKPOINT_FILE).exists():
            return None
        now, run = time.monotonic(), {}
        waited_s = now - self._waiting_since.setdefault(name, now)
        if self._sources(name):
            if source not in self.learners:
                return f"once {source!r} has started"
            run = self._retrainings[source].settings
            is_busy = self.reports[source]["state"] not in ("idle", "no data") or source in self.candidates
            if is_busy and waited_s < SOURCE_WAIT_S:
                return f"once {source!r} has finished training"
        return awaited_version(self._studio, source, run)

    def _must_retrain(self, name: str) -> bool:
        is_due = name in self._retrainings and self._retrainings[name].check()
        return self._main_decides(self.learners[name].spec, is_due)

    def _main_decides(self, spec: ModelSpec, own: bool) -> bool:
        """The main rank's answer, for all ranks that train the model."""
        if self._group is None or not task_class(spec).is_distributed:
            return own
        return bool(self._group.gather([own])[0, 0])

    def _stop(self, name: str, *, checkpoint: bool = True) -> None:
        self.candidates.pop(name, None)
        self._retrainings.pop(name, None)
        self._recoveries.pop(name, None)
        if learner := self.learners.pop(name, None):
            learner.close(checkpoint=checkpoint)

    def _discard_samples(self, name: str) -> None:
        """With no Learner, nothing would apply an erasure to them."""
        shutil.rmtree(self._folder / name / "samples", ignore_errors=True)
