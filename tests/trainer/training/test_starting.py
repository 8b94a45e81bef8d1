"""How a model begins: its seed, its optimizer, and weights from a file or from another model."""

import numpy as np
import pytest
import torch

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.training import scheduler
from tests.support.toy import answers, games, project, train
from tests.support.training import OfflineStudio
from tests.trainer.releasing_trainer import releasing_trainer

SEEN = np.random.default_rng(5).normal(size=(200, 3)).astype(np.float32)
FOLLOWER = """
[models.ally]
task = "imitation"
stream = "play"
inputs = ["seen"]
target = "move"
start_from = "bot"
training.width = 16
"""
OWN_OPTIMIZER = """
import torch

def adagrad(parameters, lr, weight_decay):
    return torch.optim.Adagrad(parameters, 10 * lr, weight_decay=weight_decay)
"""


def accuracy(learner):
    return (answers(learner, seen=SEEN)["move"] == SEEN.argmax(1)).mean()


def test_a_seed_in_the_project_file_repeats_the_training(tmp_path):
    def trained(seed, run):
        text = project(training=f"seed = {seed}").replace("dropout = 0.0", "dropout = 0.1")
        with OfflineStudio(tmp_path / str(run), text) as room:
            room.add(games(30))
            learner = room.learner(seed=run)
            torch.rand(run)  # As another model would.
            return answers(train(room, learner), seen=SEEN)["probabilities"].tobytes()

    assert trained(7, 1) == trained(7, 2) != trained(8, 3)


def test_each_optimizer_learns_and_takes_over_the_weights_of_the_one_before(offline_studio):
    room = offline_studio(project())
    (room.folder / "steps.py").write_text(OWN_OPTIMIZER)
    room.add(games(60))
    steps = 0
    for name, kind in [("sgd", "SGD"), ("adamw", "AdamW"), ("steps:adagrad", "Adagrad"), ("rmsprop", "RMSprop")]:
        room.change(project(training=f'optimizer = "{name}"'))
        learner = room.learner()
        assert learner.state.steps == steps
        assert type(learner.state.live.optimizers()[0]).__name__ == kind
        assert accuracy(train(room, learner)) > 0.9
        assert learner.state.steps > steps
        steps = learner.state.steps
        learner.close()


def test_weights_come_from_a_file_that_matches(offline_studio):
    room = offline_studio(project('start_from = "first.pt"'))
    with pytest.raises(UsageError, match=r"needs the file .*first\.pt"):
        room.learner()
    network = room.task().build().network
    for saved, problem in [
        (network, "state_dict"),
        (torch.nn.Linear(3, 3).state_dict(), "nothing of the right shape for network.layers.0.weight"),
        ({name: value * np.nan for name, value in network.state_dict().items()}, "NaN"),
    ]:
        torch.save(saved, room.folder / "first.pt")
        with pytest.raises(UsageError, match=problem):
            room.learner()
    torch.save(network.state_dict(), room.folder / "first.pt")
    learner = room.learner(seed=9)
    assert learner.status()["start"] == "new, from first.pt"
    torch.testing.assert_close(learner.state.best.network.state_dict(), network.state_dict())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (project('start_from = "bot"'), "start from itself"),
        (project('start_from = "ally"') + FOLLOWER, "start from itself"),
        (project('start_from = "bto"'), "is no model"),
        (project('start_from = "../first.pt"'), "within the project"),
        (project('start_from = "/first.pt"'), "within the project"),
        (project(inputs='["seen", "step"]') + FOLLOWER, "the same inputs"),
        (project(training='optimizer = "adam"'), "adamw"),
    ],
)
def test_a_start_that_cannot_work_is_refused(offline_studio, text, problem):
    with pytest.raises(UsageError, match=problem):
        offline_studio(text)


def test_a_model_starts_as_another_and_is_retrained_with_it(tmp_path, monkeypatch):
    with releasing_trainer(tmp_path, project() + FOLLOWER) as trainer:
        room, reports = trainer.room, trainer.scheduler.reports
        tokens = room.add(games(60), shard_rows=100)
        trainer.turn()
        assert reports["ally"] == {"state": "waiting", "start": "once 'bot' has finished training"}
        first = trainer.release().record.hash
        room.studio.vault.add_tokens(
            [tokens.pop()]
        )  # Before the second model starts, so only its source has learned it.
        monkeypatch.setattr(scheduler, "SOURCE_WAIT_S", 0)
        trainer.clock.days += 15
        trainer.turn()
        assert reports["ally"]["start"] == f"new, from version {first[:12]} of 'bot'"
        assert accuracy(trainer.scheduler.learners["ally"]) > 0.9
        trainer.clock.days += 6
        trainer.turn()
        assert "retrained for an erasure" in reports["ally"]["start"]
        second = trainer.release().record.hash
        trainer.turn()
        assert reports["ally"]["start"] == f"new, from version {second[:12]} of 'bot'"
        assert reports["ally"]["retrains_in_days"] is None
