import shutil

import pytest

from peerloom.node import Dataset
from tests.support.processes import cli_json, export, run_cli, up
from tests.support.samples import PLAY, write_streams


@pytest.mark.slow
def test_versions_archived_shards_and_the_power_to_erase_outlive_the_studios_machine(tmp_path):
    studio, new = tmp_path / "net" / "studio", tmp_path / "new"
    with up(write_streams(tmp_path, PLAY), tmp_path / "net", "--no-trainer"):
        for name, rows in (("first", "1,ann\n2,bob\n3,cy\n"), ("second", "4,ann\n5,dee\n")):
            (tmp_path / "a.csv").write_text("x,player\n" + rows)
            assert cli_json("data", "import", tmp_path / "a.csv", "--stream", "play", "--home", studio)["uploaded"]
            run_cli("data", "commit", name, "--home", studio)
            if name == "first":
                run_cli("data", "archive", tmp_path / "archive", "--home", studio)
        run_cli("forget", "--player", "bob", "--home", studio)
        run_cli("data", "rollback", "first", "--home", studio)
        log = cli_json("data", "log", "--home", studio)
        shutil.copytree(studio / "keys", tmp_path / "backup")
        shutil.rmtree(studio)

        run_cli(
            "network", "recover", tmp_path / "backup", "--network", tmp_path / "net" / "network.json", "--home", new
        )
        assert cli_json("data", "log", "--home", new) == log
        assert sorted(row["x"] for row in export(new, "play")) == [1, 3]
        run_cli("forget", "--player", "ann", "--home", new)
        with Dataset(new, "second") as dataset:
            assert sorted(x for batch in dataset.batches("play") for x in batch["x"]) == [3, 5]
    assert "offline" in run_cli("data", "export", "play", "-o", tmp_path / "b.csv", "--home", new, ok=False).stderr
    assert cli_json("data", "export", "play", "-o", tmp_path / "b.csv", "--home", new, "--offline")["samples"] == 1
