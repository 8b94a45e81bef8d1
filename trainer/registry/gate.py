"""The offline gate. It scores the version that players would get, which a lossy diff makes differ from the candidate.

A diff's fidelity limits bound how far outputs move, and not what that does to the score. So a diff that costs too much
of the score is made again under tighter limits, and in the end with no loss. This blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peerloom.node.models import Version
from peerloom.node.releases.model_spec import DiffSpec
from peerloom.trainer.candidate import MATCH_TOLERANCE, Candidate, Judge, Score

if TYPE_CHECKING:
    from peerloom.trainer.diffs import Diff

GAIN_LOST_MAX = 0.2  # The share of a candidate's gain over the stable version that its diff may cost.
_TIGHTENINGS = (1, 3, 10)  # How many times smaller the error of each try is.


@dataclass(frozen=True)
class OfflineGate:
    judge: Judge | None
    has_stable: bool
    stable_score: Score | None
    admits_worse: bool = False

    def score(self, version: Version) -> Score | None:
        return self.judge(version) if self.judge else None

    def passes(self, score: Score | None) -> bool:
        if self.stable_score is None:
            return True
        return score is not None and (self.admits_worse or score.at_least(self.stable_score))

    def reason(self, score: Score | None) -> str:
        if not self.has_stable:
            return "the first version"
        if self.stable_score is None:
            return "not compared on held-out data"
        if score is None:
            return "it cannot be scored on held-out data, since its inputs or outputs are not the model's"
        return f"held-out score {score.value:.4g} against the stable version's {self.stable_score.value:.4g}"

    def compress(
        self, candidate: Candidate, score: Score | None, base: Version | None, spec: DiffSpec, hint: float
    ) -> tuple["Diff", Score | None]:
        """The first diff that passes and keeps the gain of a candidate with this score, and the score of its result."""
        gain = score.gain_over(self.stable_score) if score and self.stable_score else None
        loss_max = max(MATCH_TOLERANCE, GAIN_LOST_MAX * gain.mean if gain else 0)
        for diff in _diffs(candidate, base, spec, hint):
            if diff.version.hash == candidate.version.hash:
                return diff, score
            shipped = self.score(diff.version)
            loss = score.gain_over(shipped) if score and shipped else None
            if self.passes(shipped) and (loss is None or loss.mean <= loss_max):
                return diff, shipped
        raise AssertionError("a lossless diff gives the candidate itself")


def _diffs(candidate: Candidate, base: Version | None, spec: DiffSpec, hint: float) -> Iterator["Diff"]:
    """Diffs to the candidate, each more exact than the one before. The last is lossless."""
    from peerloom.trainer.diffs import Fidelity, make_diff  # Loads onnx, which the other orders do without.

    for times in () if spec.lossless else _TIGHTENINGS:
        limits = Fidelity(spec.kl_max / times**2, spec.rms_max / times)  # A divergence grows as the error squared.
        yield make_diff(base, candidate.version, candidate.samples, limits, int8=spec.int8, hint=hint)
    yield make_diff(base, candidate.version)
