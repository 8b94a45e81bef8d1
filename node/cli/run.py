"""`peerloom run`."""

from pathlib import Path
from typing import Any

import click

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.node.cli.common import FILE, home_option
from peerloom.node.cli.settings import settings_options
from peerloom.node.daemon.settings import load_settings


@click.command()
@home_option
@click.option(
    "--role", type=click.Choice(["edge", "micro", "trainer", "worker"]), help="By default, what the home was made for."
)
@click.option("--invite", type=FILE, help="Join as the edge that this invite admits. Needed once.")
@click.option("--network", type=FILE, help="Join as a micro node of this network.json. Needed once.")
@click.option("--with-process", type=click.IntRange(1), metavar="PID", help="Stop when this process, the game, ends.")
@click.option("--with-parent", is_flag=True, hidden=True)
@settings_options
def run(
    home: Path,
    role: str | None,
    invite: Path | None,
    network: Path | None,
    with_process: int | None,
    with_parent: bool,
    overrides: dict[str, Any],
) -> None:
    """Run one node until SIGINT or SIGTERM.

    Each setting is also a key of `node.toml` in the home. A flag overrides the environment, and that the file.

    \b
    Example:
      peerloom run --home edge --invite frankfurt.invite
    """
    from peerloom.netflow.invite import accept_invite, read_invite
    from peerloom.netflow.trust_store import TrustStore, read_network_file
    from peerloom.node.daemon.operating.logs import start_logging
    from peerloom.node.daemon.process import run_daemon

    layout = Home(home)
    settings = load_settings(layout, overrides)
    if invite:
        accept_invite(home, read_invite(invite))
    if network:
        shipped = read_network_file(network)
        layout.create()
        TrustStore(layout.network_file, Disk(), shipped)
    if not layout.network_file.exists():
        raise UsageError(
            f"{home} has joined no network: give an edge --invite, give a micro node --network, "
            "or make a studio's home with `peerloom network create`"
        )
    if role not in (None, layout.role):
        raise UsageError(f"{home} was made for the role {layout.role}, not {role}")
    start_logging(settings.log_format, settings.log_level)
    run_daemon(home, layout.role, settings, with_parent=with_parent, with_process=with_process)
