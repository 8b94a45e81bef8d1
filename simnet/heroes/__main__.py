"""Writes a project that generates heroes into a new FOLDER, with its judge, its parts and COUNT examples."""

from pathlib import Path

import click

from peerloom.simnet.heroes.examples import write_project


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("count", type=click.IntRange(0), default=10_000)
def main(folder: Path, count: int) -> None:
    if any(folder.glob("*")):
        raise click.ClickException(f"{folder} is not empty")
    write_project(folder, count)


if __name__ == "__main__":
    main()
