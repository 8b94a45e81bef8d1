"""Environments recorded through the wrapper, against the same play with no wrapper."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from peerloom.datavault.datasets.episodes import episodes_of
from peerloom.datavault.schema import Field, Stream, evolve
from peerloom.netflow.base.errors import UsageError
from peerloom.node import MicroNode
from peerloom.node.gym import record, stream_of
from peerloom.node.gym.spaces import leaves
from peerloom.node.models.slot import CallCounter
from tests.node.rig import SCHEMA, Rig
from tests.support.samples import new_studio


class Everything(gymnasium.Env):
    """Has every kind of space, and writes each observation over the last."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            {
                "grid": spaces.Box(-1, 1, (2, 3), np.float32),
                "hit points": spaces.Discrete(5, start=-2),
                "more": spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([3, 700], start=[1, 0])]),
                "said": spaces.Text(6, charset="aé字"),
                "shots": spaces.Sequence(spaces.Box(0, 1, (2,), np.float32)),
                "units": spaces.Sequence(spaces.Dict({"kind": spaces.Discrete(3), "at": spaces.Box(0, 1, (2,))})),
                "coins": spaces.Sequence(spaces.Dict({"worth": spaces.Discrete(3)}), stack=True),
            }
        )
        self.action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,), np.float64)])
        self._grid = np.zeros((2, 3), np.float32)

    def _observe(self):
        observation = self.observation_space.sample()
        self._grid[:] = observation["grid"]
        return observation | {"grid": self._grid}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self._observe(), {}

    def step(self, action):
        action[1][:] = 0
        end = self.np_random.integers(12)
        return self._observe(), self.np_random.normal(), end == 0, end == 1, {"level": end, "secret": 1}


class Diary(gymnasium.Wrapper):
    """Keeps a deep copy of all that happens below the recorder."""

    def __init__(self, env, episodes):
        super().__init__(env)
        self.episodes = episodes

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.now = SimpleNamespace(observations=[copy.deepcopy(observation)], actions=[], rewards=[], end="truncated")
        self.episodes.append(self.now)
        return observation, info

    def step(self, action):
        self.now.actions.append(copy.deepcopy(action))
        result = observation, reward, terminated, _, _ = self.env.step(action)
        self.now.observations.append(copy.deepcopy(observation))
        self.now.rewards.append(float(reward))
        self.now.end = "terminated" if terminated else "truncated"
        return result


def read_back(rig):
    [stream] = rig.schema.streams.values()
    return list(episodes_of(rig.batches(), stream))


def assert_exact(rig, env, diary):
    played = sorted((episode for episode in diary if episode.actions), key=lambda episode: episode.rewards)
    stored = sorted(read_back(rig), key=lambda episode: episode.columns["reward"].tolist())
    assert len(stored) == len(played) > 0
    for ours, theirs in zip(stored, played, strict=True):
        for leaf in leaves(env.observation_space, "observation"):
            seen = [leaf.pick(observation) for observation in theirs.observations]
            pairs = zip([*ours.columns[leaf.name], ours.final[leaf.name]], seen, strict=True)
            assert all(np.array_equal(*pair) for pair in pairs), leaf.name
        for leaf in leaves(env.action_space, "action"):
            assert np.array_equal(ours.columns[leaf.name], [leaf.pick(action) for action in theirs.actions])
        assert (ours.columns["reward"].tolist(), ours.end) == (theirs.rewards, theirs.end)
        assert ours.outcome == {"total_reward": sum(theirs.rewards), "steps": len(theirs.rewards)}


def play(env, steps):
    env.reset(seed=1)
    env.action_space.seed(1)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    env.close()


@pytest.mark.parametrize("name", ["CartPole-v1", "minigrid:MiniGrid-DoorKey-5x5-v0", "ale_py:ALE/MsPacman-v5", None])
def test_an_environment_reads_back_exactly(tmp_path, name):
    if name and ":" in name:
        pytest.importorskip(name.split(":")[0])
    env = Diary(gymnasium.make(name) if name else Everything(), diary := [])
    rig = Rig(tmp_path, evolve(None, {"play": stream_of(env)}))
    play(record(env, rig.capture()), 300)
    assert_exact(rig, env, diary)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_reads_back_exactly(tmp_path, mode):
    diary = []

    def make():  # Under SAME_STEP, Gymnasium itself loses a final observation that the reset writes over.
        return TransformObservation(Diary(Everything(), diary), copy.deepcopy, None)

    envs = SyncVectorEnv([make] * 3, autoreset_mode=mode, copy=False)
    rig = Rig(tmp_path, evolve(None, {"play": stream_of(envs)}))
    envs = record(envs, rig.capture())
    envs.reset(seed=1)
    envs.action_space.seed(1)
    for _ in range(60):
        ended = np.logical_or(*envs.step(envs.action_space.sample())[2:4])
        if mode == AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
    envs.close()
    assert_exact(rig, Everything(), diary)


def test_the_stream_chooses_what_is_kept_and_can_draw_on_info(tmp_path):
    level = Field("level", "uint8")
    rig = Rig(tmp_path, evolve(None, {"play": Stream("play", (Field("action.0", "uint8"), level), (level,))}))
    play(record(Everything(), rig.capture(), bot=True), 40)
    first = read_back(rig)[0]
    assert (list(first.columns), first.context.bot) == (["action.0", "level"], True)
    assert first.outcome["level"] == first.columns["level"][-1] < 2


