"""`peerloom status`."""

from pathlib import Path

import click

from peerloom.netflow.home import Home
from peerloom.node.cli.common import home_option, json_option, printable, report
from peerloom.node.cli.status_text import status_lines


@click.command()
@home_option
@json_option
def status(home: Path, as_json: bool) -> None:
    """Show whether a node works and its main figures, or its last report if it has stopped. --json has all.

    \b
    Example:
      peerloom status --home dev/studio
    """
    layout = Home(home)
    found = {"role": layout.role, "running": layout.running(), **layout.read_status()}
    report(found, as_json, "" if as_json else "\n".join(map(printable, status_lines(found))))
