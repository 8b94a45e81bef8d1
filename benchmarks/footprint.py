"""What Peerloom costs when it does nothing, measured on real processes around one edge.

- Opening: a new interpreter times `from peerloom.node import MicroNode` and the constructor. Median of seven.
- The sidecar, as `peerloom build-sidecar` makes it: its folder under `tar` and `xz -9`; the time from starting it
  to its first answer, which it gives with its outbox open (median of seven); and CPU time over 20 s and resident
  memory, after it has received and checked a model. Beside it, the resident memory of an idle Flower SuperNode with
  its child processes.
- The install: the disk space of all that `pip install .` adds to a new venv, with its bytecode.
- The crowd: 2,000 peers in this process each connect to the edge and follow its release feed, as a sidecar does.
  The figure is the edge's whole resident memory.
- `peerloom status`: the whole command, on that edge with the crowd connected. Median of seven.
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
import trio

from benchmarks.harness import Row, run_script
from benchmarks.support.flower_peer import FLOWER, flower_python
from benchmarks.support.one_edge import OneEdge, one_edge
from peerloom.node import MicroNode
from peerloom.node.cli.shipping.freezing import build
from peerloom.node.releases.protocol import FOLLOW, Following
from peerloom.node.spool.options import DeviceOptions
from peerloom.node.spool.pipe import GameMessage, line
from tests.support.environments import ROOT
from tests.support.live import Live
from tests.support.networks import until
from tests.support.processes import wait_for

RUNS = 7
IDLE_S = 20
CROWD = 2000
LIMIT = "stated limit"

OPEN = """
import sys, time
began = time.perf_counter()
from peerloom.node import MicroNode
with MicroNode(sys.argv[1], home=sys.argv[2], consent=True):
    print(time.perf_counter() - began)
"""


def opening_ms(edge: OneEdge) -> float:
    homes = (edge.network_file.with_name(f"game-{number}") for number in range(RUNS))
    commands = ([sys.executable, "-P", "-c", OPEN, edge.network_file, home] for home in homes)
    return 1000 * statistics.median(float(subprocess.check_output(command)) for command in commands)


def xz_mb(folder: Path) -> float:
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w:xz", preset=9) as archive:
            archive.add(folder, folder.name)
        return file.tell() / 1e6


def start_ms(sidecar: Path, edge: OneEdge) -> float:
    with tempfile.TemporaryDirectory() as home:
        shutil.copy(edge.network_file, home)
        began = time.perf_counter()
        with subprocess.Popen([sidecar, "sidecar", home], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdin.write(line(GameMessage(DeviceOptions(), os.getpid())))
            process.stdin.flush()
            assert process.stdout.readline()
            return 1000 * (time.perf_counter() - began)


def idle_sidecar(sidecar: Path) -> tuple[float, float]:
    """Its share of a core in percent, and its MB."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Live(Path(folder)) as network,
        MicroNode(network.network_file, Path(folder, "game"), consent=True, sidecar=sidecar) as node,
    ):
        version = network.publish("echo", [2, 3])
        wait_for(lambda: node.model("echo").version == version)
        process = psutil.Process(node.status()["sidecar"]["pid"])
        time.sleep(2)
        process.cpu_percent()
        time.sleep(IDLE_S)
        return process.cpu_percent(), process.memory_info().rss / 1e6


def install_mib() -> float:
    def disk_bytes(folder: str) -> int:
        return sum(512 * path.lstat().st_blocks for path in Path(folder).rglob("*"))

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        empty = disk_bytes(folder)
        pip = [Path(folder, "bin", "pip"), "install", "-q", "-c", ROOT / "requirements.lock", ROOT]
        subprocess.run(pip, check=True, stdout=sys.stderr)
        return (disk_bytes(folder) - empty) / 2**20


def status_ms(home: Path) -> float:
    began = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("peerloom"), "status", "--home", home], check=True, capture_output=True
    )
    return 1000 * (time.perf_counter() - began)


async def crowded(edge: OneEdge) -> tuple[float, float]:
    """The edge's MB, and the milliseconds of `peerloom status`."""

    async def ignore(_):
        pass

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * CROWD), hard))
    async with trio.open_nursery() as nursery:
        for _ in range(CROWD):
            peer = edge.new_peer()
            await nursery.start(peer.run)
            await peer.refresh_trust()
            nursery.start_soon(peer.follow, edge.key, FOLLOW, Following(session=os.urandom(16)), ignore)
        await until(lambda: edge.peer_status()["strangers"] == CROWD and edge.peer_status()["streams"] >= CROWD)
        times = [await trio.to_thread.run_sync(status_ms, edge.home.path) for _ in range(RUNS)]
        megabytes = edge.process.memory_info().rss / 1e6
        nursery.cancel_scope.cancel()
    return megabytes, statistics.median(times)


def run() -> list[Row]:
    flower_mb = run_script(flower_python(), "flower_idle.py") / 1e6
    with one_edge() as edge, tempfile.TemporaryDirectory() as dist:
        sidecar = Path(build(Path(dist))["folder"], "peerloom-micro")
        packed_mb = xz_mb(sidecar.parent)
        open_ms = opening_ms(edge)
        sidecar_ms = statistics.median(start_ms(sidecar, edge) for _ in range(RUNS))
        percent, sidecar_mb = idle_sidecar(sidecar)
        wait_for(lambda: edge.peer_status()["strangers"] == 0)
        edge_mb, answer_ms = trio.run(crowded, edge)
    return [
        Row("footprint, import and open a node", "ms", open_ms, LIMIT, 300, 1),
        Row("footprint, pip install", "MiB", install_mib(), LIMIT, 250, 1),
        Row("footprint, sidecar as xz", "MB", packed_mb, LIMIT, 25, 1),
        Row("footprint, start the sidecar", "ms", sidecar_ms, LIMIT, 500, 1),
        Row("footprint, sidecar memory after a model", "MB", sidecar_mb, LIMIT, 75, 1),
        Row("footprint, idle sidecar CPU", "% of a core", max(percent, 0.05), LIMIT, 1, 1),  # One clock tick in 20 s.
        Row("footprint, idle sidecar memory", "MB", sidecar_mb, f"{FLOWER} SuperNode", flower_mb, 2),
        Row(f"footprint, edge with {CROWD:,} idle micro nodes", "MB", edge_mb, LIMIT, 1000, 1),
        Row("footprint, peerloom status", "ms", answer_ms, LIMIT, 300, 1),
    ]
