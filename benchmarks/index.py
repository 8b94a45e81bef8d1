"""An edge with a million shards beside one with 100,000: put, get, status and reconciliation.

Each size is a pair of real edge vaults on loopback, whose shards of 100 bytes went in through the store's own write
path. The second starts as a copy of the first, and both are marked as agreeing on what they hold.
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
from peerloom.datavault.edge import EdgeVault
from peerloom.datavault.edge.replicas import RepairState
from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.admission import shard_blob
from peerloom.datavault.exchange.methods import JournalPage
from peerloom.datavault.policy import VaultPolicy
from peerloom.netflow.base.wire import encode
from tests.support.networks import Network, open_network

SMALL, LARGE = 100_000, 1_000_000
FILL_STEP = 50_000
TURNS = 15
QUIET = {"vault": encode(VaultPolicy(announce_s=3600))}  # The rounds are driven from here.


def _blobs(count: int, rng: random.Random) -> list:
    return [shard_blob(noise_shard(100, rng)) for _ in range(count)]


async def _pair(net: Network, count: int, stack: contextlib.ExitStack) -> tuple[list[EdgeVault], list[bytes]]:
    """Two running edge vaults with `count` shards each, and a sample of the CIDs."""
    rng, sample = random.Random(count), []
    first, second = (net.folder(edge) / "vault" for edge in net.edges)
    with contextlib.closing(EdgeStore(first, net.edges[0].trust_store, net.edges[0].seams)) as store:
        store.index.rows("PRAGMA cache_size = -1000000")  # For filling only. The edge vaults open it anew.
        for _ in range(count // FILL_STEP):
            sample += rng.sample(store.accept(_blobs(FILL_STEP, rng)), 2000)
        store.journal.publish()
    shutil.copytree(first, second)
    edge_vaults = [stack.enter_context(contextlib.closing(EdgeVault(net.folder(e) / "vault", e))) for e in net.edges]
    for edge_vault, other, peer in zip(edge_vaults, edge_vaults[::-1], net.edges[::-1], strict=True):
        edge_vault.store.apply_page(peer.key, JournalPage(0, other.store.journal.head(), False, 1))
        await edge_vault.repair.notice_changes()
        replicas, last_id = edge_vault.store.replicas, 0
        while shards := replicas.after(last_id, FILL_STEP):
            last_id, ids = shards[-1].id, [shard.id for shard in shards]
            replicas.note_holder(peer.key, [shard.cid for shard in shards], True)
            replicas.set_states(dict.fromkeys(ids, RepairState.SETTLED), {id: [peer.key] for id in ids})
        edge_vault.store.index.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    rng.shuffle(sample)
    return edge_vaults, sample


async def _reconcile(net: Network, edge_vaults: list[EdgeVault]) -> None:
    for edge_vault, other, edge in zip(edge_vaults, edge_vaults[::-1], net.edges, strict=True):
        head = edge_vault.store.journal.publish()
        await other.journal_reader.read(edge.key)
        await edge_vault.repair.round(head)
    for edge_vault in edge_vaults:  # Reading the other's journal has made the new shards due again.
        head = edge_vault.store.journal.head().seq
        await edge_vault.repair.round(head)
        assert not edge_vault.store.replicas.due(0, head)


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
            for _, net, edge_vaults, _ in sizes:
                for edge, edge_vault in zip(net.edges, edge_vaults, strict=True):
                    net.start_soon(edge, edge_vault.run)
                await net.connected()
            for _ in range(TURNS):
                for count, net, edge_vaults, sample in sizes:
                    store, new = edge_vaults[0].store, _blobs(10, rng)
                    for blob in new:
                        with timed("put", count):
                            store.accept([blob])
                    with timed("reconcile", count):
                        await _reconcile(net, edge_vaults)
                    assert len(edge_vaults[1].store.blobs.among([blob.cid for blob in new])) == 10
                    with timed("get", count, 100):
                        assert all(store.blobs.get(sample.pop()) for _ in range(100))
                    with timed("status", count, 100):
                        assert all(edge_vaults[0].status()["shards"] > count for _ in range(100))
    return times


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        medians = {key: statistics.median(found) for key, found in trio.run(_measure, Path(folder)).items()}
    return [
        Row(f"index {name}, 1M shards", "µs", medians[name, LARGE], "twice 100,000 shards", 2 * medians[name, SMALL], 1)
        for name in ("put", "get", "status", "reconcile")
    ]
