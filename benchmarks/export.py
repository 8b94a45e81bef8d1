"""Peak memory of `peerloom data export`, which must not grow with the dataset.

A studio is filled with 10 GB of samples: Atari-sized frames with moving noise, from four games at once, so that
every shard holds parts of four episodes and the export has to put them back in order. The command runs in a process
of its own, and its peak resident memory is the system's figure for that process. Each format's file is written to
disk and then deleted.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, SkippedError
from peerloom.datavault.batch import Batch, Segment
from peerloom.datavault.shard import SHARD_RAW_BYTES
from peerloom.node.sidecar.sealing.sealer import Sealer
from peerloom.node.studio import Studio, create_network

RAW_BYTES = 10 * 10**9
MEMORY_MAX_MB = 500

_PROJECT = """
name = "export"
[streams.play.fields]
observation = { dtype = "uint8", shape = [210, 160, 3] }
action = { dtype = "uint8", classes = 9 }
reward = "float32"
"""
_GAMES = 4
_SHARDS_AN_EPISODE = 18

# A child's peak starts at its parent's size, so a small process stands between this one and the command.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)


def _fill(studio: Studio, raw_bytes: int) -> int:
    """Add whole episodes up to at least this size, and return how many samples that was."""
    stream, rng = studio.catalog.stream("play"), np.random.default_rng(raw_bytes)
    sealer = Sealer(studio.seams.disk.database(Path(":memory:")), studio.seams.rng)
    rows = SHARD_RAW_BYTES // stream.row_bytes // _GAMES
    frames = np.zeros((_GAMES * rows, 210, 160, 3), np.uint8)
    samples = 0
    while samples * stream.row_bytes < raw_bytes:
        episodes = [rng.bytes(16) for _ in range(_GAMES)]
        for number in range(_SHARDS_AN_EPISODE):
            frames[:, 100:110, 70:80] = rng.integers(0, 256, (len(frames), 10, 10, 3), np.uint8)
            end = "terminated" if number == _SHARDS_AN_EPISODE - 1 else None
            segments = [Segment(episode, number * rows, rows, end=end) for episode in episodes]
            moves = {"action": rng.integers(0, 9, len(frames), np.uint8), "reward": rng.random(len(frames), np.float32)}
            batch = Batch(stream, 1, {"observation": frames, **moves}, segments)
            studio.vault.add_shards(sealer.seal(batch, b"", studio.trust_store.current, 0))
            samples += len(frames)
    studio.catalog.refresh()
    return samples


def _export(studio: Studio, output: Path, samples: int) -> Row:
    arguments = ["data", "export", "play", "--output", output, "--home", studio.home, "--json"]
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-P", "-m", "peerloom.node.cli", *arguments]
    *document, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    report, raw_bytes = json.loads("".join(document)), samples * studio.catalog.stream("play").row_bytes
    assert report["samples"] == samples
    if output.is_dir():
        assert (output / "data" / "main_data.hdf5").stat().st_size > raw_bytes
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return Row(
        f"export: {raw_bytes / 1e9:.1f} GB to {report['format']}", "MB", int(peak) / 1e6, "limit", MEMORY_MAX_MB, 1
    )


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if shutil.disk_usage(folder).free < (needed := 4 * RAW_BYTES):
            raise SkippedError(f"it needs {needed / 1e9:.0f} GB of free disk in {folder}")
        (folder / "peerloom.toml").write_text(_PROJECT)
        with create_network(folder / "peerloom.toml", folder / "studio") as studio:
            samples = _fill(studio, RAW_BYTES)
            outputs = ("play-v0", "play.parquet", "play.jsonl", "play.csv")
            return [_export(studio, folder / output, samples) for output in outputs]
