"""How a candidate becomes a version: through the gate, into the log, and to its place in the plan. This blocks."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import msgspec

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import check_version
from peerloom.node.releases.experiment import VALUES_RELEASE
from peerloom.node.releases.format import Scheduled
from peerloom.node.releases.model_spec import MODEL_NAME
from peerloom.node.releases.spec import RolloutSpec
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate, Judge, Score
from peerloom.trainer.playing.playtest import Playtest
from peerloom.trainer.registry.erasures import erasure_note, honours_more
from peerloom.trainer.registry.gate import compress, held_out_gate, returns_gate
from peerloom.trainer.registry.model_log import VersionRecord
from peerloom.trainer.registry.play_gate import PlaytestRecord, play_gate
from peerloom.trainer.registry.rollout.state import (
    ModelReleaseState,
    chosen_by_hand,
    hold_reason,
    made_stable,
    scheduled,
    staged,
)
from peerloom.trainer.registry.signer import ReleaseSigner
from peerloom.trainer.user_code import project_folder_of

if TYPE_CHECKING:
    from peerloom.trainer.diffs import Diff


@dataclass(frozen=True)
class Terms:
    """The options of a release that a person makes. The trainer's own candidates are submitted without any."""

    everyone: bool = False  # Skip the stages.
    at: float | None = None  # Activate for everyone at this time.
    register_only: bool = False  # Keep it for a later `promote` or `schedule`.
    force: bool = False  # Skip the offline gate, and allow a version that was rolled back.


@dataclass(frozen=True)
class Decision:
    reason: str
    released: bool = False
    retry: bool = False  # A rollout or a hold is in the way, or it is not final. Submit the newest candidate later.
    refused: bool = False  # It failed the offline gate, or was rolled back before.
    failed_game: bool = False  # It was refused because the `evaluate` function failed, which may be the game's fault.
    version: str | None = None  # What nodes hold, which a lossy diff makes differ from the candidate's hash.
    release: int | None = None
    payload_bytes: int = 0
    state: dict[str, Any] = field(default_factory=dict)  # Which versions are live afterwards, and where.


def obstacle(model: str, state: ModelReleaseState, spec: RolloutSpec) -> str:
    """Why the trainer's candidates must wait, if they must. They may challenge what a person released, in play."""
    can_challenge = state.hold == "released" and spec.metric is not None and spec.stages[0] < 100
    if (state.plan.experiment or not can_challenge) and (reason := hold_reason(model, state)):
        return reason
    return f"version {state.plan.trial.version[:12]} is still rolling out" if state.plan.trial else ""


def check_changeable(model: str, state: ModelReleaseState) -> None:
    if state.hold == "pinned":
        raise UsageError(f"{model!r} is pinned; `peerloom model pin {model} --off` lets it change again")
    if state.plan.experiment:
        raise UsageError(f"{model!r} is in an experiment; `peerloom experiment stop {model}` ends it")


def check_future(at: float, now: float) -> None:
    if not now < at < now + 10 * 366 * 86400:
        raise UsageError("the activation time must lie in the next ten years; a time with no zone is in UTC")


