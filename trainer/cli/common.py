"""The options that the `model` commands share, and the log as text."""

from pathlib import Path
from typing import Any

import click

from peerloom.node.cli.common import printable
from peerloom.node.cli.status_text import shares_text

TIME_HELP = "Such as 2030-06-01T18:00:00+02:00, or +2h. With no zone, UTC."
name_argument = click.argument("name")
all_option = click.option("--all", "everyone", is_flag=True, help="Skip the stages, and give it to everyone.")


def hold_text(home: Path, name: str, state: dict[str, Any]) -> list[str]:
    """A line on what keeps the trainer's candidates back, if the model has any."""
    from peerloom.netflow.home import Home
    from peerloom.netflow.trust_store import read_network_file
    from peerloom.node.releases.model_spec import models_of

    spec = models_of(read_network_file(Home(home).network_file)).get(name)
    return [f"Note: {state['hold_reason']}."] if state["hold_reason"] and spec and spec.task else []


def entry_text(entry: dict[str, Any]) -> str:
    lines = [f"{entry['time']}  release {entry['release']}  {entry['action']}: {shares_text(entry)}", entry["reason"]]
    if added := entry["added"]:
        facts = [f"{added['payload']} of {added['payload_bytes']:,} bytes"]
        facts += [f"parent {added['parent'][:12]}"] if added["parent"] else []
        facts += [f"dataset {added['dataset_version']}"] if added["dataset_version"] else []
        facts += [f"{measure} {value:.4g}" for measure, value in added["scores"].items()]
        lines.append(f"version {added['version'][:12]}: {', '.join(facts)}")
    if entry["withdrawn"]:
        lines.append(f"withdrew {entry['withdrawn'][:12]}")
    if entry["comparison"]:
        lines.append(comparison_text(entry["comparison"]))
    return "\n    ".join(map(printable, lines))


def comparison_text(seen: dict[str, Any]) -> str:
    return (
        f"{seen['metric']} {seen['candidate']:.4g} against {seen['control']:.4g}, difference "
        f"{seen['low']:+.3g} to {seen['high']:+.3g}, "
        f"on {seen['candidate_players']} and {seen['control_players']} players"
    )
