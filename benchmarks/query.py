"""A query that sums one column of ten million samples, beside DuckDB on their Parquet export.

The limit is three times DuckDB's time, plus the time to open the shards: to decrypt and decode each one whole, with no
query. All are processor times on one thread, the least of three runs. The column is the stream's last, so the query
must decompress the others on the way. Memory is the peak of the whole `peerloom data query` process.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np

from benchmarks.harness import Row
from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.sql import Query
from peerloom.datavault.tables import write_batches
from peerloom.node.studio import Studio
from tests.support.samples import new_studio, sealed

SAMPLES = 10_000_000
_SHARD_SAMPLES, _EPISODE_SAMPLES = 5_000, 500
_MEMORY_MB_MAX = 500
_SQL = "SELECT sum(reward) AS total FROM play"
_STREAM = """
[streams.play.fields]
state = { dtype = "float32", shape = [4] }
action = { dtype = "uint8", classes = 6 }
reward = "float32"
"""
# The rusage of a child counts its parent's peak too, so the command reports its own.
_COMMAND = """
import atexit, sys
from peerloom.node.cli import main
peak = lambda: [line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line]
atexit.register(lambda: print(*peak(), file=sys.stderr))
main()
"""


def _fill(studio: Studio) -> None:
    stream, rng = studio.catalog.stream("play"), np.random.default_rng(0)

    def shard() -> bytes:
        columns = {
            "state": rng.integers(-3, 4, (_SHARD_SAMPLES, 4)).cumsum(axis=0).astype(np.float32),
            "action": rng.integers(0, 6, _SHARD_SAMPLES, np.uint8),
            "reward": rng.random(_SHARD_SAMPLES, np.float32),
        }
        count = _SHARD_SAMPLES // _EPISODE_SAMPLES
        segments = [Segment(rng.bytes(16), 0, _EPISODE_SAMPLES, end="terminated") for _ in range(count)]
        return sealed(studio, Batch(stream, 1, columns, segments))

    studio.vault.add_shards(shard() for _ in range(SAMPLES // _SHARD_SAMPLES))
    studio.catalog.refresh()


def _least_ms(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        action()
        times.append(time.process_time() - started)
    return 1e3 * min(times)


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder, new_studio(Path(folder), _STREAM) as studio:
        _fill(studio)
        catalog, export = studio.catalog, Path(folder, "play.parquet")
        write_batches(export, "parquet", catalog.stream("play"), catalog.ordered("play"))
        totals = []

        def ours() -> None:
            with Query(catalog, _SQL) as query:
                totals.extend(total for (total,) in query)

        def theirs() -> None:
            with duckdb.connect(config={"threads": 1}) as connection:
                totals.append(connection.read_parquet(str(export)).sum("reward").fetchall()[0][0])

        query_ms, duckdb_ms = _least_ms(ours), _least_ms(theirs)
        opening_ms = _least_ms(lambda: sum(entry.batch.rows for entry in catalog.batches("play")))
        words = ["data", "query", _SQL, "--json", "--offline", "--home", str(studio.home)]
        done = subprocess.run([sys.executable, "-P", "-c", _COMMAND, *words], check=True, capture_output=True)
    assert np.allclose(totals, json.loads(done.stdout)[0]["total"], rtol=1e-9)
    name, memory_mb = f"query: one column of {SAMPLES:,} samples", int(done.stderr.split()[-1]) * 1024 / 1e6
    limit = f"3 × {duckdb_ms:.0f} by DuckDB {duckdb.__version__} on Parquet, + {opening_ms:.0f} to open the shards"
    return [
        Row(name, "ms", query_ms, limit, 3 * duckdb_ms + opening_ms, 1),
        Row(f"{name}, the command's peak memory", "MB", memory_mb, "stated limit", _MEMORY_MB_MAX, 1),
    ]
