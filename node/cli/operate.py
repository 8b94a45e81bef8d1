"""The operator's commands: `doctor`, `service`, `drain` and `dashboard`."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.node.cli.common import home_option, json_option, printable, report
from peerloom.node.cli.progress import progress_bar
from peerloom.node.cli.settings import settings_options
from peerloom.node.daemon.settings import Settings, load_settings


@click.command()
@home_option
@json_option
@settings_options
def doctor(home: Path, as_json: bool, overrides: dict[str, Any]) -> None:
    """Check the port, reachability, clock, disk, keys and peers, and say what to do. Exits with 1 if a check fails.

    Give it the settings that the daemon gets.

    \b
    Example:
      peerloom doctor --home edge
    """
    import trio

    from peerloom.netflow.base.seams import Seams
    from peerloom.node.daemon.operating.doctor import examine

    with progress_bar("Checking"):
        findings = trio.run(examine, Home(home), load_settings(Home(home), overrides), Seams())
    ok = all(finding.result != "failed" for finding in findings)
    lines = []
    for check, result, detail, advice in findings:
        lines += [f"{result:8} {check:13} {detail}", *([" " * 23 + advice] if advice else [])]
    report({"ok": ok, "checks": [finding._asdict() for finding in findings]}, as_json, "\n".join(map(printable, lines)))
    sys.exit(0 if ok else 1)


@click.command()
@home_option
@click.option("--user", help="Who runs the daemon. Default: the home's owner.")
@settings_options
def service(home: Path, user: str | None, overrides: dict[str, Any]) -> None:
    """Print a hardened systemd unit that runs this home's node with the settings given.

    \b
    Example:
      peerloom service --home /var/lib/peerloom | sudo tee /etc/systemd/system/peerloom.service
    """
    from peerloom.netflow.invite import identity
    from peerloom.netflow.links.sockets.address import parse_address
    from peerloom.netflow.trust_store import read_network_file
    from peerloom.node.daemon.operating.unit import unit
    from peerloom.node.edge.addresses import edge_addresses

    layout = Home(home.absolute())
    role, settings = layout.role, load_settings(layout, overrides)
    member = role == "edge" and read_network_file(layout.network_file).member(identity(layout).public)
    listen = edge_addresses(member.addresses, settings)[0] if member else ()
    command = [sys.executable, "-P", "-m", "peerloom.node.cli", "run", f"--home={layout.path}"]
    for name, given in overrides.items():
        command += [f"--{name.replace('_', '-')}={value}" for value in (given if isinstance(given, tuple) else [given])]
    low_port = any(0 < parse_address(address).port < 1024 for address in listen)
    archives = _archive_folders(layout) if role == "trainer" else []
    text = unit(role, layout.path, command, user or layout.path.owner(), low_port=low_port, archives=archives)
    click.echo(text, nl=False)


def _archive_folders(home: Home) -> list[Path]:
    from peerloom.datavault.mirror.storage import local_folder
    from peerloom.node.studio import Studio

    if not (home.path / "vault").exists():
        return []  # Made now, perhaps by root, it might be closed to the daemon's user.
    with Studio(home.path) as studio:
        return list(filter(None, map(local_folder, studio.vault.retention.urls)))


async def _drain_stopped_edge(home: Path, settings: Settings) -> int:
    from peerloom.netflow.base.seams import Seams
    from peerloom.netflow.base.tasks import background
    from peerloom.node.edge.role import Edge

    with contextlib.closing(Edge(home, Seams(), settings)) as edge:
        async with background() as nursery:
            await nursery.start(edge.run)
            await edge.peer.refresh_trust()
            return await edge.edge_vault.drain()


@click.command()
@home_option
@json_option
@settings_options
def drain(home: Path, as_json: bool, overrides: dict[str, Any]) -> None:
    """Hand an edge's shards to the other edges, then stop it. If they cannot take all, it stays in service.

    \b
    Example:
      peerloom drain --home edge
    """
    import trio

    from peerloom.node.http.dashboard.access import post

    layout = Home(home)
    if layout.role != "edge":
        raise UsageError(f"only an edge can be drained, and {home} has the role {layout.role}")
    with progress_bar("Handing the shards over"):
        if layout.running():
            shards = post(layout, "/api/drain")["shards"]
        else:
            with layout.lock():
                shards = trio.run(_drain_stopped_edge, home, load_settings(layout, overrides))
    text = f"The other edges hold all {shards:,} shards. Ask the studio to run `peerloom network revoke` for this edge."
    report({"shards": shards}, as_json, text)


@click.command()
@home_option
@json_option
def dashboard(home: Path, as_json: bool) -> None:
    """Print the link to a running daemon's dashboard. The link holds a secret that lasts until the daemon stops.

    \b
    Example:
      peerloom dashboard --home dev/studio
    """
    from peerloom.node.http.dashboard.access import dashboard_link

    link = dashboard_link(Home(home))
    report({"link": link}, as_json, link)
