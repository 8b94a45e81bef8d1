"""`peerloom status`."""

from pathlib import Path

import click

from peerloom.netflow.home import Home
from peerloom.node.cli.common import home_option, json_option, report


@click.command()
@home_option
@json_option
def status(home: Path, as_json: bool) -> None:
    """Show what a node is doing, or its last report if it has stopped.

    \b
    Example:
      peerloom status --home dev/studio
    """
    layout = Home(home)
    report({"role": layout.role, "running": layout.running(), **layout.read_status()}, as_json)
