"""When a model must be trained afresh, because its weights have learned from samples that were erased since.

A run is all training since the weights were last drawn at random. It ends once it has missed an erasure and is older
than most of `erase_within_days`. So no erasure waits longer than that, however late it is noticed, and a steady flow of
them costs one retraining in each period.

A model that starts from another holds what that one has learned. So it heeds the erasures in that model's stream too,
and if that model's run has already missed one, its own run ends at the same time.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from peerloom.datavault.datasets import Catalog
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import Message, check_format, decode, encode
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.registry.erasures import LAST_ERASURE, TRAINING_BEGAN
from peerloom.trainer.registry.rollout.times import time_text
from peerloom.trainer.training.checkpoint import CHECKPOINT_FILE

RUN_FORMAT = 1
DAY_S = 86400.0
RUN_SHARE = 2 / 3  # Of the period. The rest is for training and for the stages of a rollout.
TRAINING_SHARE = 1 / 10  # Of the period. After it, a run that new data keeps from going idle counts as finished.
_SAVE_EVERY_S = 3600.0
_UNKNOWN_AGE_S = 1e15


class TrainingRun(Message):
    last_erasure: int  # The newest one that had been logged when the run began.
    began_at: float
    age_s: float
    aged_at: float  # When `age_s` was right.
    format: int = RUN_FORMAT


def discard_weights(folder: Path) -> None:
    """Delete a model's weights, optimizer and statistics, so that it is trained afresh."""
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    shutil.rmtree(folder / "curves", ignore_errors=True)


class Retraining:
    """Only the main rank has one. Make it before the model's learner, which may then start with fresh weights."""

    def __init__(
        self, spec: ModelSpec, catalog: Catalog, folder: Path, seams: Seams, inherited_streams: Iterable[str] = ()
    ) -> None:
        """With no checkpoint, a new run begins. `inherited_streams` are those of the models that it starts from."""
        self._streams, self._period_s = {spec.stream, *inherited_streams}, spec.rollout.erase_within_days * DAY_S
        self._catalog, self._seams, self._file = catalog, seams, folder / "run.msgpack"
        self._last_erasure, now = max(map(catalog.last_erasure, self._streams)), seams.now()
        if (folder / CHECKPOINT_FILE).exists():
            self._run: TrainingRun = self._read() or TrainingRun(0, 0.0, _UNKNOWN_AGE_S, now)
            self._saved_age_s = self._run.age_s
        else:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._run = TrainingRun(self._last_erasure, now, 0.0, now)
            self._save()

    def inherit(self, source: "Retraining") -> None:
        """These weights started from the source's. If those have missed an erasure, so have these."""
        if source._due_in_s is not None and source._run.last_erasure < self._run.last_erasure:
            self._run = source._run
            self._save()

    @property
    def settings(self) -> dict[str, Any]:
        """What each candidate of this run says of it."""
        run = self._run
        return {LAST_ERASURE: run.last_erasure, TRAINING_BEGAN: time_text(run.began_at)} if run.last_erasure else {}

    @property
    def is_out_of_training_time(self) -> bool:
        return self._run.age_s >= TRAINING_SHARE * self._period_s

    def status(self) -> dict[str, float | None]:
        return {"retrains_in_days": None if self._due_in_s is None else round(self._due_in_s / DAY_S, 2)}

    def check(self) -> bool:
        """Whether the run must end now. A clock that jumps either way ages it, so a wrong one only hastens that."""
        now, run = self._seams.now(), self._run
        self._run = replace(run, age_s=run.age_s + abs(now - run.aged_at), aged_at=now)
        self._last_erasure = max(map(self._catalog.last_erasure, self._streams))
        if self._run.age_s - self._saved_age_s >= _SAVE_EVERY_S:
            self._save()
        return self._due_in_s == 0

    @property
    def _due_in_s(self) -> float | None:
        """None while the run has missed no erasure."""
        if self._last_erasure == self._run.last_erasure:
            return None
        return max(RUN_SHARE * self._period_s - self._run.age_s, 0.0)

    def _read(self) -> TrainingRun | None:
        try:
            run = decode(self._file.read_bytes(), TrainingRun)
            check_format("the record of a training run", run.format, RUN_FORMAT)
        except (FileNotFoundError, MalformedError):
            return None  # Then the weights may hold any erased sample.
        return run

    def _save(self) -> None:
        self._seams.disk.write(self._file, encode(self._run))
        self._saved_age_s = self._run.age_s
