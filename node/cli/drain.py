"""`peerloom drain`: hand an edge's shards over, through its daemon or by running the edge for as long as that takes."""

import contextlib
import time
from pathlib import Path

import click

from peerloom.netflow.errors import UnreachableError, UsageError
from peerloom.node.cli.common import home_option, json_option, report
from peerloom.node.home import Home


def _drain_running(home: Home) -> int:
    from peerloom.datavault.keeper.drain import ask_for_drain, drain_outcome
    from peerloom.node.cli.vault import open_inventory

    with open_inventory(home) as inventory:
        ask_for_drain(inventory)
        while (shards := drain_outcome(inventory)) is None:
            if not home.running():
                raise UnreachableError("the edge stopped while it was draining; run the command again")
            time.sleep(0.2)
        return shards


def _drain_stopped(home: Home) -> int:
    import trio

    from peerloom.netflow.seams import Seams
    from peerloom.node.edge import Edge
    from peerloom.node.settings import load_settings

    async def work() -> int:
        with home.lock(), contextlib.closing(Edge(home.path, Seams(), load_settings(home))) as edge:
            async with trio.open_nursery() as nursery:
                await nursery.start(edge.run)
                await edge.peer.refresh_trust()
                shards = await edge.keeper.drain()
                nursery.cancel_scope.cancel()
        return shards

    return trio.run(work)


@click.command()
@home_option
@json_option
def drain(home: Path, as_json: bool) -> None:
    """Hand an edge's shards to the other edges, before it leaves for good.

    It ends once the others have proved that they hold every shard. The edge takes no more until it is restarted,
    and nothing on it is deleted. Its daemon may be running or not.

    \b
    Example:
      peerloom drain --home edge-1
    """
    layout = Home(home)
    if layout.role != "edge":
        raise UsageError(f"{home} is not an edge's home, and only edges hold shards for the network")
    shards = _drain_running(layout) if layout.running() else _drain_stopped(layout)
    text = f"All {shards:,} shards are safe on other edges. Stop this edge, and have the studio revoke it."
    report({"drained": True, "shards": shards}, as_json, text)
