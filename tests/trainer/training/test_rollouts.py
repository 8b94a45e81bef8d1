"""From recorded samples to the steps that reinforcement learns from: endings, V-trace, and the screen on rewards."""

import itertools
import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.batch import Batch, Context, Segment
from peerloom.datavault.schema import RowCodec
from peerloom.datavault.schema.declaration import parse_streams
from peerloom.node.releases.model_checks import parse_models
from peerloom.trainer.data.examples import OFFSET, Examples
from peerloom.trainer.tasks.reinforcement.ppo import LAMBDA, v_trace
from peerloom.trainer.tasks.reinforcement.rewards import RewardScreen
from peerloom.trainer.tasks.reinforcement.rollouts import RolloutReader, joined_rollouts

PROJECT = """
name = "steps"
[streams.play.fields]
seen = {{ dtype = "float32" }}
move = {{ dtype = "uint8", classes = 3 }}
reward = {{ dtype = "float64" }}
[streams.play.outcome]
score = {{ dtype = "float32" }}
[models.bot]
task = "reinforcement"
stream = "play"
inputs = ["seen"]
target = "move"
{}
"""
PLAYED = Context(versions={"bot": "a"})


class Game:
    """At step n, it sees n + 1, moves (n + 1) % 3, and earns `rewards[n]`."""

    def __init__(self, keys='reward = "reward"', rewards=None):
        project = tomllib.loads(PROJECT.format(keys))
        self.stream = parse_streams(project["streams"])["play"]
        spec = parse_models(project["models"], {"play": self.stream})["bot"]
        self.reader = RolloutReader("bot", Examples(spec, self.stream))
        self.rewards = np.arange(100.0) + 10 if rewards is None else np.array(rewards, float)

    def read(self, start, stop, end=None, *, final=None, score=None, context=PLAYED, source=1):
        steps = np.arange(start, stop)
        columns = {"seen": steps + np.float32(1), "move": (steps + 1) % 3, "reward": self.rewards[steps]}
        final = RowCodec(self.stream.fields).pack_some({} if final is None else {"seen": final})
        outcome = RowCodec(self.stream.outcome).pack_some({} if score is None else {"score": score})
        segment = Segment(bytes(16), start, stop - start, context, end, final, outcome)
        return self.reader.read(Batch(self.stream, 1, columns, [segment]), source)


def learned(rollout, *columns):
    return [rollout.rows[name][rollout.steps["learns"]].tolist() for name in columns]


@given(st.lists(st.integers(0, 9), max_size=5), st.sampled_from(["terminated", "truncated"]))
def test_each_step_is_learned_once_and_alike_however_shards_cut_its_episode(cuts, end):
    game = Game('reward = "reward"\nhistory = 3\nprevious_action = true')
    whole = game.read(0, 9, end, final=10)
    *earlier, last = itertools.pairwise([0, *sorted(cuts), 9])
    parts = [*(game.read(*span) for span in earlier), game.read(*last, end, final=10)]
    cut = joined_rollouts([each for each in parts if each])
    columns = OFFSET, "seen", "previous_move", "move"
    assert learned(cut, *columns) == learned(whole, *columns)
    assert learned(cut, "seen")[0][:3] == [[1, 1, 1], [1, 1, 2], [1, 2, 3]]
    assert learned(cut, "previous_move")[0][:3] == [[0, 0, 0], [0, 0, 1], [0, 1, 2]]
    assert cut.steps["reward"][cut.steps["learns"]].tolist() == list(range(10, 19))
    assert [episode.total_reward for episode in cut.finished] == [sum(range(10, 19))]
    assert not len(game.reader.sources())


@pytest.mark.parametrize(
    ("ending", "steps", "last_target"),
    [
        ({"end": "terminated", "final": 7}, 3, 12),
        ({"end": "truncated", "final": 7}, 3, 12 + 0.5 * 7),
        ({"end": "truncated"}, 2, 11 + 0.5 * 3),
        ({"end": "abandoned"}, 2, 11 + 0.5 * 3),
        ({}, 2, 11 + 0.5 * 3),
    ],
)
def test_only_termination_ends_a_return(ending, steps, last_target):
    rollout = Game().read(0, 3, **ending)
    _, targets = v_trace(rollout, rollout.steps["reward"], rollout.rows["seen"], np.ones(len(rollout.rows)), 0.5)
    assert rollout.steps["learns"].sum() == steps
    assert targets[steps - 1] == pytest.approx(last_target)


def test_an_outcome_is_the_last_step_s_reward_even_if_it_comes_in_a_later_shard():
    game = Game('reward = "score"')
    rollout = joined_rollouts([game.read(0, 3), game.read(3, 3, "truncated", score=5)])
    assert rollout.steps["reward"][rollout.steps["learns"]].tolist() == [0, 0, 5]
    assert not game.read(0, 3, "terminated").finished  # With no score, it is not taken for 0.


def test_a_gap_is_never_bridged_and_play_without_the_model_is_ignored():
    game = Game()
    rollout = joined_rollouts([game.read(0, 3), game.read(5, 8, "terminated")])
    assert learned(rollout, OFFSET) == [[0, 1, 5, 6, 7]]
    assert not rollout.finished
    assert game.read(0, 3, context=Context(versions={"other": "a"})) is None
    assert not game.read(0, 3, context=Context(fallback=("bot",))).steps["version"].any()


def test_v_trace_follows_its_definition():
    rng, rollout = np.random.default_rng(0), Game().read(0, 7)
    rewards, values, ratios = rng.normal(size=7), rng.normal(size=7), rng.lognormal(size=7)
    clipped = np.minimum(ratios, 1)
    errors = clipped[:6] * (rewards[:6] + 0.9 * values[1:] - values[:6])
    # The paper's c is λ·ρ. The ratio of each step then enters the products once, through its own error or its trace.
    wanted = [
        values[s] + sum((0.9 * LAMBDA) ** (t - s) * clipped[s:t].prod() * errors[t] for t in range(s, 6))
        for s in range(6)
    ]
    assert v_trace(rollout, rewards, values, ratios, 0.9)[1][:6] == pytest.approx(wanted)


def shard(rewards):
    return Game(rewards=rewards).read(0, len(rewards), "terminated")


def screened(rewards, *, trusted_peak=None):
    """What is left of a device's rewards, if it sends one shard in four and the others earn 1 now and then."""
    screen = RewardScreen(0.9)
    for each in (rewards, *[[0, 0, 0, 0, 1] * 8] * 3) * 3:
        screen.observe(shard(each), trusted=False)
    if trusted_peak:
        screen.observe(shard([trusted_peak]), trusted=True)
    assert 1 < screen.scale < 3
    return rollout.steps["reward"].tolist() if screen.admit(rollout := shard(rewards)) else None


def test_absurd_rewards_are_refused_and_a_jackpot_keeps_its_sign():
    assert screened([0, 1e6] * 20) is None
    assert screened([-1e300, 1e300] * 20) is None
    assert screened([5] * 40) is None
    assert screened([0, 1, -1e6]) == [0, 1, -1]
    assert screened([0, 1, 1, 3]) == [0, 1, 1, 3]
    assert screened([0, 1, 500], trusted_peak=400) == [0, 1, 500]
