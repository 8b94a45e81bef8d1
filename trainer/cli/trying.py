"""`peerloom model try`."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import Any

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import Number, home_option, json_option, printable, report, require_trainer_extra
from peerloom.node.cli.progress import progress_bar
from peerloom.trainer.cli.common import name_argument
from peerloom.trainer.cli.scores import score_table

PLAYING_SECONDS = 120.0  # For a model that learns by playing, whose training has no end.


def _text(result: dict[str, Any]) -> str:
    changes = ", ".join(f"{key} = {value!r}" for key, value in result["set"].items()) or "no change"
    lines = [f"{result['model']} with {changes}: {result['steps']:,} steps on {result['samples']:,} samples"]
    columns = [("tried", result["scores"])]
    if live := result["live"]:
        columns.append((f"live ({live['version'][:12]})", live["scores"]))
    lines += score_table(columns, result["difference"])
    verdict = f"Against the live version: {result['verdict'] or 'not comparable'}." if live else "No version is live."
    lines.append(f"Higher is better, and intervals are 95%. {verdict} Nothing was released.")
    return "\n".join(map(printable, lines))


@click.command("try")
@name_argument
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="A key of the model's table, as in TOML.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, show_default=True, help="Runs to average.")
@click.option("--seconds", type=Number(0, 1e9), help="A time limit for each run's training.")
@click.option("--mlflow", "tracking_uri", metavar="URI", help="Log the result to this MLflow tracking store.")
@home_option
@json_option
def try_(
    name: str,
    pairs: tuple[str, ...],
    seeds: int,
    seconds: float | None,
    tracking_uri: str | None,
    home: Path,
    as_json: bool,
) -> None:
    """Train with changed settings, and print the scores beside the live version's. Nothing is released.

    \b
    Example:
      peerloom model try partner --set training.width=512 --set memory=true --home studio
    """
    require_trainer_extra()
    from msgspec.structs import replace

    from peerloom.node.releases.model_spec import trained_model
    from peerloom.node.studio import Studio
    from peerloom.trainer.cli.overrides import overridden, parse_overrides
    from peerloom.trainer.cli.tracking import tracked_run
    from peerloom.trainer.training.scheduler import leave_cores_free

    leave_cores_free()
    overrides = parse_overrides(pairs)
    with Studio(home) as studio, contextlib.redirect_stdout(sys.stderr):  # The studio's own code may print.
        trust = studio.trust_store.current
        spec = overridden(trust, trained_model(trust, name)[0], overrides)
        if spec.task is None:
            raise UsageError("a model with no task cannot be trained")
        if spec.task_entry.learns_by_playing and spec.evaluate is None:
            raise UsageError('only play can score this model, so add --set evaluate="module:function"')
        spec = replace(spec, buffers=replace(spec.buffers, wait_s=0))  # No more samples are coming.
        if seconds is None and spec.task_entry.learns_by_playing:
            seconds = PLAYING_SECONDS
        with tracked_run(tracking_uri, name, spec, overrides) as track, progress_bar("Starting") as progress:
            from peerloom.trainer.training.trying import try_settings

            studio.catalog.refresh()
            tell = functools.partial(setattr, progress, "label")
            found = try_settings(studio, name, spec, seeds=seeds, seconds=seconds, tell=tell)
            result = {"model": name, "set": overrides, **found}
            result["mlflow_run"] = track(result)
    report(result, as_json, _text(result))
