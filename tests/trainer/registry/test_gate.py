"""What passes the gate, and whose version may replace whose."""

import dataclasses

import numpy as np
import pytest
import trio

from peerloom.node.models import Session
from peerloom.node.models.checks import with_probes
from peerloom.trainer.candidate import Score
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.registry import Terms
from peerloom.trainer.registry.erasures import LAST_ERASURE, TRAINING_BEGAN
from peerloom.trainer.registry.rollout.comparison import Goal
from tests.support.networks import until
from tests.support.releasing import PROJECT, linear, open_world

SAMPLES = {"x": np.random.default_rng(0).normal(size=(500, 16)).astype(np.float32)}
OLD = {"task": "imitation"}
RETRAINED = OLD | {LAST_ERASURE: 7, TRAINING_BEGAN: "2030-06-01"}
QUICK = PROJECT.replace('metric = "won"', 'metric = "won", stages = [50, 100], stage_seconds = 20')


def score(value):
    return Score(np.arange(2, dtype=np.uint64), np.ones(2), {"quality": np.full(2, value)})


def nearness_to(ideal):
    wanted = Session(ideal).run_batch(SAMPLES)["y"]
    return lambda version: score(-10 * np.abs(Session(version).run_batch(SAMPLES)["y"] - wanted).mean())


@pytest.mark.parametrize("change", [0.002, 0.02], ids=["within the fidelity limit", "beyond it"])
async def test_a_gain_reaches_players_through_the_diff_and_is_logged_as_shipped(tmp_path, autojump_clock, change):
    live = linear(0)
    moved = live.tensors["w"] + np.random.default_rng(1).normal(0, change, (16, 16)).astype(np.float32)
    better = with_probes(dataclasses.replace(live, tensors={"w": moved}))[0]
    judge = nearness_to(better)
    assert judge(make_diff(live, better, SAMPLES).version).value < 0.2 * judge(live).value
    async with open_world(tmp_path, 1, daemon=False) as world:
        await world.submit(live, judge=judge)
        decision = await world.submit(better, judge=judge, samples=SAMPLES, scores={"quality": 0, "own": 1})
        shipped = judge(world.registry.version("bot")).value
        assert shipped >= 0.2 * judge(live).value
        assert [entry["added"]["scores"] for entry in world.registry.log("bot")] == [
            {"quality": shipped, "own": 1},
            {"quality": judge(live).value},
        ]
        assert f"score {shipped:.4g} against" in decision.reason


@pytest.mark.parametrize("way", ["publish", "promote", "schedule", "rollback"])
async def test_what_a_person_released_stays_until_they_say_otherwise(tmp_path, autojump_clock, way):
    async with open_world(tmp_path, 1, daemon=False) as world:
        chosen, now = linear(1), world.studio.seams.now
        await world.submit(linear(0))
        await world.submit(chosen, terms=Terms(register_only=way != "publish"))
        if way == "schedule":
            await world.order("schedule", "bot", chosen.hash, now() + 5)
            await trio.sleep(6)
        elif way != "publish":
            await world.submit(linear(3))
            await world.order(way, "bot", chosen.hash)
        decision = await world.submit(linear(2))
        assert (decision.retry, decision.state["live"]) == (True, {chosen.hash: 100})
        assert "`peerloom model pin bot --off`" in decision.reason
        assert not world.registry.accepts("bot")
        await world.order("unpin", "bot")
        assert (await world.submit(linear(2))).released
        assert (await world.submit(linear(4))).released


async def test_a_candidate_that_shows_no_gain_in_play_leaves_a_persons_version_in_place(tmp_path, autojump_clock):
    async with open_world(tmp_path, 1, project=QUICK) as world:

        async def outcome(version, terms=None):
            assert (await world.submit(version, "judged", terms)).state["trial"]
            await until(lambda: not world.registry.status()["judged"]["trial"], 60)
            return world.registry.log("judged")[0]

        await world.submit(linear(0), "judged")
        assert (await outcome(linear(1), Terms()))["live"] == {linear(1).hash: 100}
        entry = await outcome(linear(2))
        assert (entry["live"], entry["hold"]) == ({linear(1).hash: 100}, "released")
        assert "has not beaten" in entry["reason"]
        assert (await outcome(linear(3), Terms()))["live"] == {linear(3).hash: 100}


async def test_a_retrained_model_goes_out_whole_though_it_is_worse(tmp_path, autojump_clock):
    old, worse, worst = map(linear, range(3))

    def judge(version):
        return score(-[old.hash, worse.hash, worst.hash].index(version.hash))

    async with open_world(tmp_path, 1, project=QUICK) as world:
        await world.submit(old, "judged", settings=OLD)
        assert (await world.submit(worse, "judged", judge=judge, settings=OLD)).refused
        await world.order("pin", "judged")
        assert (await world.submit(worse, "judged", judge=judge, settings=RETRAINED)).retry
        assert "pin judged --off" in world.registry.unreleased_erasure("judged", RETRAINED)
        await world.order("unpin", "judged")
        assert (await world.submit(worse, "judged", judge=judge, settings=RETRAINED, is_final=False)).retry
        decision = await world.submit(worse, "judged", judge=judge, settings=RETRAINED, samples=SAMPLES)
        assert decision.reason.endswith("erasures made before 2030-06-01 hold once it reaches everyone")
        assert world.registry._controller.tally(world.registry._last["judged"]).goal is Goal.COME_NEAR
        await until(lambda: world.registry.accepts("judged"), 60)
        stable, trial = world.registry.log("judged", limit=2)
        assert world.registry.unreleased_erasure("judged", RETRAINED) is None
        assert (trial["added"]["payload"], stable["live"]) == ("snapshot", {worse.hash: 100})
        assert stable["reason"].endswith("hold from this release")
        assert (await world.submit(worst, "judged", judge=judge, settings=RETRAINED)).refused

        await world.submit(old, "elsewhere", Terms())
        await world.order("unpin", "elsewhere")
        assert (await world.submit(worse, "elsewhere", judge=judge, settings=RETRAINED)).refused
