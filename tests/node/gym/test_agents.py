"""PettingZoo environments recorded through the wrappers, against what a plain game loop saw."""

import copy
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pettingzoo
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import parallel_to_aec

from peerloom.datavault.datasets.episodes import episodes_of
from peerloom.datavault.schema import evolve
from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli import cli
from peerloom.node.gym import record, streams_of
from peerloom.node.gym.spaces import leaves
from peerloom.node.studio.project import read_project
from tests.node.rig import Rig


class Arena(pettingzoo.ParallelEnv):
    """Two roles with different spaces. Agents join and die, masks are in `info`, and arrays are written over."""

    def __init__(self):
        self.metadata, self.render_mode = {"name": "arena"}, None
        self.possible_agents = ["archer_0", "archer_1", "knight_0", "knight_1"]
        self.rng = np.random.default_rng(0)
        sizes = {agent: 2 + agent.startswith("knight") for agent in self.possible_agents}
        self._spaces = {agent: (spaces.Box(0, 1, (n,), float), spaces.Discrete(n)) for agent, n in sizes.items()}
        self._arrays = {agent: (np.zeros(n), np.zeros(n, np.int8)) for agent, n in sizes.items()}

    def observation_space(self, agent):
        return self._spaces[agent][0]

    def action_space(self, agent):
        return self._spaces[agent][1]

    def _look(self):
        for seen, mask in self._arrays.values():
            seen[:] = self.rng.random(len(seen))
            mask[:] = seen == seen.max()
        infos = {agent: {"action_mask": self._arrays[agent][1]} for agent in self.agents}
        return {agent: self._arrays[agent][0] for agent in self.agents}, infos

    def reset(self, seed=None, options=None):
        self.agents, self._steps = self.possible_agents[:3], 0
        return self._look()

    def step(self, actions):
        self._steps += 1
        rewards = {agent: self.rng.normal() for agent in self.agents}
        if self._steps == 2:
            self.agents, rewards["knight_1"] = [*self.agents, "knight_1"], 0.0
        dead = {agent: (agent, self._steps) == ("archer_1", 4) for agent in self.agents}
        late = dict.fromkeys(self.agents, self._steps == 7)
        observations, infos = self._look()
        self.agents = [agent for agent in self.agents if not (dead[agent] or late[agent])]
        return observations, rewards, dead, late, infos


def rig_for(tmp_path, env):
    return Rig(tmp_path, evolve(None, {stream.name: stream for stream in streams_of(env)}))


def stored(rig):
    batches = list(rig.batches())
    return [
        episode
        for name, stream in rig.schema.streams.items()
        for episode in episodes_of([batch for batch in batches if batch.stream.name == name], stream)
    ]


def choose(env, agent, observation, info=None):
    mask = observation.get("action_mask") if isinstance(observation, dict) else (info or {}).get("action_mask")
    return env.action_space(agent).sample(*([] if mask is None else [mask.astype(np.int8)]))


def new_diary():
    return defaultdict(lambda: SimpleNamespace(observations=[], actions=[], rewards=[], end=None))


def play_turns(env, seed):
    diary = new_diary()
    env.reset(seed=seed)
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, info = env.last()
        page = diary[agent]
        page.observations.append(copy.deepcopy(observation))
        page.rewards.append(reward)
        page.end = "terminated" if terminated else "truncated"
        page.actions += [] if terminated or truncated else [choose(env, agent, observation, info)]
        env.step(None if terminated or truncated else page.actions[-1])
    for page in diary.values():
        page.rewards[:2] = [sum(page.rewards[:2])]
    return diary


def play_at_once(env, seed):
    diary, (observations, infos) = new_diary(), env.reset(seed=seed)
    while True:
        for agent, observation in observations.items():
            diary[agent].observations.append(copy.deepcopy(observation))
        if not env.agents:
            return diary
        actions = {agent: choose(env, agent, observations[agent], infos[agent]) for agent in env.agents}
        observations, rewards, terminations, _, infos = env.step(actions)
        for agent, action in actions.items():
            diary[agent].actions.append(action)
            diary[agent].rewards.append(rewards[agent])
            diary[agent].end = "terminated" if terminations[agent] else "truncated"


GAMES = {
    "tictactoe": lambda: pettingzoo.make("aec", "classic/tictactoe-v3"),
    "rps": lambda: pettingzoo.make("parallel", "classic/rps-v2"),
    "arena": Arena,
    "arena in turns": lambda: parallel_to_aec(Arena()),
    "zombies": lambda: pettingzoo.make("aec", "butterfly/knights_archers_zombies-v11", max_cycles=30),
}