def admit(
    signer: ReleaseSigner, studio: Studio, model: str, candidate: Candidate, judge: Judge | None, terms: Terms | None
) -> Decision:
    """Put a candidate through the offline gate and, if it passes, log and sign its release.

    The gate and the diff take seconds, so they run outside the lock, and the state is checked again afterwards.
    """
    if not MODEL_NAME.fullmatch(model):
        raise UsageError(f"{model!r} cannot name a model: use 1 to 64 letters, digits, '_' or '-'")
    if model == VALUES_RELEASE:
        raise UsageError(f"{model!r} cannot name a model, since the release of that name carries the plain values")
    seams, spec = studio.seams, signer.spec(model)
    if terms and terms.at is not None:
        check_future(terms.at, seams.now())
    if opset := spec.opset:
        from peerloom.trainer.export.opsets import at_opset  # Imports onnx, which is slow.

        candidate = replace(candidate, version=at_opset(candidate.version, opset))
    with signer.editing(model) as before:
        record = signer.history.find(model, candidate.version.hash)
        if early := _settled(signer, model, before, record, terms):
            return early
        if candidate.rollbacks not in (None, len(signer.history.withdrawn(model))):
            return Decision("it was trained before the last rollback", retry=True)
    if terms is None and not spec.task_entry.learns_by_playing and (twin := _withdrawn_twin(signer, model, candidate)):
        return Decision(f"version {twin[:12]}, from the same data and settings, was rolled back", refused=True)
    stable = before.plan.stable
    live = signer.weights.version(model, stable) if stable else None
    retrained = terms is None and honours_more(signer.history, model, candidate.settings, stable)
    if retrained and not candidate.is_final and spec.task_entry.learns_by_playing and spec.evaluate is None:
        return Decision("it is trained afresh, and nothing shows yet that it plays as well as before", retry=True)
    admits_worse, rival = retrained and candidate.is_final, None
    with contextlib.ExitStack() as games:
        if terms and terms.force:
            gate = held_out_gate(None, live)
        elif spec.evaluate is None and spec.task_entry.learns_by_playing and live:
            gate = returns_gate
        elif spec.evaluate is None:
            gate = held_out_gate(judge, live, admits_worse=admits_worse)
        else:
            playtest = games.enter_context(contextlib.closing(Playtest(model, spec, project_folder_of(studio))))
            rival = _rival(signer, model, stable) if stable and terms is None else stable
            rival_name = "the stable version" if rival == stable else f"the earlier version {(rival or '')[:12]}"
            opponent = signer.weights.version(model, rival) if rival else None
            gate = play_gate(playtest, opponent, rival_name, PlaytestRecord(studio, model), admits_worse=admits_worse)
        judged = gate(signer.weights.version(model, record.hash) if record else candidate.version)
        if not judged.passes:
            waits = retrained and not candidate.is_final and not judged.failed_game
            return Decision(judged.reason, retry=waits, refused=not waits, failed_game=judged.failed_game)
        if record is None:
            base = None if retrained else live  # A diff would keep part of the old weights.
            hint = signer.history.record(model, stable).hint if stable else 1.0
            diff, judged = compress(gate, candidate, judged, base, spec.diffs, hint)
            if (record := signer.history.find(model, diff.version.hash)) is None:
                record = _recorded(signer, model, candidate, stable, diff, judged.score)
                if terms is None and stable:
                    rival = rival if judged.gain < 0 and not retrained else None
                    record = msgspec.structs.replace(record, rival=rival, transient=spec.task_entry.learns_by_playing)
    verdict = judged.reason
    with signer.editing(model) as state:
        known = signer.history.find(model, record.hash)
        if early := _settled(signer, model, state, known, terms):
            return early
        if terms is None and state.plan.stable != before.plan.stable:
            return Decision("the stable version changed while this one was judged", retry=True)
        by_hand, terms = terms is not None, terms or Terms()
        new, signature_of = (None if known else record), signer.signature_of(model, record)
        if terms.register_only:
            entry = signer.append(model, "register", verdict, state, record=new)
        elif terms.at is not None:
            entry = signer.append(
                model, "schedule", verdict, scheduled(state, Scheduled(record.hash, terms.at)), record=new
            )
        else:
            state = chosen_by_hand(state, record.hash) if by_hand else state
            if terms.everyone:
                state = made_stable(state, record.hash, signature_of)
            else:
                state = staged(state, record.hash, signer.spec(model).rollout, signature_of, seams.now(), seams.rng)
            if retrained:
                verdict += f"; {erasure_note(candidate.settings, everyone=state.plan.trial is None)}"
            entry = signer.append(model, "publish", verdict, state, record=new)
    size = new.origin.size if new else 0
    return Decision(verdict, not terms.register_only, version=record.hash, release=entry.number, payload_bytes=size)


def _settled(
    signer: ReleaseSigner, model: str, state: ModelReleaseState, record: VersionRecord | None, terms: Terms | None
) -> Decision | None:
    """The decision, if the model's release state settles it without scoring the candidate."""
    plan = state.plan
    if record is not None:
        on_trial = plan.trial and plan.trial.version == record.hash and not (terms and (terms.everyone or terms.at))
        if record.hash == plan.stable or on_trial:
            return Decision(
                "it is live already, or differs from what is live by less than the fidelity gate", version=record.hash
            )
        if record.hash in signer.history.withdrawn(model) and not (terms and terms.force):
            return Decision(f"version {record.hash[:12]} was rolled back before", refused=True, version=record.hash)
    if terms is None:
        return Decision(why, retry=True) if (why := obstacle(model, state, signer.spec(model).rollout)) else None
    if not terms.register_only:
        check_changeable(model, state)
    return None


def _withdrawn_twin(signer: ReleaseSigner, model: str, candidate: Candidate) -> str | None:
    """A rolled-back version with this candidate's data and settings, if any. More steps would not mend it."""
    for version in signer.history.withdrawn(model)[-16:] if candidate.dataset_version else ():
        record, made_from = signer.history.find(model, version), (candidate.dataset_version, _plain(candidate.settings))
        if record and (record.dataset_version, record.settings) == made_from:
            return version
    return None


def _rival(signer: ReleaseSigner, model: str, stable: str) -> str:
    """The version that the trainer's candidate must match in play."""
    earlier = signer.history.record(model, stable).rival
    return earlier if earlier and signer.history.find(model, earlier) else stable


def _recorded(
    signer: ReleaseSigner, model: str, candidate: Candidate, parent: str | None, diff: "Diff", score: Score | None
) -> VersionRecord:
    """`score` is that of the diff's result. It replaces what the candidate says of itself in the same measures."""
    version = diff.version
    check_version(version)
    try:
        stated = {str(name): float(value) for name, value in candidate.scores.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"each score must be a number: {error}") from error
    scores = stated | (score.means() if score else {})
    return VersionRecord(
        signer.weights.add(None if diff.is_snapshot else parent, version, diff.payload),
        parent,
        candidate.version.hash,
        version.signature,
        version.parameters,
        version.size_bytes,
        str(candidate.dataset_version),
        _plain(candidate.settings),
        {name: value for name, value in scores.items() if math.isfinite(value)},
        {name: float(error) for name, error in diff.fidelity.items()},
        diff.hint,
    )


def _plain(settings: dict[str, object]) -> dict[str, object]:
    """As JSON would hold them. What it cannot hold is kept as text."""
    return msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str), type=dict[str, object])
