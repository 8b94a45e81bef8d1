import contextlib

import pytest
import torch

from peerloom.trainer.tasks import schedules
from peerloom.trainer.training import learner
from tests.support.training import OfflineStudio

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """Toy games can be learned ever more exactly, which would only make the tests slow."""
    monkeypatch.setattr(learner, "GAIN_MIN", 0.02)
    monkeypatch.setattr(schedules, "PATIENCE_STEPS_MIN", 48)
    monkeypatch.setattr(schedules, "TRAINED_PER_JUDGED", 1)


@pytest.fixture
def offline_studio(tmp_path):
    """Makes a studio from the text of a project file."""
    with contextlib.ExitStack() as rooms:
        yield lambda project: rooms.enter_context(OfflineStudio(tmp_path, project))
