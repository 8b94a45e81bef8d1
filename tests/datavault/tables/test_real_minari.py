"""Against the real Minari library, which is installed in an environment of its own on first use."""

import gzip
import json
import subprocess
from pathlib import Path

import pytest

from peerloom.datavault.tables import write_batches
from peerloom.node.imports import import_file
from peerloom.node.studio import create_network
from tests.support.minari_peer import minari_python
from tests.support.samples import new_studio

pytestmark = pytest.mark.slow

NESTED = """
[streams.play.fields]
"observation.screen" = { dtype = "uint8", shape = [32, 40, 3] }
"observation.pair.0" = { dtype = "uint8", classes = 5 }
"observation.pair.1" = { dtype = "float32", shape = [2, 2] }
"observation.mission" = "text"
"action.0" = { dtype = "uint8", classes = 3 }
"action.1" = { dtype = "int8", shape = [2], classes = 2 }
reward = "float64"
lives = "uint8"
"""


def minari(*arguments):
    command = [minari_python(), "-P", Path(__file__).with_name("real_minari.py"), *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout or "null")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    minari("record", folder := tmp_path_factory.mktemp("minari"))
    return folder


@pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])
def test_minaris_recording_imports_and_minari_loads_it_back_equal(recorded, tmp_path, layout):
    theirs = minari("load", recorded, f"{layout}-v0")
    with new_studio(tmp_path, NESTED) as studio:
        assert import_file(studio, recorded / f"{layout}-v0", "play").episodes == 12
        for ours, episode in zip(studio.catalog.episodes("play"), theirs, strict=True):
            pairs = [*ours.columns["observation.pair.1"].tolist(), ours.final["observation.pair.1"].tolist()]
            assert pairs == episode["observations"]["pair"][1]
            assert ours.columns["lives"][0] == 3
        write_batches(tmp_path / "ours-v0", "minari", studio.catalog.stream("play"), studio.catalog.ordered("play"))
    for episode in theirs:  # An episode has one ending here, and Minari can mark both.
        episode["truncations"][-1] &= not episode["terminations"][-1]
    assert minari("load", tmp_path, "ours-v0") == theirs


def test_minari_loads_the_hanabi_export(hanabi, tmp_path):
    with create_network(hanabi / "peerloom.toml", tmp_path / "studio") as studio:
        import_file(studio, hanabi / "test.jsonl.gz", "moves")
        write_batches(tmp_path / "moves-v0", "minari", studio.catalog.stream("moves"), studio.catalog.ordered("moves"))
    rows = [json.loads(line) for line in gzip.decompress((hanabi / "test.jsonl.gz").read_bytes()).splitlines()]
    episodes = minari("load", tmp_path, "moves-v0")
    for key, name in (("actions", "action"), ("rewards", "reward"), ("terminations", "done")):
        assert [value for episode in episodes for value in episode[key]] == [row[name] for row in rows]
    for name in episodes[0]["observations"]:
        assert [value for each in episodes for value in each["observations"][name][:-1]] == [row[name] for row in rows]
