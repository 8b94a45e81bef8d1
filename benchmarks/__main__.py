import json
import multiprocessing
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor

import click
from rich.console import Console
from rich.table import Table

import benchmarks
from benchmarks.harness import Row, SkippedError, rows_of

NAMES = sorted(
    module.name
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if not module.ispkg and module.name not in ("__main__", "harness")
)
# Each of these takes from five minutes to over half an hour.
LONG = ["export", "learning", "levels", "reinforcement", "soak", *(n for n in NAMES if n.startswith("training_"))]
KEYS = ("name", "unit", "ours", "peer_name", "peer", "ratio", "target", "met")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--json", "as_json", is_flag=True, help="Print the rows as one JSON list.")
@click.option("--all", "everything", is_flag=True, help=f"Also run the long ones: {', '.join(LONG)}.")
def main(names: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """Run the named benchmarks, or all but the long ones, each beside its peer. Exits with 1 if a target is missed."""
    rows = []
    for name in names or [name for name in NAMES if everything or name not in LONG]:
        click.echo(f"running {name}", err=True)
        try:
            # A process of its own, as each peer has, so that none inherits another's heap and threads.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows += process.submit(rows_of, name).result()
        except SkippedError as reason:
            click.echo(f"skipped {name}: {reason}", err=True)
    if as_json:
        click.echo(json.dumps([{key: getattr(row, key) for key in KEYS} for row in rows], indent=2))
    else:
        print_table(rows)
    sys.exit(not all(row.met for row in rows))


def print_table(rows: list[Row]) -> None:
    table = Table(*KEYS)
    for row in rows:
        ours, peer, ratio, target = (f"{figure:.4g}" for figure in (row.ours, row.peer, row.ratio, row.target))
        table.add_row(row.name, row.unit, ours, row.peer_name, peer, ratio, target, "yes" if row.met else "MISSED")
    Console(markup=False, width=None if sys.stdout.isatty() else 200).print(table)


if __name__ == "__main__":
    main(prog_name="./run bench")
