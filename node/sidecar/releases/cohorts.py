"""Which of a plan's versions one device runs. It works that out alone, from a secret that never leaves it."""

import hmac

from peerloom.node.releases.format import ReleasePlan, Trial

_STAGE_BYTES = 6
_PSEUDONYM_BYTES = 10


def in_cohort(trial: Trial, secret: bytes) -> bool:
    place = int.from_bytes(hmac.digest(secret, b"cohort" + trial.salt, "sha256")[:8], "big")
    return place < trial.percent / 100 * 2**64


def unit_prefix(trial: Trial) -> bytes:
    return trial.stage_id[:_STAGE_BYTES]


def unit_of(trial: Trial, secret: bytes) -> bytes:
    """Names the stage, and the device within it. Units of two stages cannot be linked."""
    return unit_prefix(trial) + hmac.digest(secret, b"unit" + trial.stage_id, "sha256")[:_PSEUDONYM_BYTES]


def choices(plan: ReleasePlan, secret: bytes, *, due: bool) -> list[tuple[str, bytes]]:
    """Versions to run, best first, each with its unit. `due` says that the scheduled version's time has come.

    A device that has to take a later choice is in neither group of the trial, so it gets no unit.
    """
    stable = [(plan.stable, b"")] if plan.stable else []
    if plan.scheduled and due:
        return [(plan.scheduled.version, b""), *stable]
    if plan.trial and plan.stable:
        version = plan.trial.version if in_cohort(plan.trial, secret) else plan.stable
        return [(version, unit_of(plan.trial, secret)), *stable]
    return stable
