"""Peerloom as people install it: outside the checkout, and with no more than an edge or a game needs."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from peerloom.netflow.base.extras import EXTRAS
from peerloom.netflow.home import Home
from peerloom.simnet.demo.dungeon import PROJECT_FILE
from tests.support.processes import started, wait_for

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("netflow", "datavault", "node", "trainer", "simnet")
GAME = """
import sys
from peerloom.node import MicroNode
from peerloom.simnet.demo.dungeon import Dungeon, Player, play

with MicroNode("dev/network.json", home="game", consent=True) as node:
    with node.episode("play") as episode:
        for sample in play(Dungeon(1), Player()):
            episode.record(**sample)
    assert node.flush(timeout=120)
print(sys.modules["peerloom.node"].__file__)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def run_and_play(edge_python, game_python, folder):
    """Run an edge that has the `edge` extra and a game that has none. Returns where the game found Peerloom."""
    up = ["-m", "peerloom.node.cli", "up", str(PROJECT_FILE), "--home", "dev", "--edges", "1"]
    for command, extra in (([*edge_python, *up], "trainer"), ([*game_python, *up, "--no-trainer"], "edge")):
        assert f"`{extra}` extra" in subprocess.run(command, capture_output=True, text=True, cwd=folder).stderr
    with started([*edge_python, *up, "--no-trainer"], cwd=folder):
        wait_for(Home(folder / "dev" / "edge-1").read_status)
        return Path(run(*game_python, "-c", GAME, cwd=folder).strip())


def test_the_wheel_holds_the_tree_and_runs_without_extras(wheel, tmp_path):
    files = (path for name in FOLDERS for path in (ROOT / name).rglob("*") if path.is_file())
    tree = {f"peerloom/{path.relative_to(ROOT).as_posix()}" for path in files if "__pycache__" not in path.parts}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == tree
        archive.extractall(tmp_path / "site")
    hide = "import os, sys\nsys.modules.update(dict.fromkeys(os.environ['HIDDEN'].split()))\n"
    (tmp_path / "site" / "sitecustomize.py").write_text(hide)

    def python(*extras):
        hidden = " ".join(library for library, extra in EXTRAS.items() if extra not in extras)
        return ["env", f"PYTHONPATH={tmp_path / 'site'}", f"HIDDEN={hidden}", sys.executable]

    assert run_and_play(python("edge"), python(), tmp_path).is_relative_to(tmp_path / "site")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment(source, wheel, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    python, game_python = (tmp_path / name / "bin" / "python" for name in ("venv", "game-venv"))
    for each, name in ((python, "peerloom[edge]"), (game_python, "peerloom")):
        run(sys.executable, "-m", "venv", each.parents[1])
        run(each, "-m", "pip", "install", f"{name} @ {url}")
    assert run_and_play([python], [game_python], tmp_path).is_relative_to(tmp_path / "game-venv")
    run(python, "-m", "pip", "install", f"peerloom[trainer] @ {url}")
    result = json.loads(run(python.with_name("peerloom"), "demo", "--json", cwd=tmp_path))
    assert result["score_last"] > 0.8
