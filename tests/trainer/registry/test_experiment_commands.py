"""`peerloom experiment` on a real network, with the example's game and a game that uses HTTP."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from peerloom.node.cli import cli
from tests.manual import ROOT
from tests.support.live import Live
from tests.support.local_api import micro
from tests.support.processes import wait_for

EXAMPLE = ROOT / "examples" / "experiment"


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Live(tmp_path, (EXAMPLE / "peerloom.toml").read_text()) as live:
        yield live


def run(line):
    program, *arguments = shlex.split(line)
    if program == "python":
        return subprocess.check_output([sys.executable, EXAMPLE / arguments[0], *arguments[1:]], text=True)
    result = CliRunner().invoke(cli, arguments, env={"PEERLOOM_HOME": "dev/studio"}, catch_exceptions=False)
    return result.output


def manual_steps():
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "experiments.md").read_text(), re.DOTALL)[1].splitlines()


def test_the_example_and_a_game_over_http_take_part(network, tmp_path):
    start, play, status, keep_winner = manual_steps()
    assert run(start).startswith("Started: A (1) for 50%, B (5) for 50% of devices.\nNo winner yet.")
    assert re.fullmatch(r"Player 1 had lives = [15].\n", run(play.replace("30", "1")))
    with micro(network, tmp_path / "home") as api:

        def read(name, default):
            return api.post(f"/values/{name}", json={"default": default}).json()["value"]

        api.put("/consent", json={"consent": True})
        assert read("unknown", [1]) == [1]
        wait_for(lambda: read("lives", 0) in (1, 5))
        api.post("/record", json={"stream": "runs", "samples": [{"cleared_gap": True}], "outcome": {"won": True}})
        assert api.post("/flush", json={"timeout": 120}).json()["done"]
        report = json.loads(run(f"{status} --json"))
        assert (report["players"], sum(arm["episodes"] for arm in report["arms"])) == (2, 21)
        assert run(status).startswith(report["summary"])
        assert "no winner to keep" in run(keep_winner)
        assert "keeping B (5)" in run("peerloom experiment stop lives --keep b")
        assert "stopped already" in run("peerloom experiment stop lives")
        assert "did you mean 'lives'" in run("peerloom experiment status live")
        run("peerloom experiment set gravity -9.8")
        wait_for(lambda: read("gravity", 0) == -9.8)
        assert read("lives", 0) == 5
    assert (
        run("peerloom experiment status") == "No experiment is running.\nlives is set to 5.\ngravity is set to -9.8.\n"
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_manual_s_example_finds_its_winner(network):
    *_, status, stopped = map(run, manual_steps())
    assert status.startswith("B (5) wins"), status
    assert "keeping B (5)" in stopped
