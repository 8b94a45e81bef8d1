"""An edge with a million shards beside one with 100,000: put, get, status and reconciliation.

Each size is a pair of real keepers on loopback, whose shards of 100 bytes went in through the store's own write
path. The second keeper starts as a copy of the first, and both are marked as agreeing on what they hold.
`put` stores and syncs one shard, and `get` reads and verifies a random old one. A reconciliation round starts with ten
shards on one edge only, and ends when both hold them, have read each other's journals and have nothing due.
The two sizes take turns, and each figure is a median. The limit is twice the smaller size's time.
"""

import contextlib
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import trio

from benchmarks.harness import Row
from benchmarks.support.noise import noise_shard
from peerloom.datavault.exchange.admission import shard_blob
from peerloom.datavault.exchange.methods import Page
from peerloom.datavault.keeper import Keeper
from peerloom.datavault.keeper.inventory import Inventory, State, holder_mark
from peerloom.datavault.policy import Policy
from peerloom.netflow.wire import encode
from tests.networks import Network, open_network

SMALL, LARGE = 100_000, 1_000_000
FILL_STEP = 50_000
TURNS = 15
QUIET = {"vault": encode(Policy(announce_s=3600))}  # The rounds are driven from here.


def _blobs(count: int, rng: random.Random) -> list:
    return [shard_blob(noise_shard(100, rng)) for _ in range(count)]


async def _pair(net: Network, count: int, stack: contextlib.ExitStack) -> tuple[list[Keeper], list[bytes]]:
    """Two running keepers with `count` shards each, and a sample of the CIDs."""
    rng, sample = random.Random(count), []
    first, second = (net.folder(edge) / "vault" for edge in net.edges)
    with contextlib.closing(Inventory(first, net.edges[0].trust, net.edges[0].seams)) as store:
        store.rows("PRAGMA cache_size = -1000000")  # For filling only. The keepers open it anew.
        for _ in range(count // FILL_STEP):
            sample += rng.sample(store.accept(_blobs(FILL_STEP, rng)), 2000)
        store.publish()
    shutil.copytree(first, second)
    keepers = [stack.enter_context(contextlib.closing(Keeper(net.folder(e) / "vault", e))) for e in net.edges]
    for keeper, other, peer in zip(keepers, keepers[::-1], net.edges[::-1], strict=True):
        keeper.inventory.hear(peer.key, Page(0, other.inventory.head(), False, 1))
        await keeper.repair.notice_changes()
        keeper.inventory.change("UPDATE copies SET state = ?, holders = ?", State.SETTLED, holder_mark(peer.key))
        keeper.inventory.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    rng.shuffle(sample)
    return keepers, sample


async def _reconcile(net: Network, keepers: list[Keeper]) -> None:
    for keeper, other, edge in zip(keepers, keepers[::-1], net.edges, strict=True):
        head = keeper.inventory.publish()
        await other.puller.read(edge.key)
        assert await keeper.repair.round(head) == 0


async def _measure(folder: Path) -> dict[tuple[str, int], list[float]]:
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    rng = random.Random(0)

    @contextlib.contextmanager
    def timed(name: str, count: int, repeats: int = 1):
        start = time.perf_counter()
        yield
        times[name, count].append((time.perf_counter() - start) / repeats * 1e6)

    with contextlib.ExitStack() as stack:
        async with (
            open_network(folder / "small", 2, trainer=False, sections=QUIET) as small,
            open_network(folder / "large", 2, trainer=False, sections=QUIET) as large,
        ):
            sizes = [(count, net, *await _pair(net, count, stack)) for count, net in ((SMALL, small), (LARGE, large))]
            for _, net, keepers, _ in sizes:
                for edge, keeper in zip(net.edges, keepers, strict=True):
                    net.start_soon(edge, keeper.run)
                await net.connected()
            for _ in range(TURNS):
                for count, net, keepers, sample in sizes:
                    store, new = keepers[0].inventory, _blobs(10, rng)
                    for blob in new:
                        with timed("put", count):
                            store.accept([blob])
                    with timed("reconcile", count):
                        await _reconcile(net, keepers)
                    assert len(keepers[1].inventory.among([blob.cid for blob in new])) == 10
                    with timed("get", count, 100):
                        assert all(store.get(sample.pop()) for _ in range(100))
                    with timed("status", count, 100):
                        assert all(keepers[0].status()["shards"] > count for _ in range(100))
    return times


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        medians = {key: statistics.median(found) for key, found in trio.run(_measure, Path(folder)).items()}
    return [
        Row(f"index {name}, 1M shards", "µs", medians[name, LARGE], "twice 100,000 shards", 2 * medians[name, SMALL], 1)
        for name in ("put", "get", "status", "reconcile")
    ]
