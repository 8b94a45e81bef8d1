"""The quick start and the examples, run as their pages say."""

import contextlib
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from peerloom.node import MicroNode
from peerloom.simnet.demo.dungeon import PROJECT_FILE
from tests.support.live import Live
from tests.support.processes import PEERLOOM, run_cli, started

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"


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
