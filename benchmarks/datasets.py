"""Whether a small change to a dataset costs more as the dataset grows.

A change of ten shards is indexed, committed, rolled back and erased in studios of 2,000 and 20,000 shards, and may
take twice as long in the larger. Times are CPU time in this process, through the Python calls that the commands make.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.shard import seal_shard
from peerloom.datavault.tokens import erasure_tag
from peerloom.node.studio import Studio, create_network

_PROJECT = """
name = "datasets"
[streams.play.fields]
observation = { dtype = "float32", shape = [16] }
action = { dtype = "uint8", classes = 6 }
reward = "float32"
"""
_TARGET = 0.5
_SHARDS = 2000


def _add(studio: Studio, shards: int, rows: int) -> list[bytes]:
    """Put shards of one episode each into the vault, and return their erasure tokens."""
    trust, rng, values = studio.trust_store.current, studio.seams.rng, np.random.default_rng(shards)
    tokens = [rng.randbytes(32) for _ in range(shards)]

    def sealed(token: bytes) -> bytes:
        columns = {
            "observation": values.random((rows, 16), np.float32),
            "action": values.integers(0, 6, rows, np.uint8),
            "reward": values.random(rows, np.float32),
        }
        batch = Batch(studio.catalog.stream("play"), 1, columns, [Segment(token[:16], 0, rows, end="terminated")])
        return seal_shard(batch, network=trust.network, data_key=trust.root.data_key, tag=erasure_tag(token))

    studio.vault.add_shards(map(sealed, tokens))
    return tokens


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def _changes_ms(folder: Path, shards: int) -> dict[str, float]:
    times = defaultdict(list)
    with create_network(folder / "peerloom.toml", folder / f"studio-{shards}") as studio:
        catalog = studio.catalog
        _add(studio, shards, 1)
        catalog.refresh()
        for _ in range(9):
            before, tokens = catalog.commit(""), _add(studio, 10, 1)
            times["index"].append(_seconds(catalog.refresh))
            times["commit"].append(_seconds(catalog.commit, ""))
            times["diff"].append(_seconds(catalog.diff, before, None))
            times["rollback"].append(_seconds(catalog.rollback, before))
            studio.vault.add_tokens(tokens)
            times["erase"].append(_seconds(catalog.refresh))
            times["status"].append(_seconds(catalog.status))
    return {name: statistics.median(each) * 1e3 for name, each in times.items()}


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "peerloom.toml").write_text(_PROJECT)
        small, large = _changes_ms(folder, _SHARDS), _changes_ms(folder, 10 * _SHARDS)
    peer = f"itself, with {_SHARDS:,} shards"
    return [
        Row(f"datasets: {job}, {10 * _SHARDS:,} shards", "ms", large[job], peer, small[job], _TARGET) for job in small
    ]
