"""Wrappers that record every step, and change nothing that the agent sees.

A declared field that no space supplies is taken from the step's `info`, and so is an outcome field at the last step.
What the stream does not declare is left out.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsFloat, overload

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from peerloom.datavault.schema import Schema, Stream
from peerloom.netflow.errors import UsageError
from peerloom.node.capture import Episode
from peerloom.node.gym.spaces import ACTION, OBSERVATION, REWARD, STEPS, TOTAL_REWARD, Leaf, field_of, leaves

Values = dict[str, Any]


class Recorder(Protocol):
    """A MicroNode."""

    @property
    def schema(self) -> Schema: ...
    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode: ...


def _copies(parts: Sequence[Leaf], value: Any, index: int | None = None) -> Values:
    """An environment may write its next observation, or clip an action, in the same array."""
    values = {}
    for leaf in parts:
        part = leaf.pick(value) if leaf.path else value
        if index is not None:
            part = part[index]
        values[leaf.name] = part.copy() if type(part) is np.ndarray else part
    return values


class _Plan:
    """Where each of a stream's fields comes from."""

    def __init__(self, node: Recorder, name: str | None, observations: Space[Any], actions: Space[Any]) -> None:
        if name is None and len(node.schema.streams) != 1:
            raise UsageError(f"name the stream to record into, one of: {', '.join(node.schema.streams)}")
        self.node = node
        self.stream: Stream = node.schema.stream(name or next(iter(node.schema.streams)))
        declared = {field.name: field for field in self.stream.fields}
        self.observations = [leaf for leaf in leaves(observations, OBSERVATION) if leaf.name in declared]
        self.actions = [leaf for leaf in leaves(actions, ACTION) if leaf.name in declared]
        supplied = {leaf.name for leaf in self.observations + self.actions}
        if not supplied:
            raise UsageError(
                f"stream {self.stream.name!r} declares none of this environment's observations or actions; "
                "`peerloom init --gym ID` writes a project file that does"
            )
        for leaf in self.observations + self.actions:
            if (ours := field_of(leaf)).shape != (theirs := declared[leaf.name]).shape:
                raise UsageError(f"field {leaf.name!r} is {theirs.describe()}, and the space gives {ours.describe()}")
        self.has_reward = REWARD in declared
        self.from_info = [name for name in declared if name not in supplied and name != REWARD]
        self.outcomes = [field.name for field in self.stream.outcome]


class _Run:
    """One episode of one environment."""

    def __init__(self, plan: _Plan, observation: Values, player: str | None, bot: bool) -> None:
        self._plan = plan
        self._episode = plan.node.episode(plan.stream.name, player, bot)
        self._observation = observation
        self._steps = 0
        self._total = 0.0

    def step(self, sample: Values, reward: SupportsFloat, info: Mapping[str, Any], observation: Values) -> None:
        """`sample` starts as the action."""
        plan = self._plan
        sample |= self._observation
        if plan.has_reward:
            sample[REWARD] = reward
        for name in plan.from_info:
            if name in info:
                sample[name] = info[name]
        self._observation = observation
        self._episode.record(**sample)
        self._steps += 1
        self._total += float(reward)

    def end(self, terminated: bool, info: Mapping[str, Any]) -> None:
        known = {**info, TOTAL_REWARD: self._total, STEPS: self._steps}
        self._episode.outcome(**{name: known[name] for name in self._plan.outcomes if name in known})
        self._episode.end(truncated=not terminated, final=self._observation)

    def stop(self) -> None:
        """The environment was reset or closed in mid-episode. If no step was taken, nothing is stored."""
        if self._steps:
            self.end(False, {})


class RecordEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`player` and `bot` may be changed between episodes."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        node: Recorder,
        stream: str | None = None,
        *,
        player: str | None = None,
        bot: bool = False,
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._plan = _Plan(node, stream, env.observation_space, env.action_space)
        self._run: _Run | None = None

    def model_inputs(self, observation: Any) -> Values:
        """An observation by field, as a model trained on this stream takes it."""
        return {leaf.name: leaf.pick(observation) for leaf in self._plan.observations}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._stop()
        observation, info = self.env.reset(seed=seed, options=options)
        self._run = _Run(self._plan, _copies(self._plan.observations, observation), self.player, self.bot)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        run, plan = self._run, self._plan
        if run is None:
            return self.env.step(action)
        sample = _copies(plan.actions, action)
        result = observation, reward, terminated, truncated, info = self.env.step(action)
        run.step(sample, reward, info, _copies(plan.observations, observation))
        if terminated or truncated:
            self._run = None
            run.end(terminated, info)
        return result

    def close(self) -> None:
        self._stop()
        super().close()

    def _stop(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.stop()


def _info_of(infos: Mapping[str, Any], index: int, names: Sequence[str]) -> Values:
    """A vector's `info` has an array for each key, and under "_key" a mask of the environments that gave it."""
    return {name: infos[name][index] for name in names if name in infos and infos.get(f"_{name}", {index: 1})[index]}


class RecordVectorEpisodes(VectorWrapper):
    """Each sub-environment records episodes of its own, under any autoreset mode."""

    def __init__(
        self, env: VectorEnv, node: Recorder, stream: str | None = None, *, player: str | None = None, bot: bool = False
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._plan = _Plan(node, stream, env.single_observation_space, env.single_action_space)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._runs: list[_Run | None] = [None] * env.num_envs

    def model_inputs(self, observations: Any) -> Values:
        """Observations by field, as `model.batch` takes them."""
        return {leaf.name: leaf.pick(observations) for leaf in self._plan.observations}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = np.array((options or {}).get("reset_mask", [True] * self.num_envs))
        observations, infos = self.env.reset(seed=seed, options=options)
        for index in np.flatnonzero(mask).tolist():
            self._start(index, observations)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        plan = self._plan
        samples = [_copies(plan.actions, actions, index) for index in range(self.num_envs)]
        result = observations, rewards, terminations, truncations, infos = self.env.step(actions)
        for index, run in enumerate(self._runs):
            if run is None:
                if self._mode == AutoresetMode.NEXT_STEP:  # This step was the reset, and its action was ignored.
                    self._start(index, observations)
                continue
            ended = terminations[index] or truncations[index]
            restarted = ended and self._mode == AutoresetMode.SAME_STEP
            info = _info_of(infos["final_info"] if restarted else infos, index, plan.from_info + plan.outcomes)
            seen = (infos["final_obs"][index], None) if restarted else (observations, index)
            run.step(samples[index], rewards[index], info, _copies(plan.observations, *seen))
            if ended:
                self._runs[index] = None
                run.end(terminations[index], info)
            if restarted:
                self._start(index, observations)
        return result

    def close(self, **options: Any) -> None:
        for index in range(self.num_envs):
            self._stop(index)
        super().close(**options)

    def _start(self, index: int, observations: Any) -> None:
        self._stop(index)
        self._runs[index] = _Run(
            self._plan, _copies(self._plan.observations, observations, index), self.player, self.bot
        )

    def _stop(self, index: int) -> None:
        run, self._runs[index] = self._runs[index], None
        if run is not None:
            run.stop()


@overload
def record(
    env: VectorEnv, node: Recorder, stream: str | None = None, *, player: str | None = None, bot: bool = False
) -> RecordVectorEpisodes: ...
@overload
def record(
    env: gymnasium.Env[Any, Any],
    node: Recorder,
    stream: str | None = None,
    *,
    player: str | None = None,
    bot: bool = False,
) -> RecordEpisodes: ...
def record(env: Any, node: Recorder, stream: str | None = None, *, player: str | None = None, bot: bool = False) -> Any:
    """Wrap an environment, or a vector of them. `stream` may be left out where the project has only one."""
    wrapper: Any = RecordVectorEpisodes if isinstance(env, VectorEnv) else RecordEpisodes
    return wrapper(env, node, stream, player=player, bot=bot)
