"""Trains level generators through the trainer's own learner, and keeps the results between runs.

A result is filed under the code that decides the weights, the project and the examples, so a change to any of them
trains again. The folder is `peerloom/levels` in the user's cache; delete it to train anyway. A run that was
interrupted goes on from its last candidate, and the time before counts.
"""

import ast
import hashlib
import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from peerloom.node.models import Session, apply_update, encode_snapshot
from peerloom.node.models.generators.generator import Sampler
from peerloom.trainer.candidate import Candidate
from tests.support.environments import ROOT
from tests.support.training import OfflineStudio

_TRAINING_CODE = [*sorted(ROOT.glob("trainer/tasks/levels/*.py")), ROOT / "trainer/training/state.py"]
_TRAINING_CODE += [ROOT / "node/models/generators" / name for name in ("sampling.py", "search.py", "spec.py")]


@dataclass(frozen=True)
class Trained:
    sampler: Sampler
    cpu_s: float  # From an empty folder to the last candidate: reading, judging, training, practice and exams.
    checkpoint: Path


def studio_with_levels(folder: Path, project: str, judge: Path, grids: np.ndarray) -> OfflineStudio:
    """A studio that holds `grids` as examples."""
    room = OfflineStudio(folder, project)
    shutil.copy(judge, folder)
    columns = {field.name: np.full(len(grids), field.default) for field in room.stream.fields} | {"grid": grids}
    room.add([(columns, {})])
    return room


def train(project_file: Path, grids: np.ndarray, *, without_practice_s: float | None = None) -> Trained:
    """Train until the learner is idle or, with `without_practice_s`, on examples alone for that much CPU time."""
    project, judge = project_file.read_text(), project_file.with_name("judge.py")
    if without_practice_s is not None:
        table = "[models.levels.generator]\n"
        project = project.replace(table, f"{table}practice = false\nsteps = 1000000\n")
    code = [_without_prose(path) for path in (*_TRAINING_CODE, judge)]
    digest = hashlib.sha256(repr((code, project)).encode() + grids.tobytes()).hexdigest()
    kept = platformdirs.user_cache_path("peerloom", appauthor=False) / "levels" / digest[:16]
    if not (kept / "snapshot").exists() or json.loads((kept / "cpu_s").read_text()) < (without_practice_s or 0):
        kept.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder, studio_with_levels(Path(folder), project, judge, grids) as room:
            _train(room, kept, without_practice_s or np.inf)
    version = apply_update(None, (kept / "snapshot").read_bytes())
    cpu_s = json.loads((kept / "cpu_s").read_text())
    return Trained(Sampler(Session(version), version.hash), cpu_s, kept / "checkpoint.npz")


def _train(room: OfflineStudio, kept: Path, cpu_s_max: float) -> None:
    import torch

    torch.set_num_threads(1)
    folder, started = room.studio.home / "training" / "levels", time.process_time()
    if (kept / "cpu_s").exists():
        folder.mkdir(parents=True)
        shutil.copy(kept / "checkpoint.npz", folder)
        started -= json.loads((kept / "cpu_s").read_text())

    def keep(candidate: Candidate) -> None:
        cpu_s = time.process_time() - started
        (kept / "cpu_s").write_text(json.dumps(cpu_s))
        shutil.copy(folder / "checkpoint.npz", kept)
        scores = ", ".join(f"{name} {value:.3f}" for name, value in candidate.scores.items())
        print(f"step {candidate.settings['steps']}, {cpu_s:.0f} s: {scores}", file=sys.stderr)

    learner = room.learner()
    while not learner.idle and (time.process_time() - started < cpu_s_max or learner.status()["state"] == "filling"):
        if candidate := learner.step():
            keep(candidate)
    learner.evaluate()
    last = learner.pack()
    learner.checkpoint()
    keep(last)
    learner.close()
    (kept / "snapshot").write_bytes(encode_snapshot(last.version))


def _without_prose(path: Path) -> list[str]:
    """A module's statements, whatever its layout, comments and docstrings."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return [ast.dump(node) for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
