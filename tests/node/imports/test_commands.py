import gzip
import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from peerloom.datavault.datasets import Catalog
from peerloom.node.cli import cli
from peerloom.node.studio import create_network
from tests.support.samples import content, new_studio, play


def run(studio, *arguments, ok=True):
    result = CliRunner().invoke(cli, [*map(str, arguments), "--home", str(studio.home)], catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_import_commit_diff_rollback_exclude_and_forget(tmp_path):
    with new_studio(tmp_path) as studio:

        def exported(*options):
            run(studio, "data", "export", "play", "--output", tmp_path / "out.jsonl", *options)
            return [json.loads(line)["x"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]

        for number, name in enumerate(["first", "second", "third"]):
            (tmp_path / "in.csv").write_text(f"x,player,note\n{number},{name},hi\n")
            assert "note" in run(studio, "data", "import", tmp_path / "in.csv", "--stream", "play")
            assert run(studio, "data", "commit", name, "-m", "Weekly", "--json")["samples"] == number + 1
        assert "Nothing has changed" in run(studio, "data", "commit")
        assert run(studio, "data", "diff", "first", "third", "--json")["added"]["streams"] == {"play": 2}
        run(studio, "data", "exclude", "second")
        assert exported() == [0, 2]
        run(studio, "data", "rollback", "second")
        assert (exported(), exported("--version", "third")) == ([0, 1], [0, 1, 2])
        assert "removed 1 samples" in run(studio, "data", "diff", "third")
        studio.catalog.note_training("bot", "abc", "first")
        for player, found in (("First", False), ("first", True), ("first", False)):
            forget = ["forget", "--player", player, "--timeout", "0", "--json", "--home", str(studio.home)]
            assert json.loads(CliRunner().invoke(cli, forget).stdout)["found"] == found
        assert exported("--version", "third") == [1, 2]
        assert "had trained on them: bot abc" in run(studio, "data", "log", "-n", 1)
        assert [entry.get("name") for entry in run(studio, "data", "log", "--json")][:3] == [None, "v5", "v4"]
        assert run(studio, "data", "stats", "play", "--json")["samples"] == 1
        assert "play: 2 samples" in run(studio, "data", "stats", "--version", "third")
        assert "did you mean 'play'" in run(studio, "data", "stats", "paly", ok=False)
        assert "did you mean 'first'" in run(studio, "data", "rollback", "frist", ok=False)


def test_a_check_points_at_an_archive_that_is_away(tmp_path):
    with new_studio(tmp_path) as studio:
        (tmp_path / "in.csv").write_text("x\n1\n")
        run(studio, "data", "import", tmp_path / "in.csv", "--stream", "play")
        run(studio, "data", "archive", tmp_path / "archive", "--offline")
        (tmp_path / "archive").rename(tmp_path / "unmounted")
        assert "archive is mounted" in run(studio, "vault", "check", ok=False)


@pytest.mark.parametrize("games", [20, pytest.param(1600, marks=pytest.mark.slow)])
def test_hanabi_imports_with_no_options_and_exports_equal_in_all_four_formats(hanabi, tmp_path, games):
    with gzip.open(hanabi / "train.jsonl.gz") as file:
        lines = [line for line in file if int(line[8 : line.index(b",")]) < games]
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress(b"".join(lines), 1))
    with create_network(hanabi / "peerloom.toml", tmp_path / "studio") as studio:
        report = run(studio, "data", "import", tmp_path / "train.jsonl.gz", "--stream", "moves", "--json")
        assert (report["samples"], report["episodes"], report["players"]) == (len(lines), games, games)
        expected = content(studio.catalog.ordered("moves"))
        for name in ("a.jsonl", "a.csv", "a.parquet", "a-v0"):
            run(studio, "data", "export", "moves", "--output", tmp_path / name)
            with create_network(hanabi / "peerloom.toml", tmp_path / f"from-{name}") as other:
                run(other, "data", "import", tmp_path / name, "--stream", "moves")
                assert content(other.catalog.ordered("moves")) == expected
        fields = [field.name for field in studio.catalog.stream("moves").fields]
    for theirs, ours in zip(map(json.loads, lines), map(json.loads, (tmp_path / "a.jsonl").open()), strict=True):
        assert [theirs[name] for name in fields] == [ours[name] for name in fields]
        assert (theirs["turn"], theirs["done"]) == (ours["_offset"], "_end" in ours)
    assert "player-" not in (tmp_path / "a.jsonl").read_text()


def test_an_export_that_is_stopped_leaves_the_old_file_and_no_samples(tmp_path, monkeypatch):
    def interrupted(*_):
        yield play(studio, 1, [1])
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Catalog, "ordered", interrupted)
    (folder := tmp_path / "out").mkdir()
    (folder / "a.csv").write_text("old")
    with new_studio(tmp_path) as studio:
        assert "Aborted" in run(studio, "data", "export", "play", "--output", folder / "a.csv", ok=False)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a.csv": "old"}


def test_an_offline_command_does_not_load_libp2p(tmp_path):
    (tmp_path / "in.csv").write_text("x\n1\n")
    with new_studio(tmp_path) as studio:
        script = "import sys; sys.modules['libp2p'] = None; from peerloom.node.cli import main; main()"
        command = ["data", "import", tmp_path / "in.csv", "--stream", "play", "--offline", "--home", studio.home]
        subprocess.run([sys.executable, "-P", "-c", script, *command], check=True)
        assert studio.catalog.status()["samples"] == 1
