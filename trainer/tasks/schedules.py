"""When to train on samples again, when to evaluate, and when to offer a candidate."""

import abc
from collections.abc import Callable
from typing import Any

import msgspec

from peerloom.node.releases.model_spec import TrainingSpec

GROWTH_MIN = 1.02  # A dataset that has grown less is not worth further epochs.
PATIENCE_STEPS_MIN = 160
PATIENCE_EVALUATIONS = 3
EVALUATION_STEPS_MIN = 16
TRAINED_PER_JUDGED = 32  # Rows. Judging one costs about a third as much as training on one.
UNJUDGED_EPOCHS_MAX = 10  # With no held-out episode, nothing else would stop the model from memorizing.


class Progress(msgspec.Struct):
    """Part of a checkpoint's header, where some fields have other names."""

    evaluated_at: int = msgspec.field(default=0, name="looked_at")  # Steps, like the next three.
    evaluate_every: int = msgspec.field(default=EVALUATION_STEPS_MIN, name="look_every")
    improved_at: int = 0
    epochs_from: int = msgspec.field(default=0, name="passes_from")
    in_epochs: bool = msgspec.field(default=False, name="passing")
    epochs: float = msgspec.field(default=0.0, name="passes")
    epoch_samples: int = msgspec.field(default=0, name="samples_passed")  # The dataset's size when epochs last began.
    unoffered: bool = False  # The best weights have been in no candidate.
    unsettled: bool = False  # The last candidate has been neither released nor refused.
    candidates: int = 0
    scores: dict[str, float] = msgspec.field(default_factory=dict)
    curve: list[tuple[int, float, float]] = msgspec.field(default_factory=list)  # Steps, loss and held-out score.

    @property
    def owes_candidate(self) -> bool:
        return self.unoffered or self.unsettled

    def note_candidate(self) -> None:
        self.unoffered, self.unsettled, self.candidates = False, True, self.candidates + 1


class Schedule(abc.ABC):
    """Every rank has one and asks it the same questions, except that only the main rank calls `plan`."""

    progress: Progress

    @abc.abstractmethod
    def may_repeat(self, steps: int) -> bool:
        """Whether to train on samples that have been trained on before."""

    def notice(self, samples: int, steps: int, repeated_batches: int) -> None:  # noqa: B027
        """Before each step: the samples of all ranks, and how many of its batches are part of a further epoch."""

    @abc.abstractmethod
    def revise(self, steps: int) -> None:
        """The settings have changed since the checkpoint, so more training is due."""

    @abc.abstractmethod
    def evaluation_is_due(self, steps: int) -> bool: ...

    def plan(self, steps: int, samples: int, ranks: int, evaluated: int, *, held_out: bool) -> bool:
        """After an evaluation on `evaluated` samples. Returns whether further epochs have stopped helping."""
        return False

    @abc.abstractmethod
    def release_is_due(self, steps: int, since_last_s: float) -> bool:
        """Whether to offer new best weights although training goes on."""

    def offer_is_due(self, steps: int, since_last_s: float, *, has_samples: bool, is_finished: bool) -> bool:
        """Whether to offer new best weights now. `is_finished` says that there is nothing more to train on."""
        return has_samples and (is_finished or self.release_is_due(steps, since_last_s))

    def status(self) -> dict[str, Any]:
        progress = self.progress
        return {
            "candidates": progress.candidates,
            "candidate_waits": progress.owes_candidate,
            "scores": dict(progress.scores),
            "curve": [dict(zip(("steps", "loss", "score"), point, strict=True)) for point in progress.curve],
        }


class EarlyStopping(Schedule):
    """Runs epochs until the held-out score stops rising, and again whenever the dataset has grown."""

    def __init__(self, settings: TrainingSpec, batch_samples: Callable[[], int] | None = None) -> None:
        """`batch_samples` says how large batches are, where that is not `batch_size`."""
        self._settings, self._batch_samples = settings, batch_samples or (lambda: settings.batch_size)
        self.progress = Progress(evaluate_every=min(EVALUATION_STEPS_MIN, settings.first_release_steps))

    def may_repeat(self, steps: int) -> bool:
        return self.progress.in_epochs

    def notice(self, samples: int, steps: int, repeated_batches: int) -> None:
        progress = self.progress
        progress.epochs += repeated_batches * self._batch_samples() / max(samples, 1)
        if not progress.in_epochs and samples > GROWTH_MIN * progress.epoch_samples:
            progress.in_epochs, progress.epoch_samples, progress.epochs_from = True, samples, steps

    def revise(self, steps: int) -> None:
        self.progress.epoch_samples = 0

    def evaluation_is_due(self, steps: int) -> bool:
        return steps - self.progress.evaluated_at >= self.progress.evaluate_every

    def plan(self, steps: int, samples: int, ranks: int, evaluated: int, *, held_out: bool) -> bool:
        """Evaluates often at first and on a small dataset, which is soon overfitted, and otherwise as often as is
        cheap. The longer that epochs have helped, the more patience they get."""
        progress, step_samples = self.progress, self._batch_samples() * ranks
        cheap = max(EVALUATION_STEPS_MIN, min(TRAINED_PER_JUDGED * evaluated, samples) // step_samples)
        progress.evaluate_every = min(cheap, max(steps, self._settings.first_release_steps - steps))
        unjudged_steps_max = max(PATIENCE_STEPS_MIN, UNJUDGED_EPOCHS_MAX * samples / step_samples)
        if not held_out and steps - progress.epochs_from >= unjudged_steps_max:
            return True
        helped = progress.improved_at - progress.epochs_from
        patience = max(PATIENCE_STEPS_MIN, PATIENCE_EVALUATIONS * progress.evaluate_every, helped / 4)
        return steps - max(progress.improved_at, progress.epochs_from) >= patience

    def release_is_due(self, steps: int, since_last_s: float) -> bool:
        settings = self._settings
        return since_last_s >= settings.release_every_s and self.progress.evaluated_at >= settings.first_release_steps

    def status(self) -> dict[str, Any]:
        return {"passes": round(self.progress.epochs, 1), **super().status()}
