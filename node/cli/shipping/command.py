"""`peerloom build-sidecar`."""

from pathlib import Path

import click

from peerloom.node.cli.common import FOLDER, json_option, report
from peerloom.node.cli.progress import progress_bar


@click.command("build-sidecar")
@click.option("--output", default="dist", show_default=True, type=FOLDER, help="Where to put `peerloom-micro`.")
@json_option
def build_sidecar(output: Path, as_json: bool) -> None:
    """Build the sidecar for this system, as a folder to ship with a game. Players need no Python.

    \b
    Example:
      peerloom build-sidecar --output dist
    """
    from peerloom.node.cli.shipping.freezing import build

    with progress_bar("Building"):
        built = build(output)
    report(built, as_json)
