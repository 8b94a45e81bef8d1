"""What the parts of the `reinforcement` benchmark share."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from peerloom.node.models import Model, Version
from peerloom.trainer.playing.slots import empty_slot, load_into
from tests.support.environments import ROOT

SEEDS = range(5)
EPISODES_AVERAGED = 100  # Gymnasium calls a game solved when this many in a row average its threshold.


def cpu_s() -> float:
    """Of this process since it started, and of all that it has started."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))


@contextlib.contextmanager
def project_folder(arena: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "benchmarks" / "reinforcement_parts" / "arenas" / f"{arena}.py", Path(folder) / "arena.py")
        yield Path(folder)


def gym_project(folder: Path, game: str, keys: str = "") -> Path:
    """The project file that `peerloom init` writes for a game, with its task changed and these keys added."""
    command = [sys.executable, "-m", "peerloom.node.cli", "init", "--gym", game]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "game").write_text(game)
    file = folder / "peerloom.toml"
    file.write_text(
        file.read_text().replace('task = "imitation"', f'{keys}\nreward = "reward"\ntask = "reinforcement"')
    )
    return file


def steps_to_solve(folder: Path, goal: float) -> tuple[int | None, int, float]:
    """From the game's own notes: its steps when it was solved, if it was; all its steps; and its latest mean return."""
    file, steps, returns = folder / "episodes", 0, []
    for line in file.read_text().split("\n")[:-1] if file.exists() else ():
        length, total = line.split()
        steps, returns = steps + int(length), [*returns[1 - EPISODES_AVERAGED :], float(total)]
        if len(returns) == EPISODES_AVERAGED and sum(returns) >= goal * EPISODES_AVERAGED:
            return steps, steps, sum(returns) / len(returns)
    return None, steps, sum(returns) / max(len(returns), 1)


def model_of(version: Version, seed: int = 0) -> Model:
    load_into(slot := empty_slot("bot"), version)
    (model := Model(slot)).seed(seed)
    return model