def test_idle_repeats_are_told_apart_and_an_outcome_may_be_missing(tmp_path):
    stream = Stream("play", (Field("action.0", "uint8"),), (Field("level", "uint8"),), drop_repeats=True)
    rig = Rig(tmp_path, evolve(None, {"play": stream}))
    env = record(Everything(), rig.capture())
    env.reset(seed=1)
    for move in (1, 1, 2):
        assert not any(env.step((move, np.zeros(2)))[2:4])
    env.close()
    [episode] = read_back(rig)
    assert (episode.columns["action.0"].tolist(), episode.end, episode.outcome) == ([1, 2], "truncated", {})


class Counting(gymnasium.Env):
    """Shows how many steps it has taken. In its third, it raises or forgets its info."""

    observation_space = action_space = spaces.Discrete(99)

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.now = 0
        return 0, {"lives": 3}

    def step(self, action):
        self.now += 1
        if self.now == 3 and self.fault == "raise":
            raise RuntimeError
        return self.now, 0.0, self.now == 6, False, {} if self.now == 3 and self.fault else {"lives": 3}


def counting_rig(tmp_path):
    fields = tuple(Field(name, "uint8") for name in ("observation", "action", "lives"))
    return Rig(tmp_path, evolve(None, {"play": Stream("play", fields)}))


@pytest.mark.parametrize("fault", ["raise", "info"])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_after_an_error_only_true_pairs_are_stored(tmp_path, fault, mode):
    rig = counting_rig(tmp_path)
    env = record(
        SyncVectorEnv([lambda: Counting(fault)], autoreset_mode=mode) if mode else Counting(fault), rig.capture()
    )
    env.reset()
    for seen in range(6):
        with pytest.raises((RuntimeError, UsageError)) if seen == 2 else contextlib.nullcontext():
            env.step([seen] if mode else seen)
    env.close()
    stored = sorted(
        (each.columns["observation"].tolist(), each.columns["action"].tolist(), each.end) for each in read_back(rig)
    )
    assert stored == [([0, 1], [0, 1], "abandoned"), ([4, 5], [4, 5], "terminated")]


@pytest.mark.parametrize(("bot", "expected"), [(None, [0, 1, 1, 0, 1, 0]), (False, [0] * 6), (True, [1] * 6)])
def test_a_models_actions_are_marked_as_a_bots(tmp_path, bot, expected):
    rig = counting_rig(tmp_path)
    capture = rig.capture()
    node = SimpleNamespace(schema=capture.schema, episode=capture.episode, policy_calls=CallCounter())
    env = record(Counting(), node, bot=bot)
    env.reset()
    env.step(1)
    env.model_inputs(1)
    env.step(2)
    env.step(2)  # The model's action is held for a frame.
    env.step(3)
    node.policy_calls.count += 1
    env.step(4)
    env.step(5)
    [episode] = read_back(rig)
    assert [segment.context.bot for segment in episode.segments for _ in range(segment.rows)] == expected


def test_a_real_nodes_policy_marks_a_step_and_its_other_models_do_not(tmp_path):
    project = """
        streams.play.fields = { observation = "uint8", action = "uint8" }
        models.bot = { task = "imitation", stream = "play", inputs = ["observation"], target = "action" }
        models.odd = { task = "anomaly", stream = "play", inputs = ["observation"] }
    """
    with new_studio(tmp_path, project) as studio, MicroNode(studio.home / "network.json", tmp_path / "home") as node:
        episode = node.episode("play")
        with mock.patch.object(node, "episode", return_value=episode):
            env = record(Counting(), node)
            observation, _ = env.reset()
        for name, is_bot in (("odd", False), ("bot", True)):
            env.step(node.model(name, lambda observation: {"action": 1})(observation=observation)["action"])
            assert episode.bot == is_bot


def test_the_autoreset_mode_is_not_taken_from_shared_metadata(tmp_path):
    envs = SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.SAME_STEP)
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # As a second vector leaves it in Gymnasium 1.1.
    rig = counting_rig(tmp_path)
    envs = record(envs, rig.capture())
    observations, _ = envs.reset()
    for _ in range(12):
        observations, *_ = envs.step(observations)
    stored = [(each.columns["observation"].tolist(), each.final["observation"]) for each in read_back(rig)]
    assert stored == [([0, 1, 2, 3, 4, 5], 6)] * 2


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_ales_own_vector_is_recorded(tmp_path, mode):
    make = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    envs = make("breakout", 2, autoreset_mode=mode, max_num_frames_per_episode=80, num_threads=1)
    stream = stream_of(envs)
    rig = Rig(tmp_path, evolve(None, {"play": Stream("play", (*stream.fields, Field("lives", "uint8")))}))
    envs = record(envs, rig.capture())
    first, _ = envs.reset(seed=0)
    steps = 1
    while not (result := envs.step(np.array([1, 1])))[3].all():
        steps += 1
    episodes = read_back(rig)
    assert [(len(each), each.end) for each in episodes] == [(steps, "truncated")] * 2
    assert np.array_equal([each.columns["observation"][0] for each in episodes], first)
    assert np.array_equal([each.final["observation"] for each in episodes], result[4].get("final_obs", result[0]))


def test_mistakes_are_named(tmp_path):
    capture = Rig(tmp_path, SCHEMA).capture()
    with pytest.raises(UsageError, match="name the stream"):
        record(Everything(), capture)
    with pytest.raises(UsageError, match="peerloom init --gym"):
        record(Everything(), capture, "steps")
    nested = spaces.Sequence(spaces.Sequence(spaces.Discrete(2)))
    with pytest.raises(UsageError, match="observation is a Sequence space"):
        stream_of(SimpleNamespace(observation_space=nested, action_space=spaces.Discrete(2)))
