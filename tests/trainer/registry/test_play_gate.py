"""The gate of a model with `evaluate`. The games run in real child processes."""

import contextlib
import dataclasses
import json

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.model_spec import ModelSpec, PlaytestSpec
from peerloom.trainer.candidate import Score
from peerloom.trainer.cli.play import play
from peerloom.trainer.playing.playtest import Playtest
from peerloom.trainer.playing.watching import CallWatcher
from peerloom.trainer.registry import Terms
from tests.support.releasing import PROJECT, linear, open_world

PLAYED = PROJECT + '[models.bot]\nevaluate = "arena:play"\n'
SAMPLES = {"x": np.random.default_rng(0).normal(size=(500, 16)).astype(np.float32)}
# The first weight is the bot's skill, and the second picks its luck, which differs from seed to seed.
ARENA = """
import numpy as np

def play(model, seed):
    print("a line that is no message")
    skill, luck, *_ = model(x=np.eye(16, dtype=np.float32)[0])["y"]
    if skill < -50 and seed == 5:
        raise KeyError("no such door")
    return skill + 100 * np.random.default_rng(seed).normal() + np.random.default_rng([seed, int(luck)]).normal()
"""


def bot(skill, luck=0):
    weights = linear(0).tensors["w"].copy()
    weights[0, :2] = skill, luck
    return with_probes(dataclasses.replace(linear(0), tensors={"w": weights}))[0]


def likelihood_of(frozen):
    return lambda version: Score(np.arange(2, dtype=np.uint64), np.ones(2), {"ll": np.full(2, version is frozen) * 1.0})


@pytest.mark.parametrize("terms", [None, Terms()], ids=["the trainer's", "published"])
async def test_play_decides_and_likelihood_does_not(tmp_path, autojump_clock, terms):
    (tmp_path / "arena.py").write_text(ARENA)
    frozen = bot(0, 1)
    async with open_world(tmp_path, 1, daemon=False, project=PLAYED) as world:
        await world.submit(bot(1, 2))
        assert (await world.submit(bot(2, 3), terms=terms, judge=likelihood_of(frozen))).released
        await world.order("unpin", "bot")
        refusal = await world.submit(frozen, terms=terms, judge=likelihood_of(frozen))
        assert refusal.refused
        assert "in 32 games" in refusal.reason  # Seeds are paired, so what the map does to the score cancels.
        assert (await world.submit(frozen, terms=Terms(force=True))).released


async def test_bad_luck_passes_but_a_slow_decline_does_not(tmp_path, autojump_clock):
    (tmp_path / "arena.py").write_text(ARENA)
    async with open_world(tmp_path, 1, daemon=False, project=PLAYED) as world:
        await world.submit(bot(0))
        decisions = [await world.submit(bot(-0.25 * step, luck=step)) for step in (1, 2, 3)]
    assert decisions[0].released
    assert "in 128 games" in decisions[0].reason
    assert decisions[-1].refused
    assert f"the earlier version {bot(0).hash[:12]}" in decisions[-1].reason


async def test_the_weights_that_ship_are_the_ones_that_played(tmp_path, autojump_clock):
    (tmp_path / "arena.py").write_text(ARENA.replace("return skill +", "return 1000 * skill +"))
    async with open_world(tmp_path, 1, daemon=False, project=PLAYED) as world:
        await world.submit(bot(0))
        assert (await world.submit(bot(0.004), samples=SAMPLES)).released  # Within what a diff may leave out.
        after, before = (entry["added"]["scores"]["evaluate"] for entry in world.registry.log("bot"))
        shipped = world.registry.version("bot").tensors["w"][0, 0]
    assert shipped > 0.003
    assert after - before == pytest.approx(1000 * shipped, abs=1e-3)


async def test_a_crash_is_reported_with_a_command_that_repeats_it(tmp_path, autojump_clock):
    (tmp_path / "arena.py").write_text(ARENA)
    async with open_world(tmp_path, 1, daemon=False, project=PLAYED) as world:
        await world.submit(bot(0))
        decision = await world.submit(bot(-99))
        (problem,) = world.registry.status()["bot"]["playtest"]
        assert (decision.refused, problem["seed"], problem["problem"]) == (True, 5, "crash")
        assert problem["repeat"] in decision.reason
        (tmp_path / "arena.py").write_text("import no_such_engine")
        assert "No module named 'no_such_engine'" in (await world.submit(bot(1))).reason
    (tmp_path / "arena.py").write_text(ARENA)
    arguments = [*problem["repeat"].split()[3:], "--home", str(tmp_path / "studio")]
    again = CliRunner().invoke(play, arguments)
    assert isinstance(again.exception, UsageError)
    assert 'arena.py", line 8, in play' in again.stdout
    assert "seed 5 crashed (KeyError: 'no such door')" in again.stdout
    stable = json.loads(CliRunner().invoke(play, ["bot", *arguments[2:], "--json"]).stdout)
    assert (stable["version"], stable["games"][0]["problem"]) == (bot(0).hash, None)


MISHAPS = """
import ctypes, pathlib, random, subprocess, sys, time
import numpy as np

def play(model, seed):
    x = np.zeros(16, np.float32)
    if seed == 1:
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pathlib.Path("helper").write_text(str(helper.pid))
        time.sleep(600)
    while seed == 2:
        model.for_player(7)(x=x)
        time.sleep(0.001)
    if seed == 3:
        ctypes.string_at(0)
    for _ in range(40 * (seed == 4)):
        model.batch(x=[x])
    return {5: None, 6: float("nan")}.get(seed, random.random() + np.random.random())
"""


def test_each_mishap_is_named_and_the_next_game_is_played_as_before(tmp_path):
    (tmp_path / "arena.py").write_text(MISHAPS)
    spec = ModelSpec(evaluate="arena:play", playtest=PlaytestSpec(timeout_s=1.5))
    with contextlib.closing(Playtest("bot", spec, tmp_path)) as playtest:
        games = [playtest.play(bot(0), seed) for seed in range(7)]
        assert playtest.play(bot(1), 0).score == games[0].score
    assert [game.problem for game in games] == [None, "hang", "stuck", "crash", "stuck", "crash", "crash"]
    assert [game.seed for game in games if game.score is not None] == [0, 4]
    assert "time.sleep(600)" in games[1].output
    assert 'arena.py", line 15' in games[3].output
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "helper").read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("situation", "action", "is_stuck"),
    [
        (lambda step: step % 7, lambda step: step % 3, False),
        (lambda step: min(step, 150), lambda step: step % 3, False),
        (lambda step: step if step < 50 else step % 4, lambda step: step % 3, True),
        (lambda step: step, lambda step: min(step, 50), True),
    ],
    ids=["on patrol", "a pause at the end", "to and fro", "against a wall, with a clock"],
)
def test_which_bots_are_stuck(situation, action, is_stuck):
    watcher = CallWatcher()
    for step in range(200):
        watcher.note([np.array(situation(step))], [np.array(action(step)), np.array(step / 7)])
    assert bool(watcher.why_stuck()) == is_stuck
