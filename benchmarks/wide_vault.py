"""The vault's upkeep at 1,000 and 10,000 shards, whose sizes spread from 0.5 kB to 1 MB around a median of 3 kB.

The Python rows run five edge vaults and a studio in this process, on simnet's links and in virtual time. So they
time the work of all nodes together, and none of their timers. The command rows run `peerloom` against four real
daemons, and include its start. `drain` reaches its daemon over HTTP. Each step is checked before the next begins.
"""

import contextlib
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import trio
from trio.testing import MockClock

from benchmarks.harness import Row
from benchmarks.support.growth import SCALE, growth
from peerloom.datavault.client import erase, upload_many
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.networks import until
from tests.support.processes import cli_json, wait_for
from tests.support.projects import STREAMS, write_project
from tests.support.vaults import Shard, datas, make_shards, open_vaults

USUAL = 1000
UNLIMITED = 10_000  # MB/s, so that one address can play every player.


class Times(dict[str, float]):
    @contextlib.contextmanager
    def of(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[name] = time.perf_counter() - started


def _shards(count: int) -> list[Shard]:
    rng = random.Random(0)
    sizes = [min(max(int(rng.lognormvariate(8, 1.4)), 512), 10**6) for _ in range(count)]
    return [make_shards(1, size, seed)[0] for seed, size in enumerate(sizes)]


async def _through_python(folder: Path, shards: list[Shard], times: Times) -> None:
    count = len(shards)
    async with open_vaults(folder, 5, upload_mb_per_s=UNLIMITED, repair_grace_s=3600) as vaults:
        net, studio, micro = vaults.net, vaults.studio(), await vaults.net.micro()

        async def settled(left: int) -> None:
            def is_settled() -> bool:
                live = [
                    edge_vault.status()
                    for place, edge_vault in enumerate(vaults.edge_vaults)
                    if place not in vaults.down
                ]
                return sum(one["shards"] for one in live) == 3 * left and not any(one["unsettled"] for one in live)

            await until(is_settled, 600)

        async def lose(place: int) -> None:
            await vaults.stop(place)
            net.revoke(net.edges[place])
            await settled(count)

        await vaults.stop(0)
        await upload_many(micro, datas(shards))
        await trio.sleep(10)
        with times.of("an edge's catch-up"):
            await vaults.start(0)
            await until(lambda: vaults.edge_vaults[0].status()["shards"] > count / 2, 600)
            await settled(count)
        with times.of("the studio's catch-up"):
            await studio.sync(net.trainer)
        assert studio.status()["shards"] == count
        with times.of("repair of a lost edge"):
            await lose(0)
        with times.of("check of an edge"):
            assert (await vaults.edge_vaults[1].check()).blobs > count / 2
        with times.of("drain"):
            assert await vaults.edge_vaults[1].drain() > count / 2
        await lose(1)
        with times.of("check of the studio"):
            assert (await studio.check(net.trainer)).blobs == count
        with times.of("archive"):
            studio.retention.archive(str(folder / "archive"), studio.retention.choose(None, 0))
            await studio.sync(net.trainer)
            await settled(0)
        with times.of("reading from the archive"):
            assert all(studio.read(shard.cid) == shard.data for shard in shards)
        with times.of("restore"):
            studio.retention.restore(studio.retention.archived())
            await studio.sync(net.trainer)
            await settled(count)
        with times.of("erasure of half"):
            await erase(micro, [shard.token for shard in shards[::2]])
            await settled(count // 2)
            await studio.sync(net.trainer)
        assert (studio.status()["shards"], studio.status()["archive_erasures_pending"]) == (count // 2, 0)


async def _upload(network_file: Path, shards: list[Shard]) -> None:
    seams = Seams()
    async with Peer(TrustStore(network_file, seams.disk), seams).running() as peer:
        await upload_many(peer, datas(shards))


def _through_commands(folder: Path, shards: list[Shard], times: Times) -> None:
    count, project = len(shards), write_project(folder, f"{STREAMS}[vault]\nupload_mb_per_s = {UNLIMITED}\n")
    with LocalNetwork(project, folder / "net", 4, trainer=False) as network:
        studio, edge = network.studio.path, network.edges[0].path

        def timed(name: str, *arguments: object) -> dict:
            with times.of(f"`{name}`"):
                return cli_json(*name.split(), *arguments)

        def held() -> int:
            return sum(home.read_status()["vault"]["shards"] for home in network.edges)

        trio.run(_upload, network.network_file, shards)
        assert timed("vault recover", "--home", studio)["shards"] == count
        assert timed("vault check", "--home", edge)["blobs"] > count / 2
        assert timed("data archive", folder / "archive", "--home", studio)["archived"] == count
        wait_for(lambda: not held())
        assert timed("data restore", "--home", studio)["restored"] == count
        assert timed("drain", "--home", edge)["shards"] > count / 2


def _measure(count: int) -> dict[str, Times]:
    shards, times = _shards(count), {"Python": Times(), "command": Times()}
    with tempfile.TemporaryDirectory() as folder:
        trio.run(_through_python, Path(folder), shards, times["Python"], clock=MockClock(autojump_threshold=0))
    with tempfile.TemporaryDirectory() as folder:
        _through_commands(Path(folder), shards, times["command"])
    return times


def run() -> list[Row]:
    usual, large = _measure(USUAL), _measure(SCALE * USUAL)
    return [
        growth(f"{name}, {interface}, {USUAL:,} shards", seconds, large[interface][name])
        for interface, times in usual.items()
        for name, seconds in times.items()
    ]
