"""Prints example dungeons for `peerloom data import`: python -m peerloom.simnet.levels [COUNT] > examples.jsonl"""

import itertools
import json

import click

from peerloom.simnet.levels.examples import example_levels, grid_of


@click.command(help=__doc__)
@click.argument("count", type=click.IntRange(0), default=20_000)
def main(count: int) -> None:
    for rows in itertools.islice(example_levels(), count):
        click.echo(json.dumps({"grid": grid_of(rows)}))


if __name__ == "__main__":
    main()
