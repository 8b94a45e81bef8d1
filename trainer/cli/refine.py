"""`peerloom model refine`."""

from pathlib import Path
from typing import Any

import click

from peerloom.node.cli.common import home_option, json_option, printable, report
from peerloom.node.cli.progress import progress_bar


def _scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())


def _text(result: dict[str, Any]) -> str:
    lines = [
        f"From {result['from']['version'][:12]}, on {result['dataset_version']}: {_scores(result['from']['scores'])}"
    ]
    for worker in result["workers"]:
        outcome = f"left out ({worker['error']})" if worker["error"] else _scores(worker["scores"])
        lines.append(f"  {worker['name']}, {worker['samples']:,} samples: {outcome}")
    lines.append(f"Merged: {_scores(result['scores'])}")
    fate = f"Released as {result['version'][:12]}" if result["released"] else "Not released"
    lines.append(f"{fate}: {result['reason']}.")
    return "\n".join(map(printable, lines))


@click.command()
@click.argument("name")
@click.option("--worker", "workers", multiple=True, help="A worker to use. By default, all.")
@click.option("--dataset", metavar="VERSION", help="The dataset version to cut. By default, the current dataset.")
@click.option("--steps", type=click.IntRange(1, 10**8), default=1000, show_default=True, help="For each worker.")
@home_option
@json_option
def refine(name: str, workers: tuple[str, ...], dataset: str | None, steps: int, home: Path, as_json: bool) -> None:
    """Have workers train the stable version on segments of a dataset, and release the merge if it passes the gate.

    Workers see their segments' samples in the clear.

    \b
    Example:
      peerloom model refine partner --steps 2000 --home studio
    """
    from peerloom.trainer.publishing import with_registry
    from peerloom.trainer.training.refinement.rounds import RoundSettings, run_round

    with progress_bar("Refining") as advance:
        order = RoundSettings(name, workers, dataset, steps)
        result = with_registry(home, lambda studio, peer, registry: run_round(studio, peer, registry, order, advance))
    report(result, as_json, _text(result))
