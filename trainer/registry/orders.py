"""What a person can order done with versions that the registry has. Each takes the lock, and blocks."""

from typing import Literal

from msgspec.structs import replace

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.node.releases.format import Scheduled
from peerloom.trainer.registry.admission import check_changeable, check_future
from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.rollout.state import (
    FALLBACK,
    ModelReleaseState,
    chosen_by_hand,
    made_stable,
    rolled_back,
    scheduled,
    staged,
)
from peerloom.trainer.registry.signer import ReleaseSigner

BY_HAND = "by hand"

OrderKind = Literal["promote", "promote_all", "rollback", "pin", "unpin"]


def _hash(signer: ReleaseSigner, model: str, prefix: str | None) -> str | None:
    signer.known(model)
    return None if prefix is None else signer.history.record(model, prefix).hash


def _promoted(
    signer: ReleaseSigner, seams: Seams, model: str, state: ModelReleaseState, version: str | None, everyone: bool
) -> ModelReleaseState:
    check_changeable(model, state)
    plan = state.plan
    version = _hash(signer, model, version) or (plan.trial.version if plan.trial else None)
    if version is None or version == plan.stable:
        live = f"everyone already runs {plan.stable[:12]}" if plan.stable else "no version is live"
        raise UsageError(f"{model!r} has nothing to promote: {live}; name another version with --version")
    state, signature_of = chosen_by_hand(state, version), signer.signature_of(model)
    if everyone:
        return made_stable(state, version, signature_of)
    return staged(state, version, signer.spec(model).rollout, signature_of, seams.now(), seams.rng)


def _rolled_back(
    signer: ReleaseSigner, model: str, state: ModelReleaseState, to: str | None
) -> tuple[ModelReleaseState, str]:
    state, withdrawn = rolled_back(
        state, signer.signature_of(model), to if to == FALLBACK else _hash(signer, model, to)
    )
    if state.plan.scheduled and state.plan.scheduled.version == withdrawn:
        state = scheduled(state, None)
    return replace(state, hold="pinned" if state.hold == "pinned" else "rolled back"), withdrawn


def _pinned(signer: ReleaseSigner, model: str, state: ModelReleaseState, version: str | None) -> ModelReleaseState:
    version = _hash(signer, model, version) or state.plan.stable
    if version is None:
        raise UsageError(f"no version of {model!r} is live; name the one to pin")
    return replace(scheduled(made_stable(state, version, signer.signature_of(model)), None), hold="pinned")


def _freed(state: ModelReleaseState) -> ModelReleaseState:
    return replace(state, hold=None, chosen=None)


def preview(
    signer: ReleaseSigner, seams: Seams, model: str, kind: OrderKind, version: str | None
) -> tuple[LogEntry, LogEntry]:
    """The log's last entry, and the same with the state that an order would leave. It takes no lock."""
    last = signer.known(model)
    match kind:
        case "promote" | "promote_all":
            state = _promoted(signer, seams, model, last.state, version, kind == "promote_all")
        case "rollback":
            state, _ = _rolled_back(signer, model, last.state, version)
        case "pin":
            state = _pinned(signer, model, last.state, version)
        case "unpin":
            state = _freed(last.state)
    return last, replace(last, state=state)


def promote(signer: ReleaseSigner, seams: Seams, model: str, version: str | None, everyone: bool) -> LogEntry:
    signer.known(model)
    with signer.editing(model) as state:
        return signer.append(model, "promote", BY_HAND, _promoted(signer, seams, model, state, version, everyone))


def roll_back(signer: ReleaseSigner, model: str, to: str | None) -> LogEntry:
    """Withdraw a version, and hold back the trainer's candidates, since the next would be much like it."""
    signer.known(model)
    with signer.editing(model) as state:
        state, withdrawn = _rolled_back(signer, model, state, to)
        return signer.append(model, "rollback", BY_HAND, state, withdrawn=withdrawn)


def pin(signer: ReleaseSigner, model: str, version: str | None) -> LogEntry:
    signer.known(model)
    with signer.editing(model) as state:
        reason = BY_HAND + (", which cancels the scheduled version" if state.plan.scheduled else "")
        return signer.append(model, "pin", reason, _pinned(signer, model, state, version))


def unpin(signer: ReleaseSigner, model: str) -> LogEntry:
    last = signer.known(model)
    with signer.editing(model) as state:
        return last if _freed(state) == state else signer.append(model, "unpin", BY_HAND, _freed(state))


def schedule(signer: ReleaseSigner, seams: Seams, model: str, version: str | None, at: float | None) -> LogEntry:
    """With no time, cancel. With no version, take the one scheduled already, or else the newest."""
    version = _hash(signer, model, version)
    with signer.editing(model) as state:
        order = state.plan.scheduled
        if at is None:
            if order is None:
                raise UsageError(f"no version of {model!r} is scheduled")
            return signer.append(model, "schedule", "cancelled", scheduled(state, None))
        check_changeable(model, state)
        check_future(at, seams.now())
        if version is None:
            newest = signer.history.newest(model)
            if order is None and newest in signer.history.withdrawn(model):
                raise UsageError(f"the newest version, {newest[:12]}, was rolled back; name the one to schedule")
            version = order.version if order else newest
        if version == state.plan.stable:
            raise UsageError(
                f"everyone already runs {version[:12]}; `model publish FILE --at TIME` schedules a new one"
            )
        return signer.append(model, "schedule", BY_HAND, scheduled(state, Scheduled(version, at)))
