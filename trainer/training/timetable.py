"""Gives each of the charter's models its turn to learn. It blocks, and loads torch only when a model needs it.

One model's failure stops no other. Under torchrun it stops the process, since the other ranks would wait for ever.
"""

import dataclasses
import logging
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peerloom.datavault.schema import Stream, schema_of
from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Bundle
from peerloom.node.releases.model_spec import ModelSpec, models_of
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate

if TYPE_CHECKING:
    from peerloom.trainer.tasks.levels.learner import LevelLearner
    from peerloom.trainer.training import Learner
    from peerloom.trainer.training.process_group import ProcessGroup
    from peerloom.trainer.training.retraining import Retraining

log = logging.getLogger(__name__)

RETRY_S = 30.0  # A failed model is tried again, since its cause may be a file or a dataset version that is mended.

Courses = dict[str, tuple[ModelSpec, Stream]]


def leave_cores_free() -> None:
    """Call before torch loads. Its threads spin while they wait, and would starve the rest of the machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(min(8, max(1, cores // 2))))


class Timetable:
    def __init__(self, studio: Studio) -> None:
        leave_cores_free()
        self._studio, self._folder = studio, studio.home / "training"
        self._courses: Courses | None = None
        self._failed_at: dict[str, float] = {}
        self._team: ProcessGroup | None = None
        self._in_turn = False
        self.learners: dict[str, Learner | LevelLearner] = {}
        self.retrainings: dict[str, Retraining] = {}  # On the first rank, for each learner.
        self.candidates: dict[str, Candidate] = {}  # Each model's newest, until the caller removes it.
        self.reports: dict[str, dict[str, Any]] = {}
        self.is_over = False  # The first rank has stopped.

    @property
    def is_out_of_step(self) -> bool:
        """Whether a turn failed under torchrun. The other ranks are then within it, and no collective call is safe."""
        return self._team is not None and self._in_turn

    def join_team(self) -> None:
        """Under torchrun, wait for the other ranks."""
        if self._team is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from peerloom.trainer.training.process_group import ProcessGroup

            self._team = ProcessGroup.join()

    def turn(self) -> bool:
        """One step for each model. Returns whether any has more to do."""
        self.join_team()
        self._in_turn = True
        courses = self._agree(self._own_courses())
        self.is_over = courses is None
        if courses is not None:
            self._enrol(courses)
            for name, (spec, _) in courses.items():
                if not spec.generator or self._leads:  # A generator trains on one rank.
                    self._try_step(name, spec)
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
        if self.is_out_of_step:
            return  # The last checkpoint stands.
        if self._team is not None and not self.is_over:
            self._agree(None)
        for name in list(self.learners):
            self._dismiss(name)
        if self._team is not None:
            self._team.leave()

    @property
    def _leads(self) -> bool:
        return self._team is None or self._team.leads

    def _own_courses(self) -> Courses:
        trust = self._studio.trust_store.current
        return {
            name: (spec, schema_of(trust).stream(spec.stream)) for name, spec in models_of(trust).items() if spec.task
        }

    def _agree(self, own: Courses | None) -> Courses | None:
        """Every rank follows the first one's charter. None is its order to stop."""
        if self._team is None:
            return own
        trust = self._studio.trust_store
        told = self._team.tell(encode((trust.current.bundle, own)))
        bundle, courses = decode(told, tuple[Bundle, Courses | None])
        trust.offer(bundle)
        return courses

    def _enrol(self, courses: Courses) -> None:
        if courses == self._courses:
            return
        for name, course in (self._courses or {}).items():
            if courses.get(name) != course:
                self._dismiss(name)
                self._failed_at.pop(name, None)
                self.reports.pop(name, None)
        self._courses = courses
        for folder in self._folder.glob("*"):
            if folder.name not in courses:
                self._discard_samples(folder.name)

    def _try_step(self, name: str, spec: ModelSpec) -> None:
        if name in self._failed_at and time.monotonic() - self._failed_at[name] < RETRY_S:
            return
        try:
            self._step(name, spec)
        except Exception as error:  # The studio's own module or loss may raise anything.
            if self._team is not None:
                raise
            report = {"state": "failed", "error": f"{type(error).__name__}: {error}"}
            if report != self.reports.get(name):
                log.error("model %r stops learning: %s", name, error, exc_info=not isinstance(error, PeerloomError))
            self.reports[name], self._failed_at[name] = report, time.monotonic()
            self._dismiss(name, checkpoint=False)
            self._discard_samples(name)

    def _step(self, name: str, spec: ModelSpec) -> None:
        if name not in self.learners:
            self._start(name, spec)
        retraining = self.retrainings.get(name)
        if self._must_retrain(spec, retraining):
            log.info("model %r has learned from erased samples, and is trained afresh", name)
            self._dismiss(name, checkpoint=False)
            self._start(name, spec, afresh=True)
            retraining = self.retrainings.get(name)
        learner = self.learners[name]
        candidate, report = learner.step(), learner.status()
        if retraining:
            if candidate:
                settings = candidate.settings | retraining.settings
                self.candidates[name] = dataclasses.replace(candidate, settings=settings, is_final=False)
            is_trained = report["state"] == "idle" or retraining.is_out_of_training_time
            if is_trained and (waiting := self.candidates.get(name)) and not waiting.is_final:
                self.candidates[name] = dataclasses.replace(waiting, is_final=True)
            report |= retraining.status()
        if learner.export_error:
            report |= {"state": "failed", "error": f"it trains on, but cannot be exported: {learner.export_error}"}
        self.reports[name] = report

    def _start(self, name: str, spec: ModelSpec, *, afresh: bool = False) -> None:
        self.reports.setdefault(name, {"state": "starting"})
        from peerloom.trainer.tasks.levels.learner import LevelLearner
        from peerloom.trainer.training import Learner
        from peerloom.trainer.training.retraining import Retraining

        studio, folder, seed = self._studio, self._folder / name, self._studio.seams.rng.randrange(2**31)
        if self._leads:  # The other ranks take its weights.
            self.retrainings[name] = Retraining(spec, studio.catalog, folder, studio.seams, afresh=afresh)
        self.learners[name] = (LevelLearner if spec.generator else Learner)(
            name, spec, studio.catalog, folder, project_folder=project_folder_of(studio), seed=seed
        )

    def _must_retrain(self, spec: ModelSpec, retraining: "Retraining | None") -> bool:
        """The first rank decides for all that train the model."""
        is_due = retraining is not None and retraining.check()
        return is_due if self._team is None or spec.generator else bool(self._team.gather([is_due])[0, 0])

    def _dismiss(self, name: str, *, checkpoint: bool = True) -> None:
        self.candidates.pop(name, None)
        self.retrainings.pop(name, None)
        if learner := self.learners.pop(name, None):
            learner.close(checkpoint=checkpoint)

    def _discard_samples(self, name: str) -> None:
        """With no Learner, nothing would apply an erasure to them."""
        shutil.rmtree(self._folder / name / "samples", ignore_errors=True)


def project_folder_of(studio: Studio) -> Path:
    """Where the studio's own modules are."""
    return studio.project_file.parent if studio.project_file else studio.home
