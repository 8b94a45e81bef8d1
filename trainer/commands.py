"""`peerloom model`: the registry, from the command line. Each command works whether or not the trainer runs."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from peerloom.netflow.errors import RefusedError, UnreachableError, UsageError
from peerloom.node.cli.common import FILE, home_option, json_option, printable, report
from peerloom.trainer.refinement.command import refine
from peerloom.trainer.rollout.times import seconds_of

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.trainer.registry import Registry

T = TypeVar("T")

_TIME_HELP = "Such as 2030-06-01T18:00:00+02:00, or +2h. With no zone, UTC."
name_argument = click.argument("name")
all_option = click.option("--all", "everyone", is_flag=True, help="Skip the stages, and give it to everyone.")


def _with_registry(home: Path, work: "Callable[[Peer, Registry], Awaitable[T]]") -> T:
    from peerloom.trainer.publishing import with_registry

    return with_registry(home, lambda _, peer, registry: work(peer, registry))


def _read(home: Path, read: "Callable[[Registry], T]", *, survey: bool = False) -> T:
    """Reading works with no edge in reach, from what this home knows."""

    async def work(peer: "Peer", registry: "Registry") -> T:
        with contextlib.suppress(UnreachableError, RefusedError):
            await registry.catch_up(peer)
            if survey:
                await registry.survey(peer)
        return read(registry)

    return _with_registry(home, work)


def _where(state: dict[str, Any]) -> str:
    parts = [f"{version[:12]} on {percent:g}%" for version, percent in state["live"].items()] or ["nothing live"]
    if order := state["scheduled"]:
        parts.append(f"{order['version'][:12]} for everyone from {order['at']}")
    return ", ".join(parts)


def _entry_text(entry: dict[str, Any]) -> str:
    lines = [f"{entry['time']}  release {entry['release']}  {entry['action']}: {_where(entry)}", entry["reason"]]
    if added := entry["added"]:
        facts = [f"{added['payload']} of {added['payload_bytes']:,} bytes"]
        facts += [f"parent {added['parent'][:12]}"] if added["parent"] else []
        facts += [f"dataset {added['dataset_version']}"] if added["dataset_version"] else []
        facts += [f"{measure} {value:.4g}" for measure, value in added["scores"].items()]
        lines.append(f"version {added['version'][:12]}: {', '.join(facts)}")
    if entry["withdrawn"]:
        lines.append(f"withdrew {entry['withdrawn'][:12]}")
    if seen := entry["comparison"]:
        lines.append(
            f"{seen['metric']} {seen['candidate']:.4g} against {seen['control']:.4g}, difference "
            f"{seen['low']:+.3g} to {seen['high']:+.3g}, "
            f"on {seen['candidate_players']} and {seen['control_players']} players"
        )
    return "\n    ".join(map(printable, lines))


def _order(home: Path, as_json: bool, work: "Callable[[Peer, Registry], Awaitable[dict[str, Any]]]") -> None:
    entry = _with_registry(home, work)
    held = (
        f"\nThe trainer's candidates wait until `peerloom model pin {entry['model']} --off`." if entry["hold"] else ""
    )
    report(entry, as_json, _entry_text(entry) + held)


@click.group()
def model() -> None:
    """Publish models, and choose which version runs where.

    \b
    Example:
      peerloom model log partner --home studio
    """


model.add_command(refine)


@model.command()
@name_argument
@click.argument("file", type=FILE)
@click.option("--samples", type=FILE, help="Held-out inputs as .npz, one array each. They make the diff small.")
@click.option("--state", multiple=True, metavar="INPUT=OUTPUT", help="Feed an output to an input on the next call.")
@click.option("--dataset", default="", help="The dataset version that it was trained on, for the log.")
@all_option
@click.option("--at", metavar="TIME", help=f"Have nodes fetch it now, and run it from then. {_TIME_HELP}")
@click.option("--register-only", is_flag=True, help="Keep it for a later promote or schedule.")
@click.option("--force", is_flag=True, help="Skip the offline gate, and allow a version that was rolled back.")
@home_option
@json_option
def publish(
    name: str,
    file: Path,
    samples: Path | None,
    state: tuple[str, ...],
    dataset: str,
    everyone: bool,
    at: str | None,
    register_only: bool,
    force: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Release an ONNX file as a version of a model. It takes the place of any version that is rolling out.

    \b
    Example:
      peerloom model publish partner partner.onnx --home studio
    """
    from peerloom.trainer.candidate import Candidate
    from peerloom.trainer.export import from_onnx
    from peerloom.trainer.publishing import publish_candidate
    from peerloom.trainer.registry import Terms

    if register_only and (everyone or at):
        raise UsageError("--register-only releases nothing, so it cannot go with --all or --at")
    if any(pair.count("=") != 1 for pair in state):
        raise UsageError("--state takes INPUT=OUTPUT, such as --state memory=next_memory")
    terms = Terms(everyone, None if at is None else seconds_of(at), register_only, force)
    arrays = _read_samples(samples) if samples else None
    version = from_onnx(file, state=dict(pair.split("=") for pair in state), samples=arrays)
    decision = publish_candidate(home, name, Candidate(version, arrays, {}, {"file": file.name}, dataset), terms)
    if decision.refused:
        raise UsageError(f"{file} was not released: {decision.reason}. --force releases it anyway")
    if dataset:
        _warn_of_unknown_dataset(home, dataset)
    done = f"is in release {decision.release}" if decision.released else "is in the registry"
    text = f"Version {(decision.version or '')[:12]} of {name} {done}: {decision.reason}."
    report({"model": name, **dataclasses.asdict(decision)}, as_json, f"{text}\nNow: {_where(decision.state)}.")


def _warn_of_unknown_dataset(home: Path, dataset: str) -> None:
    """It may name data that is kept elsewhere, so this is no error."""
    from peerloom.node.studio import Studio

    with Studio(home) as studio:
        try:
            studio.catalog.version(dataset)
        except UsageError as error:
            click.echo(f"Warning: `data log` will not list this version beside its data, since {error}", err=True)


def _read_samples(path: Path) -> dict[str, Any]:
    import zipfile
    import zlib

    import numpy as np

    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is not a .npz file of numbers, as numpy.savez writes one") from error


@model.command()
@name_argument
@click.option("--at", metavar="TIME", help=f"Show only what was live then. {_TIME_HELP}")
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
    entries = _read(home, lambda registry: registry.log(name, at=moment, limit=limit or -1))
    report(entries, as_json, "\n".join(map(_entry_text, entries)) or f"No version of {name} was live yet.")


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
    report(states, as_json, None if states else "No model has been published yet.")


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

    The trainer's candidates then wait, until `pin --off` or the next version that you publish or promote.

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
@click.option("--at", metavar="TIME", help=f"When everyone switches. {_TIME_HELP}")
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
