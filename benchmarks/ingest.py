"""Acknowledged shards a second into three edges, from 100 clients, beside a floor.

The edges are real daemons with default settings, but for a ration high enough that one address can be 100 players.
The clients are 100 micro peers in this process, each with its own connection. Each sends one shard at a time, and
verifies the receipts. The clock stops when the last is acknowledged, and every edge must then come to hold them all.
The floor (peers/ingest_floor.py) has the same processes and clients, and only encrypts, sends, hashes and syncs three
copies. Connections are made before the clock starts. Standard error also gets the CPU time of all four processes.
"""

import contextlib
import functools
import random
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from subprocess import PIPE

import psutil
import trio

from benchmarks.harness import Row
from benchmarks.peers import ingest_floor
from benchmarks.support.noise import noise_shard
from peerloom.datavault.client import upload
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.processes import started, wait_for
from tests.support.projects import STREAMS, write_project

CLIENTS = 100
LOADS = {"16 KiB": (16 * 2**10, 80), "1 MiB": (2**20, 6)}  # Bytes a shard, and shards a client.

Send = Callable[[bytes], Awaitable[None]]


async def _drive(name: str, clients: Sequence[Send], pids: Sequence[int]) -> dict[str, float]:
    """Shards a second, for each load."""
    rng, rates, processes = random.Random(0), {}, [psutil.Process(), *map(psutil.Process, pids)]

    async def play(send: Send, noise: bytes, count: int) -> None:
        for _ in range(count):
            await send(noise_shard(64, rng) + noise)

    async def load(size: int, count: int) -> None:
        noise = rng.randbytes(size - 64)
        async with trio.open_nursery() as nursery:
            for send in clients:
                nursery.start_soon(play, send, noise, count)

    await load(1024, 1)
    for label, (size, count) in LOADS.items():
        start, cpu_s = time.perf_counter(), [sum(process.cpu_times()[:2]) for process in processes]
        await load(size, count)
        rates[label] = CLIENTS * count / (time.perf_counter() - start)
        spent = [sum(process.cpu_times()[:2]) - before for process, before in zip(processes, cpu_s, strict=True)]
        each_ms = [seconds * 1000 / CLIENTS / count for seconds in (spent[0], sum(spent[1:]))]
        print(f"{name}, {label}: CPU a shard {each_ms[0]:.2f} ms in clients, {each_ms[1]:.2f} ms in servers")
    return rates


async def _ours(network: LocalNetwork) -> dict[str, float]:
    seams = Seams()
    trust_store = TrustStore(network.network_file, seams.disk)
    async with trio.open_nursery() as nursery:
        peers = [Peer(trust_store, seams) for _ in range(CLIENTS)]
        for peer in peers:
            await nursery.start(peer.run)
        clients = [functools.partial(upload, peer) for peer in peers]
        rates = await _drive("ours", clients, [process.pid for process in network.processes.values()])
        nursery.cancel_scope.cancel()
    return rates


async def _floor(folder: Path) -> dict[str, float]:
    async with contextlib.AsyncExitStack() as stack:
        commands = [[sys.executable, ingest_floor.__file__, folder / f"floor-{number}"] for number in range(3)]
        servers = [stack.enter_context(started(command, stdout=PIPE)) for command in commands]
        ports, clients = [int(server.stdout.readline()) for server in servers], []
        for _ in range(CLIENTS):
            streams = [await stack.enter_async_context(await trio.open_tcp_stream("127.0.0.1", at)) for at in ports]
            clients.append(functools.partial(ingest_floor.store, streams))
        return await _drive("floor", clients, [server.pid for server in servers])


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        floor = trio.run(_floor, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        project = write_project(Path(folder), STREAMS + "[vault]\nupload_mb_per_s = 10000\n")
        with LocalNetwork(project, Path(folder) / "net", 3, trainer=False) as network:
            ours = trio.run(_ours, network)
            sent = CLIENTS * (1 + sum(count for _, count in LOADS.values()))
            wait_for(lambda: all(edge.read_status()["vault"]["shards"] == sent for edge in network.edges))
    peer = "floor: encrypt, send, hash, sync"
    return [Row(f"ingest {label}", "shards/s", ours[label], peer, floor[label], 1 / 3, True) for label in LOADS]
