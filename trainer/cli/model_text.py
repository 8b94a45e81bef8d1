"""`model status` for a person: what players run, how it scores, and what happens next. `--json` has the rest."""

from collections.abc import Iterator, Mapping
from typing import Any

from peerloom.node.cli.status_text import scores_text, shares_text, training_text
from peerloom.trainer.cli.common import comparison_text


def model_lines(name: str, state: Mapping[str, Any], training: Mapping[str, Any] | None) -> list[str]:
    """`training` is the running trainer's report on the model, if it has one."""
    details = [f"  {line}" for line in _details(state, training)]
    return [f"{name}: {shares_text(state)} (release {state['release']})", *details]


def _details(state: Mapping[str, Any], training: Mapping[str, Any] | None) -> Iterator[str]:
    yield from (f"Problem: {problem}" for problem in state["problems"])
    for each in state["playtest"]:
        yield f"Problem: in the playtest of {each['version'][:12]}, {each['summary']}; `{each['repeat']}` repeats it"
    for record in state["versions"]:
        version = record["version"]
        facts = [_role(version, state), f"connected games {state['adoption'].get(version, 0):,}"]
        facts += [scores_text(record["scores"])] if record["scores"] else []
        facts += [f"dataset {record['dataset_version']}"] if record["dataset_version"] else []
        yield f"{version[:12]}  {'; '.join(facts)}"
    if state["trial"]:
        yield f"Trial: {comparison_text(state['comparison']) if state['comparison'] else 'too few outcomes to compare'}"
    if hidden := state["hidden_from_0_2_0"]:
        yield f"Games that shipped with 0.2.0 do not get {', '.join(version[:12] for version in hidden)}"
    if state["hold_reason"]:
        yield f"Held: {state['hold_reason']}"
    if training:
        yield f"Training: {training.get('error') or training_text(training)}"
    if state["last_candidate"]:
        yield f"Last candidate: {state['last_candidate']}"


def _role(version: str, state: Mapping[str, Any]) -> str:
    if version == state["stable"]:
        return "stable"
    if version in state["live"]:
        return "in an experiment" if state["experiment"] else f"on trial since {state['trial']['since']}"
    return "for older builds" if version in state["for_older_builds"] else "scheduled"
