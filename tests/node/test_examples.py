"""The quick start and the examples, run as their pages say."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.home import Home
from peerloom.node import MicroNode
from peerloom.node.spool.privacy import PrivacyRequests
from peerloom.simnet.demo.dungeon import PROJECT_FILE
from tests.support.live import Live
from tests.support.local_api import micro
from tests.support.processes import PEERLOOM, run_cli, started, wait_for

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
CHASE = (EXAMPLES / "godot" / "peerloom.toml").read_text().split("task =")[0]  # The test publishes the model.
JSON_NET = Path("/usr/lib/cli/Newtonsoft.Json-5.0/Newtonsoft.Json.dll")


def test_the_quick_start(tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "quickstart.md").read_text(), re.DOTALL)
    files = iter(["peerloom.toml", "catch.py", "game.py"])
    with contextlib.ExitStack() as stack:
        for language, text in blocks:
            if language != "sh":
                (tmp_path / next(files)).write_text(text)
                continue
            for program, *arguments in map(shlex.split, text.splitlines()):
                if program == "python":
                    printed = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
                elif arguments[0] == "up":
                    up = stack.enter_context(started([*PEERLOOM, *arguments], cwd=tmp_path, stdout=subprocess.PIPE))
                    assert up.stdout.readline().startswith("ready")
                else:
                    run_cli(*arguments, cwd=tmp_path)
    assert re.fullmatch(r"[0-9a-f]{64} 2\n", printed)
    assert len((tmp_path / "play.csv").read_text().splitlines()) == 1 + 500 * 16
    assert len((tmp_path / "game.py").read_text().splitlines()) < 15


def test_a_person_plays_the_pygame_dungeon(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pygame = pytest.importorskip("pygame")
    spec = importlib.util.spec_from_file_location("ghost", EXAMPLES / "pygame" / "ghost.py")
    spec.loader.exec_module(ghost := importlib.util.module_from_spec(spec))
    keys = [pygame.K_UP, pygame.K_c, *[pygame.K_LEFT, pygame.K_SPACE] * 50]
    frames = iter([[pygame.event.Event(pygame.KEYDOWN, key=key) for key in keys], [pygame.event.Event(pygame.QUIT)]])
    monkeypatch.setattr(pygame.event, "get", lambda: next(frames))
    with Live(tmp_path, PROJECT_FILE.read_text()) as network:
        match = ghost.main([str(network.network_file), "--home", str(tmp_path / "game")])
        with MicroNode(network.network_file, tmp_path / "game", consent=True) as node:
            assert node.flush(120)
        moves = [move for episode in network.episodes("play") for move in episode.columns["move"].tolist()]
    assert sorted(moves) == [2] * 50 + [4] * 50, "the move before consent is not among them"
    assert match.rounds >= 1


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
    folder = shutil.copytree(EXAMPLES / "godot", tmp_path / "godot")
    early = '; peerloom.record(peerloom.episode("chase"), {"target": [0, 0], "move": 0})'
    recording_before_consent(folder / "game.gd", "add_child(peerloom)", early)
    if source:
        (folder / "game.gd").write_text(source)
    return ["godot3-server", "--path", folder]


def csharp(tmp_path, source=None):
    if not (shutil.which("mcs") and JSON_NET.exists()):
        pytest.skip("Mono's compiler and Json.NET are not installed")
    folder = shutil.copytree(EXAMPLES / "csharp", tmp_path / "csharp")
    early = 'peerloom.Record(peerloom.Begin("chase"), new { target = new[] { 0, 0 }, move = 0 });'
    recording_before_consent(folder / "Game.cs", "(error.Message);", early)
    if source:
        (folder / "Game.cs").write_text(source)
    libraries = ["-r:System.Net.Http", f"-r:{shutil.copy(JSON_NET, tmp_path)}"]
    subprocess.run(["mcs", f"-out:{tmp_path}/game.exe", *libraries, *folder.glob("*.cs")], check=True)
    return ["mono", tmp_path / "game.exe"]


BUILDERS = {"godot": godot, "csharp": csharp}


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


@pytest.mark.parametrize("engine", ["godot", "csharp"])
def test_an_engine_records_and_receives_a_new_version(chase, tmp_path, engine):
    command, earlier = BUILDERS[engine](tmp_path), chase.publish("chaser", [1, len(engine)], "target", "move")
    with micro(chase, tmp_path / "home") as api:
        wait_for(lambda: api.get("/models/chaser").json()["version"] == earlier)
        records_and_receives_a_new_version(chase, command, api.home)


# Each refuses while no daemon runs, and later agrees and plays with a version of its own. Only move 1 may be stored.
REFUSING = {
    "godot": """extends Node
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
""",
    "csharp": """using System; using Peerloom;
static class Game { static void Main() {
    var peerloom = new Client(Environment.GetEnvironmentVariable("PEERLOOM_HOME"));
    var episode = peerloom.Begin("chase");
    Action<int> play = move => peerloom.Record(episode, new { target = new[] { 0, 0 }, move });
    play(0);
    peerloom.SetConsent(false);
    play(0);
    Console.Error.WriteLine("refused");
    while (true) { try { peerloom.Flush(0).Wait(); break; } catch { System.Threading.Thread.Sleep(100); } }
    Console.Error.WriteLine("consent " + peerloom.Status().Result["capture"]["consent"]);
    play(0);
    peerloom.SetConsent(true);
    peerloom.UseVersion("chaser", new string('a', 64));
    play(1);
    Console.Error.WriteLine("flushed " + peerloom.Flush(120).Result + " dropped " + peerloom.Dropped);
} }
""",
}


@pytest.mark.parametrize("engine", ["godot", "csharp"])
def test_a_refusal_holds_though_the_daemon_has_not_started(chase, tmp_path, engine):
    command, home = BUILDERS[engine](tmp_path, REFUSING[engine]), tmp_path / "home"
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


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", ["godot", "csharp"])
def test_an_engine_launches_the_frozen_daemon_which_leaves_with_it(frozen, tmp_path, engine):
    with Live(tmp_path, CHASE) as network:
        launch = {"PEERLOOM_MICRO": str(frozen), "PEERLOOM_NETWORK": str(network.network_file)}
        records_and_receives_a_new_version(network, BUILDERS[engine](tmp_path), tmp_path / "home", **launch)
        wait_for(lambda: not Home(tmp_path / "home").running())
