"""Which versions and values one device gets. It works that out alone, from a secret that never leaves it."""

import hmac

from peerloom.node.models.values import AssignedValue
from peerloom.node.releases.experiment import Experiment
from peerloom.node.releases.format import ReleasePlan, Trial

_STAGE_BYTES = 6
_PSEUDONYM_BYTES = 10


def _is_below(percent: float, salt: bytes, secret: bytes) -> bool:
    place = int.from_bytes(hmac.digest(secret, b"cohort" + salt, "sha256")[:8], "big")
    return place < percent / 100 * 2**64


def unit_of(stage_id: bytes, secret: bytes) -> bytes:
    """Names a stage or an experiment, and the device within it. The units of two cannot be linked."""
    return stage_id[:_STAGE_BYTES] + hmac.digest(secret, b"unit" + stage_id, "sha256")[:_PSEUDONYM_BYTES]


def in_cohort(trial: Trial, secret: bytes) -> bool:
    return _is_below(trial.percent, trial.salt, secret)


def unit_prefix(trial: Trial) -> bytes:
    return trial.stage_id[:_STAGE_BYTES]


def arm_of(experiment: Experiment | None, secret: bytes) -> tuple[str, bytes] | None:
    """What the device's arm gets, and its unit, which ends with the arm's number. None if it is in no arm."""
    if experiment is None:
        return None
    reach = 0.0
    for number, arm in enumerate(experiment.arms):
        reach += arm.percent
        if _is_below(reach, experiment.id, secret):
            return arm.choice, unit_of(experiment.id, secret) + bytes([number])
    return None


def arm_in_unit(experiment: Experiment, unit: bytes) -> int | None:
    """The number of the arm that a unit names, if it is a unit of this experiment."""
    is_ours = len(unit) == _STAGE_BYTES + _PSEUDONYM_BYTES + 1 and unit.startswith(experiment.id[:_STAGE_BYTES])
    return unit[-1] if is_ours and unit[-1] < len(experiment.arms) else None


def values_of(plan: ReleasePlan, secret: bytes) -> dict[str, AssignedValue]:
    return {each.name: AssignedValue(*arm_of(each.experiment, secret) or (each.json, b"")) for each in plan.values}


def choices(plan: ReleasePlan, secret: bytes, *, due: bool) -> list[tuple[str, bytes]]:
    """Versions to run, best first, each with its unit. `due` says that the scheduled version's time has come.

    A device that has to take a later choice is in no group of the trial or the experiment, so it gets no unit.
    """
    stable = [(plan.stable, b"")] if plan.stable else []
    if plan.scheduled and due:
        return [(plan.scheduled.version, b""), *stable]
    if arm := arm_of(plan.experiment, secret):
        return [arm, *stable]
    if plan.trial and plan.stable:
        version = plan.trial.version if in_cohort(plan.trial, secret) else plan.stable
        return [(version, unit_of(plan.trial.stage_id, secret)), *stable]
    return stable
