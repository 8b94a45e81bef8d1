"""`peerloom model`: the registry, from the command line. Each command works whether or not the trainer runs."""

import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from peerloom.netflow.base.errors import RefusedError, UnreachableError, UsageError
from peerloom.netflow.home import Home
from peerloom.node.cli.common import home_option, json_option, printable, report
from peerloom.node.cli.progress import progress_bar
from peerloom.trainer.cli.common import TIME_HELP, all_option, entry_text, hold_text, name_argument
from peerloom.trainer.cli.model_text import model_lines
from peerloom.trainer.cli.play import play
from peerloom.trainer.cli.publish import publish
from peerloom.trainer.cli.refine import refine
from peerloom.trainer.cli.segments import segments
from peerloom.trainer.cli.trying import try_
from peerloom.trainer.registry.rollout.times import seconds_of

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.trainer.registry import Registry

T = TypeVar("T")


def _read(home: Path, read: "Callable[[Registry], T]", *, survey: bool = False) -> T:
    """Reading works with no edge in reach, from what this home knows."""
    from peerloom.trainer.publishing import with_registry

    async def work(studio: object, peer: "Peer", registry: "Registry") -> T:
        with contextlib.suppress(UnreachableError, RefusedError):
            await registry.catch_up(peer)
            if survey:
                await registry.survey(peer)
        return read(registry)

    with progress_bar("Asking the edges"):
        return with_registry(home, work)


def _order(home: Path, as_json: bool, work: "Callable[[Peer, Registry], Awaitable[dict[str, Any]]]") -> None:
    from peerloom.trainer.publishing import with_registry

    with progress_bar("Telling the edges"):
        entry = with_registry(home, lambda _, peer, registry: work(peer, registry))
    report(entry, as_json, "\n".join([entry_text(entry), *hold_text(home, entry["model"], entry)]))


@click.group()
def model() -> None:
    """Publish models, and choose which version runs where.

    \b
    Example:
      peerloom model log partner --home studio
    """


model.add_command(play)
model.add_command(publish)
model.add_command(refine)
model.add_command(segments)
model.add_command(try_)


@model.command()
@name_argument
@click.option("--at", metavar="TIME", help=f"Show only what was live then. {TIME_HELP}")
@click.option("--limit", type=click.IntRange(1, 2**31), help="Show only the newest entries.")
@home_option
@json_option
def log(name: str, at: str | None, limit: int | None, home: Path, as_json: bool) -> None:
    """Show what was live, for what share of players, when and why. The newest comes first.

    \b
    Example:
      peerloom model log partner --at 2030-06-01T18:00Z --home studio
    """
    moment = None if at is None else seconds_of(at)
    entries = _read(home, lambda registry: registry.log(name, at=moment, limit=limit))
    report(entries, as_json, "\n".join(map(entry_text, entries)) or f"No version of {name} was live yet.")


@model.command()
@click.argument("name", required=False)
@home_option
@json_option
def status(name: str | None, home: Path, as_json: bool) -> None:
    """Show the live versions, how many devices run each, and a running stage's results.

    \b
    Example:
      peerloom model status partner --home studio
    """

    def read(registry: "Registry") -> dict[str, Any]:
        if name is not None:
            registry.log(name, limit=1)  # Names the known models if this is not one.
        return {each: state for each, state in registry.status().items() if name in (None, each)}

    states = _read(home, read, survey=True)
    trainer = Home(home).read_status() if Home(home).running() else {}  # It alone knows how training goes.
    lines = []
    for each, state in states.items():
        last_candidate = trainer.get("models", {}).get(each, {}).get("last_candidate")
        lines += model_lines(each, state | {"last_candidate": last_candidate}, trainer.get("training", {}).get(each))
    report(states, as_json, "\n".join(map(printable, lines)) or "No model has been published yet.")


@model.command()
@name_argument
@click.option("--version", help="A version from the log. By default, the one that is rolling out.")
@all_option
@home_option
@json_option
def promote(name: str, version: str | None, everyone: bool, home: Path, as_json: bool) -> None:
    """Move a version to its next stage without waiting for results.

    \b
    Example:
      peerloom model promote partner --all --home studio
    """
    _order(home, as_json, lambda peer, registry: registry.promote(peer, name, version, everyone=everyone))


@model.command()
@name_argument
@click.option("--to", metavar="VERSION", help="A version from the log, or `fallback`. By default, the one before.")
@home_option
@json_option
def rollback(name: str, to: str | None, home: Path, as_json: bool) -> None:
    """Withdraw the version that is rolling out, or else the one that everyone runs.

    The trainer's candidates then wait until `pin --off`.

    \b
    Example:
      peerloom model rollback partner --home studio
    """
    _order(home, as_json, lambda peer, registry: registry.rollback(peer, name, to))


@model.command()
@name_argument
@click.argument("version", required=False)
@click.option("--off", is_flag=True, help="Let the model change again.")
@home_option
@json_option
def pin(name: str, version: str | None, off: bool, home: Path, as_json: bool) -> None:
    """Keep everyone on one version, by default the stable one.

    \b
    Example:
      peerloom model pin partner 3fa9c2d1 --home studio
    """
    if off and version:
        raise UsageError("--off takes no version")
    _order(
        home, as_json, lambda peer, registry: registry.unpin(peer, name) if off else registry.pin(peer, name, version)
    )


@model.command()
@name_argument
@click.argument("version", required=False)
@click.option("--at", metavar="TIME", help=f"When everyone switches. {TIME_HELP}")
@click.option("--cancel", is_flag=True, help="Drop the scheduled version.")
@home_option
@json_option
def schedule(name: str, version: str | None, at: str | None, cancel: bool, home: Path, as_json: bool) -> None:
    """Have nodes fetch a version now and run it from a set time. By default, the scheduled or the newest one.

    \b
    Example:
      peerloom model schedule partner 3fa9c2d1 --at 2030-06-01T18:00Z --home studio
    """
    if cancel == (at is not None):
        raise UsageError("give either --at TIME or --cancel")
    moment = None if at is None else seconds_of(at)
    _order(home, as_json, lambda peer, registry: registry.schedule(peer, name, version, moment))


@model.command()
@name_argument
@click.argument("version", required=False)
@click.option(
    "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The ONNX file to write."
)
@home_option
@json_option
def export(name: str, version: str | None, output: Path, home: Path, as_json: bool) -> None:
    """Write any version as plain ONNX, with the weights that nodes held. By default, the stable one.

    \b
    Example:
      peerloom model export partner 3fa9c2d1 --output partner.onnx --home studio
    """
    from peerloom.node.models import to_onnx

    found = _read(home, lambda registry: registry.version(name, version))
    output.write_bytes(to_onnx(found))
    report({"version": found.hash, "output": str(output)}, as_json, f"Wrote version {found.hash[:12]} to {output}.")
