"""Wrappers for PettingZoo environments. Each agent records episodes of its own, and nothing that it sees changes.

A sample is what an agent observed, the action that it took, and all the reward that it got until its next turn. So in a
turn-based game a sample is recorded only at that next turn, or when the agent is done.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from peerloom.netflow.base.errors import UsageError
from peerloom.node.gym.runs import EnvRecorder, FieldMapping, RecordingNode
from peerloom.node.gym.spaces import ACTION_MASK, role_of, stream_name_of
from peerloom.node.models.slot import CallCounter

T = TypeVar("T")
ByAgent: TypeAlias = T | Mapping[Any, T]  # One value for all agents, or a value for some of them.


def _for_agent(setting: ByAgent[T], agent: Hashable) -> T | None:
    return setting.get(agent) if isinstance(setting, Mapping) else setting


class AgentRecorder:
    """Follows one agent from episode to episode."""

    def __init__(self, mapping: FieldMapping) -> None:
        self.mapping = mapping
        self.has_seen = False  # Whether the row holds the observation for its next action.
        self._recorder = EnvRecorder(mapping)
        self._has_acted = False  # Whether the row holds a sample that still collects reward.
        self._reward = 0.0
        self._mask: dict[str, Any] = {}

    @property
    def is_playing(self) -> bool:
        return self._recorder.episode is not None

    def see(self, observation: Any, info: Mapping[str, Any], player: str | None) -> None:
        self._complete(info)
        if self.is_playing:
            self._recorder.put(self._recorder.observations, observation)
        else:
            self._recorder.start(observation, player)
        # Unlike the rest of `info`, a mask belongs to the coming action.
        self._mask = {ACTION_MASK: np.array(info[ACTION_MASK])} if ACTION_MASK in info else {}
        self.has_seen = True

    def act(self, action: Any, bot: bool | None, asked: bool) -> None:
        self._recorder.act(action, bot, asked)
        self._has_acted, self.has_seen = True, False

    def earn(self, reward: float) -> None:
        self._reward += float(reward)

    def end(self, observation: Any, terminated: bool, info: Mapping[str, Any]) -> None:
        """With no observation, the last one stands as the final one. An agent that never acted stores nothing."""
        self._complete(info)
        if (episode := self._recorder.episode) is not None and self._recorder.steps:
            if observation is not None:
                self._recorder.put(self._recorder.observations, observation)
            self._recorder.end(episode, terminated, info)
        self._recorder.stop()
        self._reward, self.has_seen = 0.0, False

    def abandon(self) -> None:
        self._recorder.abandon()
        self._reward, self._has_acted, self.has_seen = 0.0, False, False

    def _complete(self, info: Mapping[str, Any]) -> None:
        if self._has_acted and (episode := self._recorder.episode) is not None:
            reward, self._reward, self._has_acted = self._reward, 0.0, False
            self._recorder.step(episode, reward, {**info, **self._mask})


class _RecordAgents:
    """What both kinds of wrapper share. `player` and `bot` may be changed between episodes."""

    env: Any

    def __init__(
        self,
        env: Any,
        node: RecordingNode,
        stream: ByAgent[str | None] = None,
        *,
        player: ByAgent[str | None] = None,
        bot: ByAgent[bool | None] = None,
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.player, self.bot = player, bot
        self._node, self._stream = node, stream
        self._policy_calls: CallCounter = getattr(node, "policy_calls", CallCounter())
        self._calls_seen = self._policy_calls.count
        self._asked: set[Hashable] = set()  # Agents for which `model_inputs` was called.
        self._recorders: dict[Hashable, AgentRecorder] = {}
        self._possible = list(getattr(env, "possible_agents", ()))
        self._check_agents()
        for agent in self._possible:
            self._recorder(agent)  # A stream that does not fit is refused before play.

    def model_inputs(self, agent: Hashable, observation: Any) -> dict[str, Any]:
        """An agent's observation by field, as a model trained on its stream takes it."""
        self._asked.add(agent)
        return self._recorder(agent).mapping.model_inputs(observation)

    def close(self) -> None:
        self._stop()
        self.env.close()

    def _check_agents(self) -> None:
        """A misspelt seat would pass a bot's play off as a person's."""
        for name, setting in (("stream", self._stream), ("player", self.player), ("bot", self.bot)):
            for agent in setting if isinstance(setting, Mapping) and self._possible else ():
                if agent not in self._possible:
                    raise UsageError(f"{name} names {agent!r}, and the agents are {self._possible}")

    def _recorder(self, agent: Hashable) -> AgentRecorder:
        if agent not in self._recorders:
            declared = [name for name in (stream_name_of(agent), role_of(agent)) if name in self._node.schema.streams]
            stream = _for_agent(self._stream, agent) or next(iter(declared), None)
            try:
                spaces = self.env.observation_space(agent), self.env.action_space(agent)
                self._recorders[agent] = AgentRecorder(FieldMapping(self._node, stream, *spaces))
            except UsageError as error:
                raise UsageError(f"agent {agent!r}: {error}") from error
        return self._recorders[agent]

    def _playing(self) -> list[tuple[Hashable, AgentRecorder]]:
        return [(agent, recorder) for agent, recorder in self._recorders.items() if recorder.is_playing]

    def _see(self, agent: Hashable, observation: Any, info: Mapping[str, Any]) -> None:
        self._recorder(agent).see(observation, info, _for_agent(self.player, agent))

    def _act(self, actions: Mapping[Any, Any]) -> None:
        """If a policy was called and `model_inputs` does not tell for whom, it may have been for any of these."""
        for_anyone = self._policy_calls.count != self._calls_seen and not self._asked
        for agent, action in actions.items():
            if (recorder := self._recorders.get(agent)) is not None and recorder.has_seen and action is not None:
                recorder.act(action, _for_agent(self.bot, agent), for_anyone or agent in self._asked)
        self._asked.difference_update(actions)

    def _end(self, agent: Hashable, observation: Any, terminated: bool, info: Mapping[str, Any]) -> None:
        self._recorders[agent].end(observation, terminated, info)
        self._asked.discard(agent)
        if agent not in self._possible:  # Some games make up new agents without end.
            del self._recorders[agent]

    def _stop(self) -> None:
        for agent in list(self._recorders):
            self._end(agent, None, False, {})

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Around a reset or a step. If that raises, nobody knows what the environment shows."""
        try:
            yield
        except BaseException:
            for recorder in self._recorders.values():
                recorder.abandon()
            raise
        self._calls_seen = self._policy_calls.count  # Afterwards: the environment may call models too.


class RecordParallelEpisodes(_RecordAgents, BaseParallelWrapper):  # type: ignore[misc]
    """For a game in which all agents act at once."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._stop()
        self._check_agents()
        with self._changing():
            result = observations, infos = self.env.reset(seed=seed, options=options)
            for agent in self.env.agents:
                if agent in observations:
                    self._see(agent, observations[agent], infos.get(agent, {}))
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        self._act(actions)
        with self._changing():
            result = observations, rewards, terminations, truncations, infos = self.env.step(actions)
            alive = {agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))}
            for agent, recorder in self._playing():
                recorder.earn(rewards.get(agent, 0))
                if agent not in alive:
                    self._end(agent, observations.get(agent), terminations.get(agent), infos.get(agent, {}))
            for agent, observation in observations.items():
                if agent in alive:
                    self._see(agent, observation, infos.get(agent, {}))
        return result


