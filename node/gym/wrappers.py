"""Wrappers that record every step, and change nothing that the agent sees.

A declared field that no space supplies is taken from the step's `info`, and so is an outcome field at the last step.
What the stream does not declare is left out.

With `bot=None`, a step is a bot's if `model_inputs` or one of the node's policies was called since the step before.
After a step raises, nobody knows what the environment shows. The episode is abandoned, and a new one starts with the
next observation.
"""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat, overload

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from peerloom.netflow.base.errors import UsageError
from peerloom.node.gym.runs import EnvRecorder, FieldMapping, Recorder


class RecordEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`player` and `bot` may be changed between episodes."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        node: Recorder,
        stream: str | None = None,
        *,
        player: str | None = None,
        bot: bool | None = None,
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._plan = FieldMapping(node, stream, env.observation_space, env.action_space)
        self._run = EnvRecorder(self._plan)
        self._asks = self._plan.asks()

    def model_inputs(self, observation: Any) -> dict[str, Any]:
        """An observation by field, as a model trained on this stream takes it."""
        return self._plan.model_inputs(observation)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._run.stop()
        result = self.env.reset(seed=seed, options=options)
        self._run.start(result[0], self.player)
        self._asks = self._plan.asks()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        run, episode = self._run, self._run.episode
        asked = self._plan.asks() != self._asks
        if episode is not None:
            run.act(action, self.bot, asked)
        try:
            result = observation, reward, terminated, truncated, info = self.env.step(action)
            if episode is not None:
                run.step(episode, reward, info)
                run.put(run.observations, observation)
                if terminated or truncated:
                    run.end(episode, terminated, info)
            elif run.is_lost and not (terminated or truncated):
                run.start(observation, self.player)
        except BaseException:
            run.abandon()
            raise
        self._asks = self._plan.asks()  # Afterwards: the environment may call models of its own.
        return result

    def close(self) -> None:
        self._run.stop()
        super().close()


def _info_of(infos: Mapping[str, Any], index: int, names: Sequence[str]) -> dict[str, Any]:
    """A vector's `info` has an array for each key, and under "_key" a mask of the environments that gave it."""
    return {name: infos[name][index] for name in names if name in infos and infos.get(f"_{name}", {index: 1})[index]}


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Gymnasium 1.1 and ALE write the mode into metadata that a whole class shares, so the attribute comes first."""
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    return AutoresetMode(mode or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class RecordVectorEpisodes(VectorWrapper):
    """Each sub-environment records episodes of its own, under any autoreset mode."""

    def __init__(
        self,
        env: VectorEnv,
        node: Recorder,
        stream: str | None = None,
        *,
        player: str | None = None,
        bot: bool | None = None,
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._plan = FieldMapping(node, stream, env.single_observation_space, env.single_action_space)
        self._mode = _autoreset_mode(env)
        self._asks = self._plan.asks()
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise UsageError("a vector that steps only some of its environments at a time cannot be recorded")
        self._runs = [EnvRecorder(self._plan, index) for index in range(env.num_envs)]
        self._single = self._plan.places_of(self._plan.observations)
        self._informed = self._plan.from_info + [name for name, *_ in self._plan.outcomes]

    def model_inputs(self, observations: Any) -> dict[str, Any]:
        """Observations by field, as `model.batch` takes them."""
        return self._plan.model_inputs(observations)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", [True] * self.num_envs)
        runs = [run for run, is_reset in zip(self._runs, mask, strict=True) if is_reset]
        for run in runs:
            run.stop()
        observations, infos = self.env.reset(seed=seed, options=options)
        for run in runs:
            run.start(observations, self.player)
        self._asks = self._plan.asks()
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        asked = self._plan.asks() != self._asks
        for run in self._runs:
            if run.episode is not None:
                run.act(actions, self.bot, asked)
        try:
            result = self.env.step(actions)
            self._record(*result)
        except BaseException:
            for run in self._runs:
                run.abandon()
            raise
        self._asks = self._plan.asks()
        return result

    def _record(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: dict[str, Any]
    ) -> None:
        for index, run in enumerate(self._runs):
            ended = terminations[index] or truncations[index]
            restarted = ended and self._mode is AutoresetMode.SAME_STEP
            if (episode := run.episode) is None:
                # Under NEXT_STEP this step was the reset, and its action was ignored.
                if (run.is_lost or self._mode is AutoresetMode.NEXT_STEP) and (restarted or not ended):
                    run.start(observations, self.player)
                continue
            # ALE gives no final_info. Its info is already that of the new episode.
            given = infos.get("final_info") if restarted else infos
            info = None if given is None else _info_of(given, index, self._informed)
            run.step(episode, rewards[index], info)
            run.put(*((self._single, infos["final_obs"][index]) if restarted else (run.observations, observations)))
            if ended:
                run.end(episode, terminations[index], info or {})
            if restarted:
                run.start(observations, self.player)

    def close(self, **options: Any) -> None:
        for run in self._runs:
            run.stop()
        super().close(**options)


@overload
def record(
    env: VectorEnv, node: Recorder, stream: str | None = None, *, player: str | None = None, bot: bool | None = None
) -> RecordVectorEpisodes: ...
@overload
def record(
    env: gymnasium.Env[Any, Any],
    node: Recorder,
    stream: str | None = None,
    *,
    player: str | None = None,
    bot: bool | None = None,
) -> RecordEpisodes: ...
def record(
    env: Any, node: Recorder, stream: str | None = None, *, player: str | None = None, bot: bool | None = None
) -> Any:
    """Wrap an environment, or a vector of them. `stream` may be left out where the project has only one."""
    wrapper: Any = RecordVectorEpisodes if isinstance(env, VectorEnv) else RecordEpisodes
    return wrapper(env, node, stream, player=player, bot=bot)
