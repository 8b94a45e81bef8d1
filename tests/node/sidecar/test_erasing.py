"""Erasing from outside the game, with real processes."""

import json
import shutil
import tarfile
from pathlib import Path

from peerloom.netflow.home import Home
from peerloom.node import Dataset, MicroNode
from peerloom.node.spool.erasure_key import erasure_code
from peerloom.node.spool.outside import has_named_players, knows_player
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.processes import run_cli
from tests.support.projects import sample
from tests.support.samples import new_studio

RELEASED = Path(__file__).parents[2] / "fixtures" / "0.2.0"


def test_a_player_is_known_from_play_that_is_not_sealed_yet(tmp_path):
    home = tmp_path / "game"
    assert not knows_player(home, "Ada")
    with new_studio(tmp_path) as studio, MicroNode(Home(studio.home).network_file, home, consent=True) as node:
        node.episode("play").record(x=1)
        assert not has_named_players(home)
        with node.episode("play", "Ada") as episode:
            episode.record(x=1)
        assert (knows_player(home, "Ada"), knows_player(home, "ada"), has_named_players(home)) == (True, False, True)
        node.close(timeout=0)


def test_a_restored_home_of_0_2_0_and_a_code_erase_what_was_sent_since(tmp_path):
    for name in ("studio", "edge-1", "micro"):
        with tarfile.open(RELEASED / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    home, backup = tmp_path / "micro", shutil.copytree(tmp_path / "micro", tmp_path / "backup")
    with LocalNetwork(RELEASED / "peerloom.toml", tmp_path, trainer=False) as network:
        studio = network.studio.path

        def serials():
            with Dataset(studio) as dataset:
                return sorted(serial for batch in dataset.batches("steps") for serial in batch["serial"].tolist())

        def play(home, serial, player=None):
            with MicroNode(network.studio.network_file, home, consent=True) as node:
                with node.episode("steps", player) as episode:
                    episode.record(**sample(serial))
                assert node.flush(120)

        old_code = erasure_code(home, None)
        play(home, 9001)
        play(shutil.copytree(backup, tmp_path / "second"), 9002, "ada")  # It seals the same unsent play again.
        stored = serials()
        assert len(stored) == len(set(stored))
        assert erasure_code(home, None) == old_code

        code = erasure_code(tmp_path / "second", "ada").lower().replace("-", " ")
        assert "Erased" in run_cli("forget", "--home", studio, "--code", code).stdout
        assert serials() == stored[:-1]
        nobody = run_cli("forget", "--home", studio, "--code", erasure_code(home, "cy"), ok=False)
        assert "Nothing was found" in nobody.stderr

        with MicroNode(network.studio.network_file, backup) as node:
            assert node.forget(120)
        assert serials() == [row for row in stored if row in imported()]


def imported():
    return range(*json.loads((RELEASED / "expected.json").read_text())["serials"]["imported"])