@pytest.mark.parametrize("game", GAMES)
def test_each_agent_reads_back_exactly(tmp_path, game):
    rig = rig_for(tmp_path, env := GAMES[game]())
    env = record(env, rig.capture())
    play = play_turns if isinstance(env, pettingzoo.AECEnv) else play_at_once
    played = [each for seed in range(3) for each in play(env, seed).items()]
    episodes = stored(rig)
    assert len(episodes) == len(played)

    def is_same(episode, agent, page):
        return (
            (episode.columns["action"].tolist(), episode.end) == (page.actions, page.end)
            and episode.columns["reward"].tolist() == pytest.approx(page.rewards)
            and episode.outcome == pytest.approx({"total_reward": sum(page.rewards), "steps": len(page.actions)})
            and all(
                np.array_equal(
                    [*episode.columns[leaf.name], episode.final[leaf.name]], [*map(leaf.pick, page.observations)]
                )
                for leaf in leaves(env.observation_space(agent), "observation")
                if leaf.name != "observation.action_mask"  # Tic-tac-toe's final one depends on whose turn it is.
            )
        )

    for agent, page in played:
        assert any(is_same(episode, agent, page) for episode in episodes), agent
    if "arena" in game:
        assert all(np.array_equal(each.columns["action_mask"].argmax(1), each.columns["action"]) for each in episodes)


def test_a_loss_on_the_others_turn_is_stored_though_the_loop_stops_there(tmp_path):
    rig = rig_for(tmp_path, env := GAMES["tictactoe"]())
    env = record(env, rig.capture(), bot={"player_2": True})
    env.reset()
    for square in (0, 3, 1, 4, 2):  # With no call of `last` either.
        env.step(square)
    found = {episode.context.bot: episode.columns["reward"].tolist() for episode in stored(rig)}
    assert found == {False: [0, 0, 1], True: [0, -1]}


def test_a_seat_is_a_bots_if_a_model_was_asked_for_it(tmp_path):
    rig = rig_for(tmp_path, env := GAMES["rps"]())
    env = record(env, rig.capture())
    observations, _ = env.reset()
    for _ in range(3):
        assert list(env.model_inputs("player_1", observations["player_1"])) == ["observation"]
        observations, *_ = env.step({"player_0": 0, "player_1": 1})
    env.close()
    found = [(episode.columns["action"].tolist(), episode.context.bot, episode.end) for episode in stored(rig)]
    assert sorted(found) == [([0] * 3, False, "truncated"), ([1] * 3, True, "truncated")]


def test_a_step_that_raises_abandons_the_episodes_and_play_goes_on(tmp_path):
    rig = rig_for(tmp_path, env := GAMES["tictactoe"]())
    env = record(env, rig.capture())
    env.reset()
    for square in (0, 3, 1, 4):
        env.step(square)
    with mock.patch.object(env.unwrapped, "step", side_effect=KeyError), pytest.raises(KeyError):
        env.step(2)
    env.step(2)
    found = [(episode.columns["action"].tolist(), episode.end) for episode in stored(rig)]
    assert sorted(found) == [([0, 1], "abandoned"), ([2], "terminated"), ([3], "abandoned")]


def test_a_misspelt_seat_or_a_stream_that_does_not_fit_is_refused(tmp_path):
    node = rig_for(tmp_path, Arena()).capture()
    with pytest.raises(UsageError, match="bot names 'archer1'"):
        record(Arena(), node, bot={"archer1": True})
    with pytest.raises(UsageError, match=r"agent 'knight_0'.*observation"):
        record(Arena(), node, "archer")


@pytest.mark.filterwarnings("ignore")
def test_the_wrappers_pass_pettingzoos_own_checks(tmp_path):
    for check, game in ((api_test, "tictactoe"), (parallel_api_test, "rps")):
        rig = rig_for(tmp_path / game, env := GAMES[game]())
        check(record(env, rig.capture()), num_cycles=20)
        assert stored(rig)


def init(tmp_path, name):
    result = CliRunner().invoke(cli, ["init", "--gym", name, "--output", str(tmp_path / "peerloom.toml")])
    assert result.exit_code == 0, result.output
    return read_project(tmp_path / "peerloom.toml")


def test_init_drafts_a_stream_and_a_model_for_each_role(tmp_path, monkeypatch):
    (tmp_path / "my_arena.py").write_text(f"from {__name__} import Arena as parallel_env")
    monkeypatch.syspath_prepend(tmp_path)
    project = init(tmp_path, "my_arena")
    assert list(project.streams.values()) == streams_of(Arena())
    assert {name: (model.stream, model.target) for name, model in project.models.items()} == {
        "bot_archer": ("archer", "action"),
        "bot_knight": ("knight", "action"),
    }


def test_the_manuals_example_works(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "games.md").read_text().split("## PettingZoo")[1]
    project = init(tmp_path, re.search(r"--gym (\S+)`", page)[1])
    rig = Rig(tmp_path / "home", evolve(None, project.streams))
    names = {"record": record, "pettingzoo": pettingzoo, "node": rig.capture()}
    names["choose"] = lambda agent, observation: choose(names["env"], agent, observation)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    episodes = stored(rig)
    assert sorted(episode.context.bot for episode in episodes) == [False, True]
    assert sum(episode.outcome["total_reward"] for episode in episodes) == 0
