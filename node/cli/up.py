"""`peerloom up`."""

import contextlib
import signal
import time
from pathlib import Path

import click

from peerloom.node.cli.common import FILE, home_option, require_trainer_extra


@click.command()
@click.argument("project", type=FILE)
@home_option
@click.option("--edges", type=click.IntRange(1, 32), help="By default, as many as the folder has, or 3.")
@click.option("--no-trainer", is_flag=True, help="Run only the edges.")
def up(project: Path, home: Path, edges: int | None, no_trainer: bool) -> None:
    """Run a whole network on this machine, for development, until SIGINT or SIGTERM.

    It creates or reuses the homes `studio`, `edge-1` and so on inside the folder, and writes `network.json` there.

    \b
    Example:
      peerloom up peerloom.toml --home dev
    """
    from peerloom.node.studio.local_network import LocalNetwork

    if not no_trainer:
        require_trainer_extra("or run only the edges with --no-trainer")
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell starts background jobs with SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), LocalNetwork(project, home, edges, trainer=not no_trainer) as network:
        names = ", ".join(network.processes)
        click.echo(f"ready: {names}. Games join with {network.network_file}\ndashboard: {network.dashboard_link}")
        alive = dict(network.processes)
        while alive:
            time.sleep(0.2)
            for name in [name for name, process in alive.items() if process.poll() is not None]:
                code = alive.pop(name).returncode
                click.echo(
                    f"{name} stopped with status {code}; restart it: peerloom run --home {home / name}", err=True
                )
        raise click.ClickException(f"every node has stopped; their logs are in {home}")
