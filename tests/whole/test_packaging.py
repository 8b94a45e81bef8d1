"""Peerloom as people install it: outside the checkout, and on edges and players' machines with no extra."""

import json
import os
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


def play_without_extras(python, folder, **options):
    """Run an edge and a game with this interpreter, and return where the game found Peerloom."""
    command = [python, "-m", "peerloom.node.cli", "up", PROJECT_FILE, "--home", "dev", "--edges", 1]
    refused = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder, **options)
    assert "`trainer` extra" in refused.stderr
    with started([*command, "--no-trainer"], cwd=folder, **options):
        wait_for(Home(folder / "dev" / "edge-1").read_status)
        return Path(run(python, "-c", GAME, cwd=folder, **options).strip())


def test_the_wheel_holds_the_tree_and_runs_without_extras(wheel, tmp_path):
    files = (path for name in FOLDERS for path in (ROOT / name).rglob("*") if path.is_file())
    tree = {f"peerloom/{path.relative_to(ROOT).as_posix()}" for path in files if "__pycache__" not in path.parts}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == tree
        archive.extractall(tmp_path / "site")
    hide = f"import sys\nsys.modules.update(dict.fromkeys({list(EXTRAS)}))\n"
    (tmp_path / "site" / "sitecustomize.py").write_text(hide)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert play_without_extras(sys.executable, tmp_path, env=environment).is_relative_to(tmp_path / "site")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment(source, wheel, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "install", f"peerloom @ {url}")
    assert play_without_extras(python, tmp_path).is_relative_to(tmp_path / "venv")
    run(python, "-m", "pip", "install", f"peerloom[trainer] @ {url}")
    result = json.loads(run(python.with_name("peerloom"), "demo", "--json", cwd=tmp_path))
    assert result["score_last"] > 0.8