class RecordTurnEpisodes(_RecordAgents, BaseWrapper):  # type: ignore[misc]
    """For a game in which agents take turns, which PettingZoo calls an AEC environment."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._stop()
        self._check_agents()
        with self._changing():
            self.env.reset(seed=seed, options=options)

    def observe(self, agent: Hashable) -> Any:
        """An observation may be noisy, so the one that is recorded is the very one that the agent was given."""
        observation = self.env.observe(agent)
        if agent == self.env.agent_selection and not self._is_done(agent):
            self._see(agent, observation, self.env.infos.get(agent, {}))
        return observation

    def step(self, action: Any) -> None:
        env, agent = self.env, self.env.agent_selection
        if not self._is_done(agent):
            if not self._recorder(agent).has_seen:
                self.observe(agent)
            self._act({agent: action})
        with self._changing():
            env.step(action)
            playing = dict(self._playing())
            for each, reward in env.rewards.items():
                if reward and (each in playing or not self._is_done(each)):
                    self._recorder(each).earn(reward)
            # At once, since many games leave their loop without giving each agent its last step.
            for each in playing:
                if self._is_done(each):
                    observation = env.observe(each) if each in env.agents else None
                    self._end(each, observation, env.terminations.get(each), env.infos.get(each, {}))

    def _is_done(self, agent: Hashable) -> bool:
        return bool(self.env.terminations.get(agent, True) or self.env.truncations.get(agent))


def record_agents(env: Any, node: RecordingNode, stream: ByAgent[str | None], **seats: Any) -> Any:
    if not isinstance(env, AECEnv | ParallelEnv):
        raise UsageError(f"record takes a Gymnasium or PettingZoo environment, not {type(env).__name__}")
    return (RecordTurnEpisodes if isinstance(env, AECEnv) else RecordParallelEpisodes)(env, node, stream, **seats)
