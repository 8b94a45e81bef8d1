"""Wrappers that record every step, and change nothing that the agent sees.

A declared field that no space supplies is taken from the step's `info`, and so is an outcome field at the last step.
What the stream does not declare is left out.
"""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat, overload

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from peerloom.node.gym.runs import Plan, Recorder, Run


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
        self._plan = Plan(node, stream, env.observation_space, env.action_space)
        self._run = Run(self._plan)

    def model_inputs(self, observation: Any) -> dict[str, Any]:
        """An observation by field, as a model trained on this stream takes it."""
        return self._plan.model_inputs(observation)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self._run.start(result[0], self.player, self.bot)
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        run = self._run
        episode = run.episode
        if episode is None:
            return self.env.step(action)
        run.put(run.actions, action)
        result = observation, reward, terminated, truncated, info = self.env.step(action)
        run.step(episode, reward, info)
        run.put(run.observations, observation)
        if terminated or truncated:
            run.end(episode, terminated, info)
        return result

    def close(self) -> None:
        self._run.stop()
        super().close()


def _info_of(infos: Mapping[str, Any], index: int, names: Sequence[str]) -> dict[str, Any]:
    """A vector's `info` has an array for each key, and under "_key" a mask of the environments that gave it."""
    return {name: infos[name][index] for name in names if name in infos and infos.get(f"_{name}", {index: 1})[index]}


class RecordVectorEpisodes(VectorWrapper):
    """Each sub-environment records episodes of its own, under any autoreset mode."""

    def __init__(
        self, env: VectorEnv, node: Recorder, stream: str | None = None, *, player: str | None = None, bot: bool = False
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._plan = Plan(node, stream, env.single_observation_space, env.single_action_space)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._runs = [Run(self._plan, index) for index in range(env.num_envs)]
        self._single = self._plan.places_of(self._plan.observations)
        self._informed = self._plan.from_info + [name for name, *_ in self._plan.outcomes]

    def model_inputs(self, observations: Any) -> dict[str, Any]:
        """Observations by field, as `model.batch` takes them."""
        return self._plan.model_inputs(observations)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", [True] * self.num_envs)
        observations, infos = self.env.reset(seed=seed, options=options)
        for run, is_reset in zip(self._runs, mask, strict=True):
            if is_reset:
                run.start(observations, self.player, self.bot)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        for run in self._runs:
            if run.episode is not None:
                run.put(run.actions, actions)
        result = observations, rewards, terminations, truncations, infos = self.env.step(actions)
        for index, run in enumerate(self._runs):
            if (episode := run.episode) is None:
                if self._mode is AutoresetMode.NEXT_STEP:  # This step was the reset, and its action was ignored.
                    run.start(observations, self.player, self.bot)
                continue
            ended = terminations[index] or truncations[index]
            restarted = ended and self._mode is AutoresetMode.SAME_STEP
            info = _info_of(infos["final_info"] if restarted else infos, index, self._informed)
            run.step(episode, rewards[index], info)
            run.put(*((self._single, infos["final_obs"][index]) if restarted else (run.observations, observations)))
            if ended:
                run.end(episode, terminations[index], info)
            if restarted:
                run.start(observations, self.player, self.bot)
        return result

    def close(self, **options: Any) -> None:
        for run in self._runs:
            run.stop()
        super().close(**options)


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
