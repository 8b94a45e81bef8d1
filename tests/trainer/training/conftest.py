import contextlib

import pytest
import torch

from benchmarks.support.lessons import Classroom
from peerloom.trainer.training import learner, progress

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """Toy games can be learned ever more exactly, which would only make the tests slow."""
    monkeypatch.setattr(learner, "GAIN_MIN", 0.02)
    monkeypatch.setattr(progress, "PATIENCE_STEPS_MIN", 48)
    monkeypatch.setattr(progress, "TRAINED_PER_JUDGED", 1)


@pytest.fixture
def classroom(tmp_path):
    """Makes a studio from the text of a project file."""
    with contextlib.ExitStack() as rooms:
        yield lambda project: rooms.enter_context(Classroom(tmp_path, project))
