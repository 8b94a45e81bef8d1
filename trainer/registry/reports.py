"""The model log and a model's state, as JSON-able documents."""

from typing import Any

import msgspec

from peerloom.node.releases.format import ReleasePlan
from peerloom.trainer.registry.model_log import LogEntry, VersionRecord
from peerloom.trainer.registry.rollout.comparison import Comparison
from peerloom.trainer.registry.rollout.state import hold_reason
from peerloom.trainer.registry.rollout.times import time_text


def _shares(plan: ReleasePlan) -> dict[str, float]:
    """The percentage of players on each version."""
    on_trial = {plan.trial.version: plan.trial.percent} if plan.trial else {}
    for arm in plan.experiment.arms if plan.experiment else ():
        if arm.choice != plan.stable:
            on_trial[arm.choice] = on_trial.get(arm.choice, 0) + arm.percent
    return {plan.stable: round(100 - sum(on_trial.values()), 9), **on_trial} if plan.stable else {}


def describe_state(entry: LogEntry) -> dict[str, Any]:
    plan = entry.state.plan
    return {
        "release": entry.number,
        "epoch": entry.epoch,
        "stable": plan.stable,
        "live": _shares(plan),
        "trial": plan.trial
        and {
            "version": plan.trial.version,
            "percent": plan.trial.percent,
            "since": time_text(entry.state.stage_started),
        },
        "scheduled": plan.scheduled and {"version": plan.scheduled.version, "at": time_text(plan.scheduled.at)},
        "experiment": plan.experiment and plan.experiment.id.hex(),
        "for_older_builds": list(plan.earlier),
        "hidden_from_0_2_0": list(plan.hidden),
        "hold": entry.state.hold,
        "hold_reason": hold_reason(entry.model, entry.state),
    }


def describe_comparison(comparison: Comparison | None) -> dict[str, Any] | None:
    return None if comparison is None else msgspec.structs.asdict(comparison)


def describe_record(record: VersionRecord) -> dict[str, Any]:
    return {
        "version": record.hash,
        "parent": record.parent,
        "dataset_version": record.dataset_version or None,
        "settings": record.settings,
        "scores": record.scores,
        "fidelity": record.fidelity,
        "parameters": record.parameters,
        "weight_bytes": record.weight_bytes,
        "payload": "snapshot" if record.origin.base is None else "diff",
        "payload_bytes": record.origin.size,
        "inputs": [port.name for port in record.signature.required],
        "outputs": [port.name for port in record.signature.outputs],
    }


def _subject(entry: LogEntry) -> str | None:
    """The version that the entry's action was about. The log does not keep which schedule was cancelled."""
    plan = entry.state.plan
    if entry.record or entry.withdrawn:
        return entry.record.hash if entry.record else entry.withdrawn
    if entry.action == "schedule":
        return plan.scheduled.version if plan.scheduled else None
    if entry.action in ("publish", "promote") and plan.trial:
        return plan.trial.version
    return None if entry.action == "register" else plan.stable


def describe(entry: LogEntry) -> dict[str, Any]:
    return {
        "model": entry.model,
        "time": time_text(entry.at),
        "action": entry.action,
        "reason": entry.reason,
        "version": _subject(entry),
        **describe_state(entry),
        "added": entry.record and describe_record(entry.record),
        "withdrawn": entry.withdrawn,
        "comparison": describe_comparison(entry.comparison),
    }


def describe_versions(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Every version in a model's described log, newest first, with why it was added and what has become of it."""
    versions: dict[str, dict[str, Any]] = {}
    for entry in reversed(log):
        if added := entry["added"]:
            versions[added["version"]] = added | {
                "time": entry["time"],
                "reason": entry["reason"],
                "standing": "unused",
            }
        for version in entry["live"].keys() & versions.keys():
            versions[version] |= {"standing": "replaced", "withdrawal": None}
        if entry["withdrawn"] in versions:
            versions[entry["withdrawn"]] |= {"standing": "rolled back", "withdrawal": entry["reason"]}
    now = log[0]
    standings = {now["scheduled"]["version"]: "scheduled"} if now["scheduled"] else {}
    standings |= dict.fromkeys(now["live"], "in an experiment" if now["experiment"] else "on trial")
    standings[now["stable"]] = "stable"
    return [
        each | {"standing": standings.get(version, each["standing"]), "percent": now["live"].get(version, 0)}
        for version, each in reversed(versions.items())
    ]
