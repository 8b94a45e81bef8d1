"""The log's scores are those of the file that `model export` writes, which is what players run."""

import json

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from peerloom.node.cli import cli
from peerloom.trainer.data.held_out import held_out_of
from peerloom.trainer.export import from_onnx
from tests.support.toy import games, project
from tests.trainer.levels import conftest as coins
from tests.trainer.releasing_trainer import releasing_trainer

TASKS = {
    "imitation": {},
    "prediction": {"target": '"won"'},
    "reward": {"model": 'reward = "won"'},
    "anomaly": {"target": ""},
}


def exported(trainer, tmp_path):
    """The newest version's file and its scores, by the commands. It must differ from the trainer's own weights."""

    def model(*arguments):
        home = str(trainer.room.studio.home)
        result = CliRunner().invoke(cli, ["model", *arguments, "--home", home, "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    added = model("log", trainer.name)[0]["added"]
    assert added["payload"] == "diff"
    assert added["version"] != trainer.candidate.version.hash
    assert added["scores"] != trainer.candidate.scores
    return model("export", trainer.name, "--output", str(tmp_path / "shipped.onnx"))["output"], added["scores"]


def played(count, seed):
    """A game is won by a first number above 0, so there is an outcome to learn."""
    episodes = games(count, steps=4, seed=seed)
    return [(columns, {"won": columns["seen"][:, 0].mean() > 0}) for columns, _ in episodes]


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[] if task == "imitation" else pytest.mark.slow) for task in TASKS]
)
def test_the_logged_score_is_that_of_the_exported_version(task, tmp_path):
    text = project(task=task, training="held_out = 0.3", **TASKS[task]).replace("width = 16", "width = 64")
    with releasing_trainer(tmp_path, text) as trainer:
        for seed, count in enumerate((12, 1500)):
            trainer.room.add(played(count, seed))
            trainer.release()
        file, logged = exported(trainer, tmp_path)
        spec, catalog = trainer.learner.spec, trainer.room.catalog
        assert logged == pytest.approx(trainer.room.task().judge(catalog)(from_onnx(file)).means(), rel=1e-6)
        rows = held_out_of(trainer.learner.task.examples, catalog).rows
    session = onnxruntime.InferenceSession(file)
    feed = {"seen": np.ascontiguousarray(rows["seen"])}
    if task in ("imitation", "prediction"):
        truth, (chances,) = rows[spec.targets[0]].astype(int), session.run(["probabilities"], feed)
        given = chances[np.arange(len(truth)), truth].clip(1e-6)
        assert logged["log_likelihood"] == pytest.approx(np.log(given).mean(), abs=1e-6)
        assert logged["accuracy"] == pytest.approx((chances.argmax(1) == truth).mean())


@pytest.mark.slow
def test_the_logged_score_of_a_generator_is_that_of_the_exported_version(tmp_path):
    (tmp_path / "judge.py").write_text(coins.JUDGE)
    text = coins.PROJECT.replace("steps = 400", "steps = 60") + "[models.levels.diffs]\nkl_max = 0.1\nrms_max = 0.2\n"
    with releasing_trainer(tmp_path, text, "levels") as trainer:
        for seed, count in enumerate((20, 600)):
            trainer.room.add([(coins.columns(coins.sketches(count, seed)), {})])
            trainer.release()
        file, logged = exported(trainer, tmp_path)
        judge = trainer.room.task().judge(trainer.room.catalog)
        assert logged == pytest.approx(judge(from_onnx(file)).means(), rel=1e-6)
