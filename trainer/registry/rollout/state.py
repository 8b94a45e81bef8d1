"""A model's state in the registry, and every change that it can undergo. Each is a plain function of the old state."""

import random
from collections.abc import Callable
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message
from peerloom.node.models.version import Hash, Signature
from peerloom.node.releases.experiment import Experiment
from peerloom.node.releases.format import EARLIER_MAX, ReleasePlan, Scheduled, Step, Trial
from peerloom.node.releases.spec import RolloutSpec

FALLBACK = "fallback"  # In place of a version: let the game's own code answer.
PREVIOUS_MAX = 16  # How far repeated rollbacks reach. An older version can still be named.

SignatureOf = Callable[[str], Signature]
Hold = Literal["pinned", "rolled back", "released"]


class ModelReleaseState(Message):
    plan: ReleasePlan = field(default_factory=ReleasePlan)
    previous: tuple[Hash, ...] = ()  # Former stable versions, newest first.
    stage_started: float = 0.0
    hold: Hold | None = None  # What a person did that keeps the stable version from the trainer's candidates.
    snapshots: tuple[Step, ...] = ()  # Those that the release lists to shorten its chains.
    chosen: Hash | None = None  # The version that a person last released. It is held once it is stable.


def hold_reason(model: str, state: ModelReleaseState) -> str | None:
    """What a hold or an experiment means for the trainer's candidates, and how to end it."""
    if state.plan.experiment:
        return f"an experiment is running, so new versions wait; `peerloom experiment stop {model}` ends it"
    if state.hold is None:
        return None
    if state.hold == "released":
        rule = "the stable version was released by hand, so it stays unless a candidate beats it on `rollout.metric`"
    else:
        rule = f"the model was {state.hold} by hand, so the trainer's candidates wait"
    return f"{rule}; `peerloom model pin {model} --off` lets the trainer go on"


def chosen_by_hand(state: ModelReleaseState, version: str) -> ModelReleaseState:
    """Note that a person releases `version`. While it is on trial, a stable version that was held stays held."""
    return replace(state, chosen=version, hold="released" if state.hold else None)


def made_stable(
    state: ModelReleaseState, version: str, signature_of: SignatureOf, *, discard: bool = False
) -> ModelReleaseState:
    """Give `version` to everyone, which ends any trial or experiment.

    With `discard`, no build returns to the one replaced.
    """
    plan = state.plan
    replaced = () if discard or plan.stable is None else (plan.stable,)
    earlier: list[str] = []
    for old in (*replaced, *plan.earlier):
        if not any(signature_of(kept).replaces(signature_of(old)) for kept in (version, *earlier)):
            earlier.append(old)
    scheduled = None if plan.scheduled and plan.scheduled.version == version else plan.scheduled
    previous = tuple(old for old in (*replaced, *state.previous) if old != version)
    by_hand = version == state.chosen or scheduled != plan.scheduled  # Only people schedule.
    hold: Hold | None = "pinned" if state.hold == "pinned" else "released" if by_hand else None
    plan = ReleasePlan(version, None, scheduled, tuple(earlier[:EARLIER_MAX]))
    return replace(state, plan=plan, previous=previous[:PREVIOUS_MAX], hold=hold)


def staged(
    state: ModelReleaseState, version: str, spec: RolloutSpec, signature_of: SignatureOf, now: float, rng: random.Random
) -> ModelReleaseState:
    """Move `version` to its next stage. A first model, or one with no metric, has nothing to be compared with."""
    plan = state.plan
    trial = plan.trial if plan.trial and plan.trial.version == version else None
    percent = next(stage for stage in spec.stages if trial is None or stage > trial.percent)
    if percent == 100 or spec.metric is None or plan.stable in (None, version):
        return made_stable(state, version, signature_of)
    trial = Trial(version, percent, trial.salt if trial else rng.randbytes(16), rng.randbytes(16))
    return replace(state, plan=replace(plan, trial=trial), stage_started=now)


def without_trial(state: ModelReleaseState) -> ModelReleaseState:
    return replace(state, plan=replace(state.plan, trial=None))


def with_experiment(state: ModelReleaseState, experiment: Experiment | None) -> ModelReleaseState:
    return replace(state, plan=replace(state.plan, experiment=experiment))


def scheduled(state: ModelReleaseState, order: Scheduled | None) -> ModelReleaseState:
    return replace(state, plan=replace(state.plan, scheduled=order))


def rolled_back(
    state: ModelReleaseState, signature_of: SignatureOf, to: str | None = None
) -> tuple[ModelReleaseState, str]:
    """Withdraw the trial if there is one, and otherwise the stable version. Returns the version withdrawn too."""
    plan = state.plan
    if plan.trial and to in (None, plan.stable):
        return without_trial(state), plan.trial.version
    if plan.experiment and to is None:
        raise UsageError("an experiment is running: end it with `experiment stop`, or name a version with --to")
    target = to or next(iter(state.previous), None)
    if plan.stable is None or target is None:
        raise UsageError("there is no earlier version to roll back to; --to fallback hands over to the game's own code")
    if target == FALLBACK:
        return replace(state, plan=ReleasePlan(scheduled=plan.scheduled)), plan.stable
    if target == plan.stable:
        raise UsageError(f"version {target[:12]} is already the one that everyone runs")
    if target in state.previous:
        state = replace(state, previous=state.previous[state.previous.index(target) :])
    return made_stable(state, target, signature_of, discard=True), plan.stable
