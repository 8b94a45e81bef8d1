"""`peerloom model publish`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import FILE, home_option, json_option, printable, report
from peerloom.node.cli.progress import progress_bar
from peerloom.node.cli.status_text import shares_text
from peerloom.trainer.cli.common import TIME_HELP, all_option, hold_text, name_argument
from peerloom.trainer.registry.rollout.times import seconds_of


@click.command()
@name_argument
@click.argument("file", type=FILE)
@click.option("--samples", type=FILE, help="Held-out inputs as .npz, one array each. They make the diff small.")
@click.option("--state", multiple=True, metavar="INPUT=OUTPUT", help="Feed an output to an input on the next call.")
@click.option("--dataset", default="", help="The dataset version that it was trained on, for the log.")
@all_option
@click.option("--at", metavar="TIME", help=f"Have nodes fetch it now, and run it from then. {TIME_HELP}")
@click.option("--register-only", is_flag=True, help="Keep it for a later promote or schedule.")
@click.option("--force", is_flag=True, help="Skip the offline gate. Allow a rolled-back version or a look-alike name.")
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
    with progress_bar("Checking the file") as progress:
        version = from_onnx(file, state=dict(pair.split("=") for pair in state), samples=arrays)
        progress.label = "Judging and sending it"
        decision = publish_candidate(home, name, Candidate(version, arrays, {}, {"file": file.name}, dataset), terms)
    if decision.refused:
        raise UsageError(f"{file} was not released: {decision.reason}. --force releases it anyway")
    if dataset:
        _warn_of_unknown_dataset(home, dataset)
    done = f"is in release {decision.release}" if decision.released else "is in the registry"
    text = f"Version {(decision.version or '')[:12]} of {name} {done}: {decision.reason}."
    lines = [text, f"Now: {shares_text(decision.state)}.", *map(printable, decision.state["left_behind"])]
    lines += hold_text(home, name, decision.state)
    report({"model": name, **dataclasses.asdict(decision)}, as_json, "\n".join(lines))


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
