"""`peerloom run`."""

import logging
from pathlib import Path

import click

from peerloom.netflow.disk import Disk
from peerloom.netflow.errors import UsageError
from peerloom.node.cli.common import FILE, home_option
from peerloom.node.home import Home


@click.command()
@home_option
@click.option("--role", type=click.Choice(["edge", "micro", "trainer"]), help="By default, what the home was made for.")
@click.option("--invite", type=FILE, help="Join as the edge that this invite admits. Needed once.")
@click.option("--network", type=FILE, help="Join as a micro node of this network.json. Needed once.")
@click.option("--listen", multiple=True, metavar="HOST:PORT", help="Where an edge listens.")
@click.option("--announce", multiple=True, metavar="HOST:PORT", help="Where others reach an edge.")
@click.option("--api-port", type=click.IntRange(0, 65535), default=0, help="The local HTTP API's port. Default: any.")
@click.option("--build", default="", help="The game build that samples recorded through the API carry.")
@click.option("--with-process", type=click.IntRange(1), metavar="PID", help="Stop when this process, the game, ends.")
@click.option("--with-parent", is_flag=True, hidden=True)
def run(
    home: Path,
    role: str | None,
    invite: Path | None,
    network: Path | None,
    listen: tuple[str, ...],
    announce: tuple[str, ...],
    api_port: int,
    build: str,
    with_process: int | None,
    with_parent: bool,
) -> None:
    """Run one node until SIGINT or SIGTERM.

    \b
    Example:
      peerloom run --home edge --invite frankfurt.invite
    """
    from peerloom.netflow.trust_store import TrustStore, read_network_file
    from peerloom.node.daemon import run_daemon
    from peerloom.node.invite import accept_invite, read_invite
    from peerloom.node.settings import Settings

    layout = Home(home)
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
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("peerloom").setLevel(logging.INFO)
    run_daemon(
        home,
        layout.role,
        Settings(listen, announce, api_port=api_port, build=build),
        with_parent=with_parent,
        with_process=with_process,
    )
