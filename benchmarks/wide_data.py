"""Import, export, reading, versions and erasure, on tables of many shapes, at a usual size and at ten times that.

From Python, each feature is timed on every shape, and its row is for the shape on which it grew most. Commands are
timed on the Hanabi games, as processes, with `--offline`. The last rows set import and export beside pyarrow, which
only reads or writes the same file: it checks no schema, and seals, stores and opens no shard. Each has two
rows, for the median shape and for the worst.
"""

import dataclasses
import gc
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.harness import Row, SkippedError
from benchmarks.support.growth import SCALE, growth, seconds
from benchmarks.support.tables import SHAPES, Shape
from peerloom.datavault.datasets.stats import stream_stats
from peerloom.datavault.tables import Dialect, write_batches
from peerloom.node import Dataset
from peerloom.node.imports import forget, import_file
from peerloom.node.imports.scaffold.from_file import file_draft
from peerloom.node.studio import create_network

_FILES = {"jsonl": "out.jsonl", "csv": "out.csv", "parquet": "out.parquet", "minari": "out-v0"}
_BLOCK_BYTES = 2**23  # pyarrow needs a whole line in one.
_PLAYER = "player-0001@example.org"
_TIMES_PYARROW = {  # The most that the median shape and the worst may take.
    "export csv": (10, 15),
    "export parquet": (10, 15),
    "import jsonl": (10, 10),
    "import csv": (5, 15),
    "import parquet": (5, 15),
}

Times = dict[str, float]


def _prepare(folder: Path, shape: Shape, rows: int) -> Path:
    fields, table = shape.make(rows)
    folder.mkdir()
    lines = ['name = "wide"', "[streams.play.fields]"]
    for name, field in fields.items():
        keys = field.items() if isinstance(field, dict) else [("dtype", field)]
        lines += [f"{name}.{key} = {json.dumps(value)}" for key, value in keys]
    (folder / "peerloom.toml").write_text("\n".join(lines))
    pq.write_table(table, folder / "backlog.parquet")
    return folder


def _through_python(folder: Path, rows: int) -> Times:
    times: Times = {}
    with create_network(folder / "peerloom.toml", folder / "studio") as studio:
        catalog, stream = studio.catalog, studio.catalog.stream("play")
        empty = catalog.commit("")
        times["import a backlog"] = seconds(partial(import_file, studio, folder / "backlog.parquet", "play"))
        for format, name in _FILES.items():
            path = folder / name
            times[f"export {format}"] = seconds(partial(write_batches, path, format, stream, catalog.ordered("play")))
            with create_network(folder / "peerloom.toml", folder / format) as other:
                other.catalog.refresh()
                times[f"import {format}"] = seconds(partial(import_file, other, path, "play"))
                assert other.catalog.status()["samples"] == rows
        with Dataset(studio.home, offline=True) as dataset:
            jobs: dict[str, Callable[[], object]] = {
                "init": lambda: file_draft(folder / _FILES["csv"], "play", Dialect()),
                "Dataset.batches": lambda: sum(map(len, dataset.batches("play"))),
                "Dataset.episodes": lambda: sum(map(len, dataset.episodes("play"))),
                "stats": lambda: stream_stats(catalog, "play"),
                "commit": lambda: catalog.commit(""),
                "diff": lambda: catalog.diff(empty, None),
                "rollback": lambda: catalog.rollback(empty),
                "log": catalog.log,
                "forget": lambda: forget(studio, _PLAYER) or forget(studio, None),
            }
            return times | {name: seconds(job) for name, job in jobs.items()}


def _through_commands(folder: Path) -> Times:
    def command(*words: Any) -> float:
        line = [sys.executable, "-P", "-m", "peerloom.node.cli", *words]
        return seconds(lambda: subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL))

    def data(*words: str) -> float:
        return command("data", *words, "--offline", "--home", "typed")

    create_network(folder / "peerloom.toml", folder / "typed").close()
    return {
        "init": command("init", "--sample", "backlog.parquet", "--output", "draft.toml"),
        "data import": data("import", "backlog.parquet", "--stream", "play"),
        "data export": data("export", "play", "--output", "typed.csv"),
        "data stats": data("stats"),
        "data commit": data("commit"),
        "data log": data("log"),
        "data diff": data("diff"),
        "data rollback": data("rollback", "v1"),
    }


def _pyarrow(folder: Path) -> Times:
    """It has no writer of JSON Lines."""
    jsonl, csv, parquet = (folder / _FILES[format] for format in ("jsonl", "csv", "parquet"))
    read_json = partial(pyarrow.json.read_json, jsonl, pyarrow.json.ReadOptions(False, _BLOCK_BYTES))
    read_csv = partial(pyarrow.csv.read_csv, csv, pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES))
    read_parquet = partial(pq.read_table, parquet, use_threads=False)
    return {
        "export csv": seconds(partial(pyarrow.csv.write_csv, read_csv(), folder / "theirs.csv")),
        "export parquet": seconds(partial(pq.write_table, read_parquet(), folder / "theirs.pq", compression="zstd")),
        "import jsonl": seconds(read_json),
        "import csv": seconds(read_csv),
        "import parquet": seconds(read_parquet),
    }


def run() -> list[Row]:
    grown: dict[str, list[Row]] = defaultdict(list)
    floors: dict[str, list[Row]] = defaultdict(list)
    commands: list[Row] = []
    with tempfile.TemporaryDirectory() as temporary:
        _through_python(_prepare(Path(temporary, "warm"), SHAPES["text"], 20), 20)  # Loads the libraries.
        gc.freeze()
        for name, shape in SHAPES.items():
            sizes = (shape.rows, shape.rows * SCALE)
            try:
                folders = [_prepare(Path(temporary, f"{name} {rows}"), shape, rows) for rows in sizes]
            except SkippedError as reason:
                print(f"skipped {name}: {reason}")
                continue
            usual, large = map(_through_python, folders, sizes)
            for job in usual:
                grown[job].append(growth(f"wide_data: {job}, {name}, {shape.rows:,} samples", usual[job], large[job]))
            for job, floor in _pyarrow(folders[1]).items():
                title, peer = f"wide_data: {job}, {name}, {sizes[1]:,} samples", f"pyarrow {pa.__version__} alone"
                floors[job].append(Row(title, "ms", 1e3 * large[job], peer, 1e3 * floor, 1))
            if name == "Hanabi":
                usual, large = map(_through_commands, folders)
                title = f"wide_data: peerloom {{}}, Hanabi, {shape.rows:,} samples"
                commands = [growth(title.format(job), usual[job], large[job]) for job in usual]
    gc.unfreeze()
    by_ratio = partial(sorted, key=lambda row: row.ratio)
    middles_and_worsts = [
        dataclasses.replace(by_ratio(rows)[place], target=1 / times)
        for job, rows in floors.items()
        for place, times in zip((len(rows) // 2, 0), _TIMES_PYARROW[job], strict=True)
    ]
    return [*(by_ratio(rows)[0] for rows in grown.values()), *commands, *middles_and_worsts]
