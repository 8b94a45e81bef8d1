"""The gate. It judges the version that players would get, which a lossy diff makes differ from the candidate.

A diff's fidelity limits bound how far outputs move, and not what that does to the score. So a diff that costs too much
of the score is made again under tighter limits, and in the end with no loss. This blocks.
"""

from collections.abc import Callable, Iterator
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
class GateVerdict:
    passes: bool
    reason: str
    score: Score | None = None
    gain: float = 0.0  # Over the version that it was compared with.
    is_played: bool = False  # The score is of games or draws, which chance sways, and not of a fixed set of samples.
    failed_game: bool = False  # It crashed, hung or could not be loaded. The fault may be the game's.


Gate = Callable[[Version], GateVerdict]


def held_out_gate(judge: Judge | None, stable: Version | None, *, admits_worse: bool = False) -> Gate:
    stable_score = judge(stable) if judge and stable else None

    def gate(version: Version) -> GateVerdict:
        score = judge(version) if judge else None
        if stable_score is None:
            return GateVerdict(True, "not compared on held-out data" if stable else "the first version", score)
        if score is None:
            reason = "it cannot be scored on held-out data, since its inputs or outputs are not the model's"
            return GateVerdict(False, reason)
        reason = f"held-out score {score.value:.4g} against the stable version's {stable_score.value:.4g}"
        gain = score.gain_over(stable_score)
        if not (passes := admits_worse or score.at_least(stable_score)):
            ours, theirs = score.means(), stable_score.means()
            others = [name for name in list(ours)[1:] if name in theirs]
            changes = [f"{name} {ours[name]:.4g} against {theirs[name]:.4g}" for name in others]
            reason += f" ({', '.join(changes)})" * bool(changes)
        return GateVerdict(passes, reason, score, gain.mean if gain else 0.0, is_played=score.is_sampled)

    return gate


def returns_gate(version: Version) -> GateVerdict:
    """For a policy that learns by playing and has no `evaluate`. `CollapseGuard` judges it once it is out."""
    return GateVerdict(True, "the returns that devices report will judge it")


def compress(
    gate: Gate, candidate: Candidate, exact: GateVerdict, base: Version | None, spec: DiffSpec, hint: float
) -> tuple["Diff", GateVerdict]:
    """The first diff that passes and keeps the candidate's gain, and its verdict. `exact` is the candidate's own."""
    loss_max = max(MATCH_TOLERANCE, GAIN_LOST_MAX * exact.gain)
    for diff in _diffs(candidate, base, spec, hint):
        if diff.version.hash == candidate.version.hash:
            return diff, exact
        shipped = gate(diff.version)
        loss = exact.score.gain_over(shipped.score) if exact.score and shipped.score else None
        if shipped.passes and (loss is None or (loss.low if shipped.is_played else loss.mean) <= loss_max):
            return diff, shipped
    raise AssertionError("a lossless diff gives the candidate itself")


def _diffs(candidate: Candidate, base: Version | None, spec: DiffSpec, hint: float) -> Iterator["Diff"]:
    """Diffs to the candidate, each more exact than the one before. The last is lossless."""
    from peerloom.trainer.diffs import Fidelity, make_diff  # Loads onnx, which the other orders do without.

    for times in () if spec.lossless else _TIGHTENINGS:
        limits = Fidelity(spec.kl_max / times**2, spec.rms_max / times)  # A divergence grows as the error squared.
        yield make_diff(base, candidate.version, candidate.samples, limits, int8=spec.int8, hint=hint)
    yield make_diff(base, candidate.version)
