"""`peerloom generate`: a level from a prompt."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.node.cli.common import Number, home_option, json_option, printable, report

if TYPE_CHECKING:
    from peerloom.node.models.generators.generator import Generator

_KEEP_LENGTH_MAX = 2**16


@click.command()
@click.argument("prompt", default="")
@home_option
@click.option("--model", "name", help="The generator, if the project has several.")
@click.option("--seed", type=int, help="The same seed, prompt and version give the same level.")
@click.option("--keep", type=click.File(encoding="utf-8-sig"), help="A level to edit, with ? in the cells to fill.")
@click.option("--input", "inputs", type=(str, float), multiple=True, metavar="NAME VALUE", help="Such as: skill 0.8")
@click.option("--png", type=click.Path(dir_okay=False, path_type=Path), help="Draw it to this file instead.")
@click.option("--timeout", default=30.0, type=Number(0, 3600), help="Seconds to wait for a version.")
@json_option
def generate(
    prompt: str,
    home: Path,
    name: str | None,
    seed: int | None,
    keep: TextIO | None,
    inputs: tuple[tuple[str, float], ...],
    png: Path | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Generate a level from a prompt, and draw it.

    A player's home answers with the version that it holds. For any other folder with a network.json, the newest
    version is fetched from the edges.

    \b
    Example:
      peerloom generate "many enemies, long path" --home dev --seed 7 > level.txt
      peerloom generate "add enemies" --home dev --keep level.txt --png level.png
    """
    from peerloom.node.models.generators import drawing

    try:
        kept = keep.read(_KEEP_LENGTH_MAX) if keep else None
    except UnicodeDecodeError as error:
        raise UsageError(f"--keep must be UTF-8 text: {error}") from error
    with _open_generator(home, name, timeout) as generator:
        level = generator.sampler().level(prompt, seed, kept, dict(inputs))
    if png:
        drawing.as_picture(level).save(png, "PNG")
    if as_json or not png:
        report(level.document(), as_json, drawing.as_text(level) if sys.stdout.isatty() else str(level))
    notes = [f"{', '.join(level.understood) or 'any level'} (seed {level.seed}, version {level.version[:12]})"]
    if level.unknown_words:
        notes.append(f"Not understood: {', '.join(level.unknown_words)}")
        notes.append(f"A prompt can ask for: {', '.join(level.legend.known_phrases)}")
    click.echo("\n".join(map(printable, notes)), err=True)


@contextlib.contextmanager
def _open_generator(folder: Path, name: str | None, timeout_s: float) -> Iterator["Generator"]:
    from peerloom.datavault.settings import suggest
    from peerloom.netflow.home import Home
    from peerloom.netflow.trust_store import read_network_file
    from peerloom.node import MicroNode
    from peerloom.node.models import ModelLoader
    from peerloom.node.models.generators.generator import Generator
    from peerloom.node.releases.model_spec import model_names

    network = Home(folder).network_file
    names = model_names(read_network_file(network), generators_only=True)
    if not names:
        raise UsageError('this network has no model with task = "levels"')
    if name is None and len(names) > 1:
        raise UsageError(f"say which generator with --model: {', '.join(names)}")
    if (name := name or names[0]) not in names:
        raise UsageError(f"there is no generator {name[:80]!r}; {suggest(name, names)}")
    if (held := Generator(ModelLoader(folder / "models").model(name))).version:
        yield held
        return
    with tempfile.TemporaryDirectory() as home, MicroNode(network, home) as node:
        if not (fetched := node.generator(name)).wait(timeout_s):
            raise UnreachableError(
                f"no version of {name!r} arrived in {timeout_s:g} s; "
                "check that an edge is running, and with `peerloom model log` that one has been released"
            )
        yield fetched
