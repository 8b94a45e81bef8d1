"""`peerloom experiment`: A/B/n tests of model versions and plain values. They work whether or not the trainer runs."""

import json
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from peerloom.netflow.base.errors import RefusedError, UnreachableError
from peerloom.node.cli.common import Number, home_option, json_option, printable, report
from peerloom.trainer.cli.common import name_argument
from peerloom.trainer.cli.experiment_text import experiment_text, overview_text

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio
    from peerloom.trainer.registry import Registry
    from peerloom.trainer.registry.experiments.monitor import ExperimentMonitor

log = logging.getLogger(__name__)

T = TypeVar("T")


def _with_results(
    home: Path,
    read: "Callable[[ExperimentMonitor], T]",
    change: "Callable[[Registry, Peer], Awaitable[object]] | None" = None,
) -> T:
    """Fetch the newest play, make the change if there is one, and then read."""
    from peerloom.trainer.publishing import with_registry

    async def work(studio: "Studio", peer: "Peer", registry: "Registry") -> T:
        try:
            await registry.catch_up(peer)
            await studio.vault.sync(peer)
        except (UnreachableError, RefusedError) as error:
            log.warning("the newest play may be missing from the results: %s", error)
        await studio.seams.offload(studio.catalog.refresh)
        if change:
            await change(registry, peer)
        return await studio.seams.offload(read, registry.experiments)

    return with_registry(home, work)


@click.group()
def experiment() -> None:
    """Compare model versions, or values that the game reads, on groups of players.

    \b
    Example:
      peerloom experiment start lives --value 3 --value 5 --metric won --home studio
    """


@experiment.command()
@name_argument
@click.option("--value", "values", multiple=True, help="An arm's value: JSON or text. `null` is the game's default.")
@click.option("--version", "versions", multiple=True, help="An arm's version of the model NAME, or `stable`.")
@click.option("--metric", required=True, metavar="FIELD[:lower]", help="The outcome field that decides.")
@click.option(
    "--guardrail",
    "guardrails",
    multiple=True,
    metavar="FIELD:higher|lower[:TOLERANCE]",
    help="An outcome, and the way that is better. If an arm does worse on it, the trainer stops the experiment.",
)
@click.option(
    "--percent",
    "percents",
    multiple=True,
    type=Number(0.01, 100),
    help="An arm's share of all devices. Give it for each arm, or once for all. By default, they share 100 equally.",
)
@click.option(
    "--effect",
    type=Number(1e-12, 1e100),
    help="The smallest gain that matters, in the metric's units. By default, a tenth of its standard deviation.",
)
@click.option("--stream", help="The stream of the outcomes, if several have the metric.")
@click.option(
    "--alpha",
    type=Number(1e-9, 0.5, max_open=True),
    default=0.05,
    show_default=True,
    help="The risk of a false winner.",
)
@home_option
@json_option
def start(
    name: str,
    values: tuple[str, ...],
    metric: str,
    guardrails: tuple[str, ...],
    percents: tuple[float, ...],
    home: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Start an experiment on the value or model NAME. The first arm is the control.

    \b
    Example:
      peerloom experiment start partner --version stable --version 3fa9c2d1 \\
          --metric score --guardrail quit:lower --home studio
    """
    from peerloom.trainer.registry.experiments.design import ExperimentDesign, parse_metric, parse_value

    design = ExperimentDesign(
        parse_metric(metric),
        values=[parse_value(value) for value in values],
        guardrails=[parse_metric(each, is_guardrail=True) for each in guardrails],
        percents=percents * len(values or options["versions"]) if len(percents) == 1 else percents,
        **options,
    )
    found = _with_results(
        home, lambda monitor: monitor.report(name), lambda registry, peer: registry.start_experiment(peer, name, design)
    )
    arms = ", ".join(f"{arm['label']} for {arm['percent']:.3g}%" for arm in found["arms"])
    report(found, as_json, printable(f"Started: {arms} of devices.") + "\n" + printable(found["summary"]))


@experiment.command()
@click.argument("name", required=False)
@click.option("--all", "stopped", is_flag=True, help="With no NAME, list the experiments that have stopped too.")
@home_option
@json_option
def status(name: str | None, stopped: bool, home: Path, as_json: bool) -> None:
    """Show who wins, or how much longer it needs. Look as often as you like.

    NAME is a value, a model or an experiment's id. Without it, list the running experiments and the values.

    \b
    Example:
      peerloom experiment status lives --home studio
    """
    if name is not None:
        found = _with_results(home, lambda monitor: monitor.report(name))
        return report(found, as_json, experiment_text(found))
    found = _with_results(home, lambda each: {"experiments": each.reports(stopped=stopped), "values": each.values()})
    return report(found, as_json, overview_text(found))


@experiment.command()
@name_argument
@click.option("--keep", metavar="ARM", help="Give this arm to everyone: its letter, or `winner`.")
@home_option
@json_option
def stop(name: str, keep: str | None, home: Path, as_json: bool) -> None:
    """End an experiment. Without --keep, everyone goes back to what was live before.

    \b
    Example:
      peerloom experiment stop lives --keep winner --home studio
    """
    found = _with_results(
        home, lambda monitor: monitor.report(name), lambda registry, peer: registry.stop_experiment(peer, name, keep)
    )
    report(found, as_json, printable(f"Stopped {found['stopped']['reason']}"))


@experiment.command("set", context_settings={"ignore_unknown_options": True})  # So that VALUE may be negative.
@name_argument
@click.argument("value")
@home_option
@json_option
def set_value(name: str, value: str, home: Path, as_json: bool) -> None:
    """Give every game a value, as JSON or text. `null` returns them to their own default.

    \b
    Example:
      peerloom experiment set lives 4 --home studio
    """
    from peerloom.trainer.publishing import with_registry
    from peerloom.trainer.registry.experiments.design import parse_value

    parsed = parse_value(value)
    with_registry(home, lambda _, peer, registry: registry.set_value(peer, name, parsed))
    now = "their own default" if parsed is None else json.dumps(parsed, ensure_ascii=False)
    report({"name": name, "value": parsed}, as_json, printable(f"For {name}, games now get {now}."))
