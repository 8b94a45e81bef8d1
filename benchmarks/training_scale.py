"""More than one process, on Hanabi. Every figure is that of a released version on the test moves.

Ranks: `peerloom run` alone, and under torchrun with two ranks on gloo, each until it rests. Two runs of one rank
differ by up to a point, so "as good" allows that much. Workers: the trainer is stopped after its first release, and
`peerloom model refine` then has two workers take 1,000 steps each. It takes about three minutes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, shared_data
from tests.support.live_training import invite_worker, is_done, network_of, released, torchrun, wait_for_training
from tests.support.training import OfflineStudio, accuracy, hanabi_games, merged

MODEL = "partner"


def run() -> list[Row]:
    data = shared_data("hanabi")
    games, test = hanabi_games(data / "train.jsonl.gz"), merged(hanabi_games(data / "test.jsonl.gz"))
    scores = {}
    for ranks in (1, 2):
        with (
            tempfile.TemporaryDirectory() as folder,
            OfflineStudio(Path(folder), (data / "peerloom.toml").read_text()) as room,
        ):
            room.add(games, shard_rows=1024)
            with network_of(room, trainer=False) as network:
                home = network.studio
                with torchrun(home, ranks=ranks) as launchers:
                    assert wait_for_training(home, MODEL, is_done, launchers)["ranks"] == ranks
                scores[ranks] = 100 * accuracy(released(home, MODEL), test, "action")
    with (
        tempfile.TemporaryDirectory() as folder,
        OfflineStudio(Path(folder), (data / "peerloom.toml").read_text()) as room,
    ):
        room.add(games, shard_rows=1024)
        workers = [invite_worker(room, name) for name in ("first", "second")]
        with network_of(room) as network:
            home = network.studio
            wait_for_training(home, MODEL, lambda _: home.read_status()["models"].get(MODEL))
            network.stop(home)
            network.start(*workers)
            before = 100 * accuracy(released(home, MODEL), test, "action")
            command = [
                sys.executable,
                "-m",
                "peerloom.node.cli",
                "model",
                "refine",
                MODEL,
                f"--home={home.path}",
                "--json",
            ]
            assert json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["released"]
            after = 100 * accuracy(released(home, MODEL), test, "action")
    unit = "% of test moves"
    return [
        Row(
            "training: two ranks on gloo",
            unit,
            scores[2],
            "one rank",
            scores[1],
            1 - 1 / scores[1],
            higher_is_better=True,
        ),
        Row(
            "training: two refinement workers",
            unit,
            after,
            "the version they began with",
            before,
            1.0,
            higher_is_better=True,
        ),
    ]
