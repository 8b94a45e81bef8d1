"""`peerloom codegen` and `peerloom native-sidecar`."""

import os
from pathlib import Path

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import FILE


@click.command()
@click.argument("project", type=FILE)
@click.option("--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A .h or a .cs file.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if the file is out of date.")
def codegen(project: Path, output: Path, check: bool) -> None:
    """Write typed structs for a project's streams, in C or in C#.

    \b
    Example:
      peerloom codegen peerloom.toml --output streams.h
      peerloom codegen peerloom.toml --output Assets/Streams.cs
    """
    from peerloom.node.studio.codegen import FIRST_LINE, LANGUAGES
    from peerloom.node.studio.project import read_project

    if output.suffix.lower() not in LANGUAGES:
        raise UsageError(f"{output} must end in {' or '.join(LANGUAGES)}, which gives the language")
    text = LANGUAGES[output.suffix.lower()](list(read_project(project).streams.values()))
    before = output.read_text(encoding="utf-8-sig", errors="replace") if output.exists() else ""
    if before == text:  # Left alone, so that a build tool sees no change.
        return
    if check:
        raise UsageError(f"{output} does not match {project}; run this again without --check")
    if before and FIRST_LINE not in before:
        raise UsageError(f"{output} was not written by this command; delete it, or choose another name")
    output.write_text(text, encoding="utf-8")


@click.command("native-sidecar")
def sidecar() -> None:
    """Be the sidecar of a game that uses the C library. The library starts this itself.

    \b
    Example:
      peerloom native-sidecar   # What the library runs when its option `sidecar` is "peerloom".
    """
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from peerloom.node.daemon.native.sidecar import main

    main()
