"""`peerloom generate`: a level or a character from a prompt."""

import contextlib
import json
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
@click.option("--keep", type=click.File(encoding="utf-8-sig"), help="An earlier output to change. ? marks a hole.")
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
    """Generate a level or a character from a prompt, and draw it.

    A player's home answers with the version that it holds. For any other folder with a network.json, the newest
    version is fetched from the edges.

    \b
    Example:
      peerloom generate "many enemies, long path" --home dev --seed 7 > level.txt
      peerloom generate "add enemies" --home dev --keep level.txt --png level.png
      peerloom generate "an elf in a red robe" --home heroes > elf.json
      peerloom generate "give her a bow" --home heroes --keep elf.json --png elf.png
    """
    from peerloom.node.models.generators import drawing
    from peerloom.node.models.generators.results import Character

    try:
        kept = keep.read(_KEEP_LENGTH_MAX) if keep else None
    except UnicodeDecodeError as error:
        raise UsageError(f"--keep must be UTF-8 text: {error}") from error
    with _open_generator(home, name, timeout) as generator:
        sampler = generator.sampler()
        made = sampler.level(prompt, seed, _record(kept) if kept and sampler.legend.slots else kept, dict(inputs))
    is_character = isinstance(made, Character)
    if png and is_character:
        png.write_bytes(made.png())
    elif png:
        drawing.as_picture(made).save(png, "PNG")
    if as_json or not png:
        plain = json.dumps(made.record, ensure_ascii=False) if is_character else str(made)
        report(made.document(), as_json, drawing.as_text(made) if sys.stdout.isatty() else plain)
    understood = "; ".join(made.understood) if is_character else ", ".join(made.understood)
    anything = "any character" if is_character else "any level"
    notes = [f"{understood or anything} (seed {made.seed}, version {made.version[:12]})", *made.problems]
    if made.unknown_words:
        notes.append(f"Not understood: {', '.join(made.unknown_words)}")
        notes.append(f"A prompt can ask for: {', '.join(made.legend.wishes)}")
    click.echo("\n".join(map(printable, notes)), err=True)


def _record(text: str) -> object:
    """A character's record, from what the command printed with or without --json."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--keep must hold a character's record as JSON: {error}") from error
    return document["record"] if isinstance(document, dict) and isinstance(document.get("record"), dict) else document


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
        raise UsageError('this network has no model with task = "levels" or "characters"')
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
