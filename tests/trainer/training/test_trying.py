"""`peerloom model try`, and how the trainer's candidates meet a gate that plays."""

import contextlib
import json

import pytest
import trio
from click.testing import CliRunner

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.cli.trying import try_
from peerloom.trainer.registry import Decision, Registry, orders
from peerloom.trainer.registry.admission import admit
from peerloom.trainer.training.recovery import REFUSALS_MAX
from peerloom.trainer.training.scheduler import TrainingScheduler
from peerloom.trainer.training.scratch import remove_abandoned_scratch, scratch_folder
from tests.support.toy import games, playing_project, project

ARENA = """
import numpy as np

def play(model, seed):
    print("noise on standard output")
    seen = np.random.default_rng(seed).normal(size=(20, 3)).astype(np.float32)
    return sum(model.act(seen=each)["move"] == each.argmax() for each in seen)
"""
PRACTICE = """
def practise(node, seed):
    bot = node.model("bot")
    with node.episode("play") as episode:
        for step, seen in enumerate(np.random.default_rng(seed).normal(size=(4, 3)).astype(np.float32)):
            move = bot.act(seen=seen)["move"]
            episode.record(seen=seen, step=step, move=move, reward=float(move == seen.argmax()))
"""


def run(room, *arguments):
    return CliRunner().invoke(try_, ["bot", *arguments, "--home", str(room.studio.home)], catch_exceptions=False).stdout


def release(room, candidate):
    with contextlib.closing(Registry(room.studio)) as registry:
        return admit(registry._signer, room.studio, "bot", candidate, None, None)


def test_a_try_is_scored_beside_the_live_version_and_changes_nothing(offline_studio, tmp_path, monkeypatch):
    (tmp_path / "arena.py").write_text(ARENA)
    room = offline_studio(project('evaluate = "arena:play"\nplaytest = { games = 16 }'))
    room.add(games(100))
    with contextlib.closing(room.learner()) as learner:
        live = release(room, room.finish(learner)).version
    room.add(games(5, seed=1))
    history, store = room.catalog.log(), f"sqlite:///{tmp_path}/runs.db"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    result = json.loads(run(room, "--set", 'inputs=["step"]', "--set", "evaluate=None", "--set", "playtest=", "--json"))
    assert (result["measure"], result["verdict"], result["live"]["version"]) == ("log_likelihood", "worse", live)
    assert result["scores"]["accuracy"]["mean"] < 0.6 < 0.9 < result["live"]["scores"]["accuracy"]["mean"]

    text = run(room, "--set", "learning_rate=1e-9", "--mlflow", store)
    assert "Against the live version: worse" in text
    assert [line.split()[0] for line in text.splitlines()[2:5]] == ["evaluate", "log_likelihood", "accuracy"]
    import mlflow

    (logged,) = mlflow.MlflowClient(store).search_runs([mlflow.get_experiment_by_name("bot").experiment_id])
    assert (logged.info.status, logged.data.params["training.learning_rate"]) == ("FINISHED", "1e-09")
    assert logged.data.metrics["score"] == logged.data.metrics["evaluate"] < 15 < logged.data.metrics["live.evaluate"]
    with contextlib.closing(Registry(room.studio)) as registry:
        assert (len(registry.log("bot")), room.catalog.log()) == (1, history)
    assert not list((room.studio.home / "scratch").glob("*/"))


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("width", "takes KEY=VALUE"),
        ("training.widht=8", "did you mean 'width'"),
        ("training.widht=None", "did you mean 'width'"),
        ("width=wide", "training.width: expected int"),
        ("stream.x=1", "stream is not a table"),
        ("inputs=['sight']", "the input 'sight' is not one of"),
        ("history=2", "has no sample"),
    ],
)
def test_a_mistake_is_named(offline_studio, pair, message):
    with pytest.raises(UsageError, match=message):
        run(offline_studio(project()), "--set", pair)


