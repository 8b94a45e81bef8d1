"""`peerloom sim`."""

import logging
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from peerloom.node.cli.common import json_option, report

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_VIOLATIONS_SHOWN = 10


@click.group()
def sim() -> None:
    """Run the real nodes in a simulated network, under faults.

    \b
    Example:
      peerloom sim run chaos --seed 7
    """


@sim.command()
@click.argument("scenario")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--seeds", type=click.IntRange(1), default=1, help="Run this many consecutive seeds, up to a failure.")
@click.option("--project", type=click.Path(exists=True, dir_okay=False), help="Use this project file's streams.")
@click.option("--trace", "trace_file", type=_OUTPUT, help="Save the event trace here. A failure always saves it.")
@click.option("--report", "report_file", type=_OUTPUT, help="Write an HTML page with plots.")
@click.option("--verbose", is_flag=True, help="Show the nodes' logs.")
@json_option
def run(
    scenario: str,
    seed: int,
    seeds: int,
    project: str | None,
    trace_file: Path | None,
    report_file: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Run a scenario file, or one of steady, churn, partition, hostile, restores, chaos and scale.

    Exits with 1 on a violation.

    \b
    Example:
      peerloom sim run partition --seed 7 --report run.html
    """
    from peerloom.simnet.report import report_page
    from peerloom.simnet.simulation import simulate

    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR, format="%(name)s: %(message)s")
    changes: dict[str, Any] = {"project": project} if project else {}
    for each in range(seed, seed + seeds):
        result = simulate(scenario, seed=each, **changes)
        click.echo(f"seed {each}: {'ok' if result.ok else 'FAILED'} in {result.wall_seconds:.1f} s", err=True)
        if not result.ok:
            trace_file = trace_file or Path(f"{Path(scenario).stem}-{each}.trace.jsonl")
            break
    if trace_file:
        trace_file.write_text(result.trace.text(), encoding="utf-8", newline="\n")
    if report_file:
        report_file.write_text(report_page(result, Path(scenario).stem), encoding="utf-8")
    lines = [
        f"{result.nodes} nodes, {result.virtual_seconds:.0f} virtual seconds, {result.samples:,} samples acknowledged, "
        f"{len(result.releases)} releases, {len(result.violations)} violations",
        *(f"  {name} at {at_s:.1f} s: {detail}" for name, at_s, detail in result.violations[:_VIOLATIONS_SHOWN]),
    ]
    report(result.summary(), as_json, "\n".join(lines))
    if not result.ok:
        again = shlex.join([scenario, "--seed", str(result.seed), *(["--project", project] if project else [])])
        click.echo(f"The trace is in {trace_file}. Repeat the run with: peerloom sim run {again}", err=True)
        sys.exit(1)
