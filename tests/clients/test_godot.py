"""The Godot 3 client in the real engine, and the Godot 4 addon as far as it can be checked without one."""

import configparser
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.home import Home
from peerloom.node.spool.privacy import PrivacyRequests
from peerloom.node.studio.local_network import LocalNetwork
from tests.clients.lines import SIDECAR
from tests.support.live import Live
from tests.support.local_api import micro
from tests.support.processes import run_cli, started, wait_for

ROOT = Path(__file__).resolve().parents[2]
GODOT_3, ADDON = ROOT / "clients" / "godot3", ROOT / "clients" / "godot" / "addons" / "peerloom"
CHASE = (GODOT_3 / "peerloom.toml").read_text().split("task =")[0]  # The test publishes the model.


@pytest.fixture(scope="module")
def chase(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("chase"), CHASE) as network:
        yield network


def recording_before_consent(source, line, recording):
    """The example's game, with one sample more that must never be stored."""
    assert line in source.read_text()
    source.write_text(source.read_text().replace(line, line + recording))


def godot(tmp_path, source=None):
    """The command that runs the example, or `source` in place of its game."""
    if not shutil.which("godot3-server"):
        pytest.skip("godot3-server is not installed")
    folder = shutil.copytree(GODOT_3, tmp_path / "godot")
    early = '; peerloom.record(peerloom.episode("chase"), {"target": [0, 0], "move": 0})'
    recording_before_consent(folder / "game.gd", "add_child(peerloom)", early)
    if source:
        (folder / "game.gd").write_text(source)
    return ["godot3-server", "--path", folder]


def records_and_receives_a_new_version(network, command, home, **environment):
    before = len(network.episodes("chase"))
    environment |= {"PEERLOOM_HOME": str(home), "XDG_DATA_HOME": str(home.parent), "HOME": str(home.parent)}
    with started(command, env=os.environ | environment, stdout=subprocess.PIPE) as game:
        assert next(line for line in game.stdout if line.startswith("flushed")).lower() == "flushed true\n"
        episodes = network.episodes("chase")[before:]
        version = network.publish("chaser", [before + 2, 0], takes="target", gives="move")
        printed = game.stdout.read()
    assert [(len(episode), episode.end, episode.outcome) for episode in episodes] == [
        (100, "terminated", {"caught": True})
    ] * 20
    assert all((episode.columns["move"] == (episode.columns["target"][:, 0] > 0)).all() for episode in episodes)
    targets = episodes[0].columns["target"].astype(float)
    assert abs(targets - targets.round(6)).max() > 3e-7, "no decimals are lost on the way"
    assert f"version {version}" in printed
    assert float(re.search(r"move \[\s*([\d.]+)", printed)[1]) == pytest.approx(0.9 * (before + 2))
    assert int(re.search(rf"onnx (\d+) {version}", printed)[1]) > 100


def test_the_game_records_and_receives_a_new_version(chase, tmp_path):
    command, earlier = godot(tmp_path), chase.publish("chaser", [1, 5], "target", "move")
    with micro(chase, tmp_path / "home") as api:
        wait_for(lambda: api.get("/models/chaser").json()["version"] == earlier)
        records_and_receives_a_new_version(chase, command, api.home)


# It refuses while no daemon runs, and later agrees and plays with a version of its own. Only move 1 may be stored.
REFUSING = """extends Node
onready var peerloom = preload("res://peerloom.gd").new()
func _ready():
	peerloom.home = OS.get_environment("PEERLOOM_HOME")
	add_child(peerloom)
	var episode = peerloom.episode("chase")
	peerloom.record(episode, {"target": [0, 0], "move": 0})
	peerloom.set_consent(false)
	peerloom.record(episode, {"target": [0, 0], "move": 0})
	printerr("refused")
	while yield(peerloom.flush(0), "completed").has("error"):
		pass
	printerr("consent ", yield(peerloom.request(HTTPClient.METHOD_GET, "/v1/consent"), "completed")["consent"])
	peerloom.record(episode, {"target": [0, 0], "move": 0})
	peerloom.set_consent(true)
	peerloom.use_version("chaser", "a".repeat(64))
	peerloom.record(episode, {"target": [0, 0], "move": 1})
	printerr("flushed ", yield(peerloom.flush(120), "completed").get("done"), " dropped ", peerloom.dropped)
	get_tree().quit()
"""