def test_the_samples_of_a_killed_try_are_deleted_and_those_of_a_running_one_are_not(tmp_path):
    with scratch_folder(tmp_path) as running:
        (killed := running.with_name("killed")).mkdir()
        (killed / "1.rows").touch()
        remove_abandoned_scratch(tmp_path)
        assert (running.exists(), killed.exists()) == (True, False)


class LocalRegistry(Registry):
    """With no edges to tell."""

    def accepts(self, name):
        return True

    async def submit(self, peer, name, candidate, judge):
        self.decision = await trio.to_thread.run_sync(admit, self._signer, self._studio, name, candidate, judge, None)
        return self.decision


async def until(condition):
    with trio.fail_after(120):
        while not condition():
            await trio.sleep(0.05)


@pytest.mark.slow
def test_a_policy_that_learns_by_playing_is_tried_with_its_actors(offline_studio, tmp_path):
    (tmp_path / "arena.py").write_text(ARENA + PRACTICE)
    room = offline_studio(playing_project('actors = "arena:practise"'))
    with pytest.raises(UsageError, match="only play can score"):
        run(room)
    result = json.loads(run(room, "--seconds", "20", "--set", "evaluate=arena:play", "--json"))
    assert (result["measure"], result["live"]) == ("evaluate", None)
    assert result["scores"]["evaluate"]["low"] > 10  # Chance gets 6.7.


@pytest.mark.slow
async def test_training_goes_on_during_the_games_and_a_mended_game_is_played_again(offline_studio, tmp_path):
    arena = tmp_path / "arena.py"
    arena.write_text("import os, time\ndef play(model, seed):\n  while not os.path.exists('go'): time.sleep(0.02)\n")
    room = offline_studio(project('evaluate = "arena:play"'))
    room.add(games(20))
    with (
        contextlib.closing(LocalRegistry(room.studio)) as registry,
        contextlib.closing(TrainingScheduler(room.studio)) as scheduler,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(scheduler.run, None, registry)
            await until(lambda: scheduler._submitted)
            samples = scheduler.reports["bot"]["samples"]
            room.seal([room.batch(games(20, seed=1))])
            await until(lambda: scheduler.reports["bot"]["samples"] > samples)
            (tmp_path / "go").touch()
            await until(lambda: scheduler._failed_game and scheduler.reports["bot"]["state"] == "idle")
            assert "seed 0 crashed (the score must be one finite number" in registry.decision.reason
            arena.write_text(ARENA)
            await until(registry.models)
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize("cause", ["a rollback", pytest.param("refusals", marks=pytest.mark.slow)])
def test_after_a_collapse_training_goes_on_from_the_stable_version(offline_studio, monkeypatch, cause):
    room = offline_studio(playing_project())
    with (
        contextlib.closing(Registry(room.studio)) as registry,
        contextlib.closing(TrainingScheduler(room.studio)) as scheduler,
    ):
        while not scheduler.candidates:
            scheduler._refresh_and_turn(registry)
            assert scheduler.reports["bot"]["state"] != "failed"
        learner, good = scheduler.learners["bot"], release(room, scheduler.candidates["bot"]).version
        for parameter in learner.state.live.parameters():
            parameter.data.add_(1)
        learner.state.copy_live()
        collapsed = scheduler.candidates["bot"] = learner.pack()
        assert (collapsed.dataset_version, collapsed.version.hash != good) == ("", True)
        if cause == "a rollback":
            release(room, Candidate(collapsed.version))
            orders.roll_back(registry._signer, "bot", None)
        for _ in range(REFUSALS_MAX * (cause == "refusals")):
            scheduler._recoveries["bot"].note(Decision("it plays worse", refused=True))
        monkeypatch.setattr(scheduler, "turn", lambda: False)
        scheduler._refresh_and_turn(registry)
        assert not scheduler.candidates
        assert learner.pack().version.hash == good
