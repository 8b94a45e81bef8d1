"""When to look at the held-out score, when further passes are worth it, and when to offer a candidate."""

import msgspec

GAIN_MIN = 0.001  # A smaller rise of the score is not an improvement.
GROWTH_MIN = 1.02  # A dataset that has grown less is not worth new passes.
PATIENCE_STEPS_MIN = 160
PATIENCE_LOOKS = 3
LOOK_STEPS_MIN = 16
TRAINED_PER_JUDGED = 32  # Rows. Judging one costs about a third as much as training on one.
UNJUDGED_PASSES_MAX = 10  # With no held-out episode, nothing else would stop the model from memorizing.


class Progress(msgspec.Struct):
    looked_at: int = 0  # Steps, like the next three.
    look_every: int = LOOK_STEPS_MIN
    improved_at: int = 0
    passes_from: int = 0
    passing: bool = False
    passes: float = 0.0
    samples_passed: int = 0  # The size of the dataset when the last passes began.
    unoffered: bool = False  # The best weights have been in no candidate,
    unsettled: bool = False  # or in one that no one has dealt with.
    candidates: int = 0
    scores: dict[str, float] = msgspec.field(default_factory=dict)
    curve: list[tuple[int, float, float]] = msgspec.field(default_factory=list)  # Steps, loss and held-out score.

    @property
    def owes_candidate(self) -> bool:
        return self.unoffered or self.unsettled

    def note_candidate(self) -> None:
        self.unoffered, self.unsettled, self.candidates = False, True, self.candidates + 1

    def status(self) -> dict[str, object]:
        return {
            "candidates": self.candidates,
            "candidate_waits": self.owes_candidate,
            "scores": dict(self.scores),
            "curve": [dict(zip(("steps", "loss", "score"), point, strict=True)) for point in self.curve],
        }

    def notice(self, samples: int, steps: int) -> None:
        """Allow passes again if the dataset has grown enough."""
        if not self.passing and samples > GROWTH_MIN * self.samples_passed:
            self.passing, self.samples_passed, self.passes_from = True, samples, steps

    def look_is_due(self, steps: int) -> bool:
        return steps - self.looked_at >= self.look_every

    def plan_look(self, steps: int, samples: int, judged: int, batch_size: int, first_release_steps: int) -> None:
        """Often at first and on a small dataset, which is soon overfitted. Otherwise as often as is cheap."""
        self.looked_at = steps
        early = max(steps, first_release_steps - steps)
        self.look_every = min(early, max(LOOK_STEPS_MIN, min(TRAINED_PER_JUDGED * judged, samples) // batch_size))

    def is_exhausted(self, steps: int, *, steps_a_pass: float, judged: bool) -> bool:
        """Whether passes have stopped helping. The longer that they helped, the longer they may try."""
        patience = max(PATIENCE_STEPS_MIN, PATIENCE_LOOKS * self.look_every, (self.improved_at - self.passes_from) / 4)
        if not judged and steps - self.passes_from >= max(PATIENCE_STEPS_MIN, UNJUDGED_PASSES_MAX * steps_a_pass):
            return True
        return steps - max(self.improved_at, self.passes_from) >= patience
