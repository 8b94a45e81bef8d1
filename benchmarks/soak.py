"""Twenty minutes of real daemons: three edges, the trainer and the sidecar of a game that keeps playing.

10,000 connections are made, used and closed at an even pace, to each edge in turn. Each is a new identity that
exchanges charters, makes a call and starts to follow the release feed. The game records 50 samples a second and
seals them every two seconds. At the end, the studio's export must hold each sample once.

Every daemon is read each second. Work in progress only adds to a reading and a leak raises them all, so the figure
for a stretch is its lowest reading. The last tenth of the run is compared with the third tenth, which leaves four
minutes to warm up. Flat means at most 5% more memory, and no more tasks or descriptors.
The log has every tenth's figure.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import trio

from benchmarks.harness import Row
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.home import Home
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node import MicroNode
from peerloom.node.releases.protocol import FOLLOW, PULL, Following, Held
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.processes import export, wait_for
from tests.support.projects import play, write_project

SECONDS = 20 * 60
CONNECTIONS = 10_000
SAMPLES_PER_S = 50
MEASURES = (("memory", "MB", 1 / 1.05), ("tasks", "tasks", 1), ("descriptors", "descriptors", 1))


class Daemon(NamedTuple):
    home: Home
    process: psutil.Process  # Reading it raises once the daemon has died, so a restart cannot hide a leak.

    def read(self) -> tuple[float, int, int]:
        return self.process.memory_info().rss / 1e6, self.home.read_status()["tasks"], self.process.num_fds()


async def visit(trust_store: TrustStore, edge: bytes) -> None:
    async def ignore(_):
        pass

    async with Peer(trust_store, Seams()).running() as peer, trio.open_nursery() as nursery:
        nursery.start_soon(peer.follow, edge, FOLLOW, Following(session=os.urandom(16)), ignore)
        await peer.call(edge, PULL, Held())
        nursery.cancel_scope.cancel()


async def soak(trust_store: TrustStore, game: MicroNode, daemons: dict[str, Daemon]) -> dict[str, list]:
    readings = {name: [] for name in daemons}
    edges, start = trust_store.current.edges, trio.current_time()

    async def play_and_read():
        for second in range(SECONDS):
            await trio.sleep_until(start + second)
            play(game, range(second * SAMPLES_PER_S, (second + 1) * SAMPLES_PER_S))
            for name, daemon in daemons.items():
                readings[name].append(daemon.read())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(play_and_read)
        for number in range(CONNECTIONS):
            await trio.sleep_until(start + number * SECONDS / CONNECTIONS)
            nursery.start_soon(visit, trust_store, edges[number % len(edges)].key)
    return readings


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            LocalNetwork(write_project(folder), folder / "dev") as network,
            MicroNode(network.network_file, folder / "game", consent=True, seal_after_s=2) as game,
        ):
            homes = [*network.edges, network.studio, Home(game.home)]
            wait_for(lambda: all("tasks" in home.read_status() for home in homes), what="every daemon's report")
            daemons = {home.path.name: Daemon(home, psutil.Process(home.read_status()["pid"])) for home in homes}
            readings = trio.run(soak, TrustStore(network.network_file, Disk()), game, daemons)
            rows = [row for name, series in readings.items() for row in compare(name, series)]
            assert game.flush(timeout=120), game.status()
            serials = sorted(row["serial"] for row in export(network.studio.path, "steps"))
            assert serials == list(range(SECONDS * SAMPLES_PER_S)), f"the export has {len(serials):,} samples"
    return rows


def compare(name: str, readings: list) -> list[Row]:
    rows, tenth = [], len(readings) // 10
    for (what, unit, target), series in zip(MEASURES, zip(*readings, strict=True), strict=True):
        lowest = [min(series[part * tenth : (part + 1) * tenth]) for part in range(10)]
        print(f"{name} {what}, by tenths:", *(f"{figure:.4g}" for figure in lowest), file=sys.stderr)
        rows.append(Row(f"soak, {name} {what}", unit, lowest[-1], "itself after warm-up", lowest[2], target))
    return rows
