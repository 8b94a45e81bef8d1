"""What commands show a person: hints that run as written, and progress."""

import os
import shlex
import sys

import pytest

from peerloom.netflow.home import Home
from peerloom.node.cli.progress import ProgressLine, progress_bar


def test_a_hint_names_the_home_only_where_it_is_the_right_one(tmp_path):
    studio, edge = Home(tmp_path / "the studio's"), Home(tmp_path / "edge")
    for home in (studio, edge):
        home.keys.mkdir(parents=True)
    edge.identity_file.touch()
    hint = "Run `peerloom model pin bot --off`, or set `quota_gb`."
    command = studio.complete_commands({"hints": [hint]})["hints"][0].split("`")[1]
    assert shlex.split(command) == ["peerloom", "model", "pin", "bot", "--off", "--home", str(studio.path)]
    assert edge.complete_commands(hint) == hint
    assert edge.complete_commands("peerloom vault check") == f"peerloom vault check --home {edge.path}"
    for unchanged in (
        "`peerloom doctor --home DIR`",
        "`peerloom network create`",
        "a peerloom status",
        "`peerloom up`",
    ):
        assert studio.complete_commands(unchanged) == unchanged


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_progress_is_drawn_on_a_terminal_and_blanked(monkeypatch):
    reader, writer = os.openpty()
    with (
        os.fdopen(reader, "rb", buffering=0) as screen,
        os.fdopen(writer, "w") as terminal,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", terminal)
        shown = b""
        with progress_bar("Reading") as progress:
            progress(0.25)
            while b"Reading  [#####---------------] 25%" not in shown:
                shown += screen.read(1000)
        terminal.write("end")
        terminal.flush()
        while not shown.endswith(b"end"):
            shown += screen.read(1000)
    assert shown.split(b"\r")[-2].isspace()


def test_progress_tells_the_time_left_once_it_knows_the_share():
    line = ProgressLine("Training")
    assert line.text(61) == "Training  1:01"
    line(0.2)
    assert line.text(30).endswith("20%  0:30, about 2:00 left")
