"""A task is added by one file, here `toy_task.py`, and one line in the table."""

import subprocess
import sys

import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Session
from peerloom.node.releases.task_table import TASKS, TaskEntry
from peerloom.trainer.registry import Registry
from tests.support.toy import games, project
from tests.support.training import merged
from tests.trainer.releasing_trainer import releasing_trainer


@pytest.fixture(autouse=True)
def the_one_line(monkeypatch):
    monkeypatch.setitem(TASKS, "regression", TaskEntry("tests.trainer.training.toy_task:Regression"))


def played(count, seed=0):
    return [(each | {"reward": 2 * each["seen"][:, 0] - 1}, outcome) for each, outcome in games(count, seed=seed)]


def test_a_new_task_goes_from_a_project_file_to_a_release_resumes_and_erases(tmp_path):
    with releasing_trainer(tmp_path, project(task="regression", target='"reward"')) as trainer:
        tokens = trainer.room.add(played(100))
        trainer.release()
        registry = Registry(trainer.room.studio)
        version, (entry,) = registry.version("bot"), registry.log("bot")
        registry.close()
        test = merged(played(5, seed=1))
        assert abs(Session(version).run_batch(test)["reward"] - test["reward"]).mean() < 0.2
        assert -0.2 < entry["added"]["scores"]["closeness"] < 0

        trainer.restart()
        assert trainer.turn()["start"].startswith("resumed at step")
        cids = [cid for _, cid, _ in trainer.room.catalog.listing("play")]
        assert trainer.scheduler.held_shards(cids)
        trainer.room.studio.vault.add_tokens(tokens)
        trainer.room.catalog.refresh()
        trainer.turn()
        assert not trainer.scheduler.held_shards(cids)


def test_the_project_file_is_checked_against_the_line(tmp_path):
    with pytest.raises(UsageError, match="the regression task needs a target"):
        releasing_trainer(tmp_path, project(task="regression", target="")).__enter__()


def test_the_scheduler_and_the_built_in_tasks_load_without_torch():
    modules = [entry.implementation.partition(":")[0] for name, entry in TASKS.items() if name != "regression"]
    code = f"import sys, peerloom.trainer.role, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
