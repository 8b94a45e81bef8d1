"""Whether dataset operations grow faster than their job: each is timed at a usual size and at ten times that.

A change of ten shards is indexed, committed, rolled back and erased in studios of 2,000 and 20,000 shards, and may
take twice as long in the larger. Imports and exports of 10,000 and 100,000 samples are compared by the sample.
Times are CPU time in this process, through the Python calls that the commands make.
"""

import itertools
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
from peerloom.datavault.tables import write_batches
from peerloom.datavault.tables.formats import format_of
from peerloom.datavault.tokens import erasure_tag
from peerloom.node.imports import import_file
from peerloom.node.studio import Studio, create_network

_PROJECT = """
name = "datasets"
[streams.play.fields]
observation = { dtype = "float32", shape = [16] }
action = { dtype = "uint8", classes = 6 }
reward = "float32"
"""
_TARGET = 0.5
_homes = itertools.count()


def _studio(folder: Path) -> Studio:
    return create_network(folder / "peerloom.toml", folder / f"studio-{next(_homes)}")


def _add(studio: Studio, shards: int, rows: int) -> list[bytes]:
    """Put shards of one episode each into the vault, and return their erasure tokens."""
    trust, rng, values = studio.trust.trust, studio.seams.rng, np.random.default_rng(shards)
    tokens = [rng.randbytes(32) for _ in range(shards)]

    def sealed(token: bytes) -> bytes:
        columns = {
            "observation": values.random((rows, 16), np.float32),
            "action": values.integers(0, 6, rows, np.uint8),
            "reward": values.random(rows, np.float32),
        }
        batch = Batch(studio.catalog.stream("play"), 1, columns, [Segment(token[:16], 0, rows, end="terminated")])
        return seal_shard(batch, network=trust.network, data_key=trust.root.data_key, tag=erasure_tag(token), rng=rng)

    studio.vault.add_shards(map(sealed, tokens))
    return tokens


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def _changes_ms(folder: Path, shards: int) -> dict[str, float]:
    times = defaultdict(list)
    with _studio(folder) as studio:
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


def _files_us(folder: Path, samples: int) -> dict[str, float]:
    times = {}
    with _studio(folder) as studio:
        _add(studio, samples // 200, 200)
        studio.catalog.refresh()
        for name in ("play.jsonl", "play.csv", "play.parquet", "play-v0"):
            path = folder / str(samples) / name
            format, stream = format_of(path), studio.catalog.stream("play")
            times[f"export {format}"] = _seconds(write_batches, path, format, stream, studio.catalog.ordered("play"))
            with _studio(folder) as other:
                times[f"import {format}"] = _seconds(import_file, other, path, "play")
                assert other.catalog.status()["samples"] == samples
    return {name: seconds / samples * 1e6 for name, seconds in times.items()}


def run() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "peerloom.toml").write_text(_PROJECT)
        _files_us(folder, 200)  # Loads the libraries.
        for measure, size, counted, unit in (
            (_changes_ms, 2_000, "shards", "ms"),
            (_files_us, 10_000, "samples", "µs a sample"),
        ):
            small, large = measure(folder, size), measure(folder, size * 10)
            peer = f"itself, with {size:,} {counted}"
            rows += [
                Row(f"datasets: {job}, {size * 10:,} {counted}", unit, large[job], peer, small[job], _TARGET)
                for job in small
            ]
    return rows