def test_a_refusal_holds_though_the_daemon_has_not_started(chase, tmp_path):
    command, home = godot(tmp_path, REFUSING), tmp_path / "home"
    PrivacyRequests(home, Disk()).set_consent(True)  # In the last run.
    known = {episode.id for episode in chase.episodes("chase")}
    environment = {"PEERLOOM_HOME": str(home), "XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    with started(command, env=os.environ | environment, stderr=subprocess.PIPE) as game:
        assert "refused\n" in game.stderr
        assert not PrivacyRequests(home, Disk()).consent, "the game may quit now, and the next daemon still knows"
        with micro(chase, home):
            printed = game.stderr.read().lower()
    assert "consent false" in printed
    assert "flushed true dropped 3" in printed
    [episode] = [episode for episode in chase.episodes("chase") if episode.id not in known and len(episode)]
    assert (episode.columns["move"].tolist(), episode.context.versions) == ([1], {"chaser": "a" * 64})


READING = """extends Node
onready var peerloom = preload("res://peerloom.gd").new()
func _ready():
	peerloom.home = OS.get_environment("PEERLOOM_HOME")
	add_child(peerloom)
	print("unknown ", yield(peerloom.value("unknown", "mine"), "completed"))
	var speed = 0
	while speed == 0:
		speed = yield(peerloom.value("speed", 0), "completed")
	print("speed ", speed)
	get_tree().quit()
"""


def test_the_game_reads_a_value_or_its_default(chase, tmp_path):
    command, home = godot(tmp_path, READING), tmp_path / "home"
    run_cli("experiment", "set", "speed", "2.5", "--home", chase.studio.path)
    environment = os.environ | {"PEERLOOM_HOME": str(home), "XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    with micro(chase, home):
        assert "unknown mine\nspeed 2.5\n" in subprocess.check_output(command, env=environment, text=True, timeout=200)


REMEMBERING = """extends Node
onready var peerloom = preload("res://peerloom.gd").new()
func _ready():
	peerloom.home = OS.get_environment("PEERLOOM_HOME")
	add_child(peerloom)
	print("kept ", yield(peerloom.remember("chaser", {"target": Vector2(1, 2)}), "completed")["kept"])
	print("recalled ", yield(peerloom.recall("chaser"), "completed")["columns"]["target"])
	get_tree().quit()
"""


def test_the_game_remembers_across_runs(chase, tmp_path):
    command, home = godot(tmp_path, REMEMBERING), tmp_path / "home"
    environment = os.environ | {"PEERLOOM_HOME": str(home), "XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    with micro(chase, home):
        for recalled in ("[[1, 2]]", "[[1, 2], [1, 2]]"):
            printed = subprocess.check_output(command, env=environment, text=True, timeout=200)
            assert f"kept True\nrecalled {recalled}\n" in printed


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_game_launches_the_frozen_daemon_which_leaves_with_it(frozen, tmp_path):
    with Live(tmp_path, CHASE) as network:
        launch = {"PEERLOOM_MICRO": str(frozen), "PEERLOOM_NETWORK": str(network.network_file)}
        records_and_receives_a_new_version(network, godot(tmp_path), tmp_path / "home", **launch)
        wait_for(lambda: not Home(tmp_path / "home").running())


def test_the_addon_has_the_calls_and_makes_the_requests_of_the_godot_3_client():
    plugin = configparser.ConfigParser()
    plugin.read(ADDON / "plugin.cfg")
    assert "res://addons/peerloom/peerloom.gd" in (ADDON / json.loads(plugin["plugin"]["script"])).read_text()
    old, new = ((folder / "peerloom.gd").read_text() for folder in (GODOT_3, ADDON))
    for pattern in (r"(?m)^(?:func|var) ([a-z]\w*)", r'"(/v1/[^"]*)"', r"METHOD_\w+", r'"(--[\w-]+|spool/\w+)"'):
        assert set(re.findall(pattern, new)) == set(re.findall(pattern, old)) != set()


def test_the_quick_start_works_in_godot_3(tmp_path):
    page = (ROOT / "docs" / "godot.md").read_text()
    project, script, export = re.findall(r"```\w+\n(.*?)```", page[: page.index("## Calls")], re.DOTALL)
    script = re.sub(r"await (.*)\)", r'yield(\1, "completed"))', script).replace("res://", f"{tmp_path}/")
    command = godot(tmp_path, script.replace("_ready():", f'_ready():\n\tPeerloom.home = "{tmp_path}/home"'))
    with (tmp_path / "godot" / "project.godot").open("a") as settings:
        settings.write('[autoload]\nPeerloom="*res://peerloom.gd"\n')
    (daemon := tmp_path / "peerloom-micro").write_text(f'#!/bin/sh\nexec "{SIDECAR}" run "$@"\n')
    daemon.chmod(0o755)
    (tmp_path / "peerloom.toml").write_text(project)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    with LocalNetwork(tmp_path / "peerloom.toml", tmp_path / "dev", edges=1, trainer=False):
        subprocess.run(command, env=os.environ | environment, check=True, timeout=200)
        run_cli(*export.split()[1:], cwd=tmp_path)
        wait_for(lambda: not Home(tmp_path / "home").running())
    rows = [json.loads(line) for line in (tmp_path / "play.jsonl").read_text().splitlines()]
    assert [row["move"] for row in rows] == [frame % 3 for frame in range(100)]
