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
from peerloom.node.gym.runs import EnvRecorder, FieldMapping, RecordingNode


class RecordEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`player` and `bot` may be changed between episodes."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        node: RecordingNode,
        stream: str | None = None,
        *,
        player: str | None = None,
        bot: bool | None = None,
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._mapping = FieldMapping(node, stream, env.observation_space, env.action_space)
        self._recorder = EnvRecorder(self._mapping)

    def model_inputs(self, observation: Any) -> dict[str, Any]:
        """An observation by field, as a model trained on this stream takes it."""
        return self._mapping.model_inputs(observation)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._recorder.stop()
        result = self.env.reset(seed=seed, options=options)
        self._recorder.start(result[0], self.player)
        self._mapping.calls_seen = self._mapping.policy_calls.count
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        recorder, episode = self._recorder, self._recorder.episode
        asked = self._mapping.policy_calls.count != self._mapping.calls_seen
        if episode is not None:
            recorder.act(action, self.bot, asked)
        try:
            result = observation, reward, terminated, truncated, info = self.env.step(action)
            if episode is not None:
                recorder.step(episode, reward, info)
                recorder.put(recorder.observations, observation)
                if terminated or truncated:
                    recorder.end(episode, terminated, info)
            elif recorder.is_lost and not (terminated or truncated):
                recorder.start(observation, self.player)
        except BaseException:
            recorder.abandon()
            raise
        self._mapping.calls_seen = self._mapping.policy_calls.count  # Afterwards: the environment may call models too.
        return result

    def close(self) -> None:
        self._recorder.stop()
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
        node: RecordingNode,
        stream: str | None = None,
        *,
        player: str | None = None,
        bot: bool | None = None,
    ) -> None:
        super().__init__(env)
        self.player, self.bot = player, bot
        self._mapping = FieldMapping(node, stream, env.single_observation_space, env.single_action_space)
        self._mode = _autoreset_mode(env)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise UsageError("a vector that steps only some of its environments at a time cannot be recorded")
        self._recorders = [EnvRecorder(self._mapping, index) for index in range(env.num_envs)]
        self._single = self._mapping.places_of(self._mapping.observations)
        self._informed = self._mapping.from_info + [name for name, *_ in self._mapping.outcomes]

    def model_inputs(self, observations: Any) -> dict[str, Any]:
        """Observations by field, as `model.batch` takes them."""
        return self._mapping.model_inputs(observations)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", [True] * self.num_envs)
        recorders = [recorder for recorder, is_reset in zip(self._recorders, mask, strict=True) if is_reset]
        for recorder in recorders:
            recorder.stop()
        observations, infos = self.env.reset(seed=seed, options=options)
        for recorder in recorders:
            recorder.start(observations, self.player)
        self._mapping.calls_seen = self._mapping.policy_calls.count
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        asked = self._mapping.policy_calls.count != self._mapping.calls_seen
        for recorder in self._recorders:
            if recorder.episode is not None:
                recorder.act(actions, self.bot, asked)
        try:
            result = self.env.step(actions)
            self._record(*result)
        except BaseException:
            for recorder in self._recorders:
                recorder.abandon()
            raise
        self._mapping.calls_seen = self._mapping.policy_calls.count
        return result

    def _record(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: dict[str, Any]
    ) -> None:
        for index, recorder in enumerate(self._recorders):
            ended = terminations[index] or truncations[index]
            restarted = ended and self._mode is AutoresetMode.SAME_STEP
            if (episode := recorder.episode) is None:
                # Under NEXT_STEP this step was the reset, and its action was ignored.
                if (recorder.is_lost or self._mode is AutoresetMode.NEXT_STEP) and (restarted or not ended):
                    recorder.start(observations, self.player)
                continue
            # ALE gives no final_info. Its info is already that of the new episode.
            given = infos.get("final_info") if restarted else infos
            info = None if given is None else _info_of(given, index, self._informed)
            recorder.step(episode, rewards[index], info)
            recorder.put(
                *((self._single, infos["final_obs"][index]) if restarted else (recorder.observations, observations))
            )
            if ended:
                recorder.end(episode, terminations[index], info or {})
            if restarted:
                recorder.start(observations, self.player)

    def close(self, **options: Any) -> None:
        for recorder in self._recorders:
            recorder.stop()
        super().close(**options)


@overload
def record(
    env: VectorEnv,
    node: RecordingNode,
    stream: str | None = None,
    *,
    player: str | None = None,
    bot: bool | None = None,
) -> RecordVectorEpisodes: ...
@overload
def record(
    env: gymnasium.Env[Any, Any],
    node: RecordingNode,
    stream: str | None = None,
    *,
    player: str | None = None,
    bot: bool | None = None,
) -> RecordEpisodes: ...
@overload
def record(
    env: object,
    node: RecordingNode,
    stream: str | Mapping[Any, str] | None = None,
    *,
    player: str | Mapping[Any, str] | None = None,
    bot: bool | Mapping[Any, bool] | None = None,
) -> Any: ...
def record(env: Any, node: RecordingNode, stream: Any = None, *, player: Any = None, bot: Any = None) -> Any:
    """Wrap a Gymnasium environment, a vector of them, or a PettingZoo environment.

    `stream` may be left out where the project has only one. For PettingZoo, each option may be a dict by agent.
    """
    if callable(getattr(env, "action_space", None)):  # It takes an agent.
        from peerloom.node.gym.agents import record_agents  # Only such games have PettingZoo.

        return record_agents(env, node, stream, player=player, bot=bot)
    wrapper: Any = RecordVectorEpisodes if isinstance(env, VectorEnv) else RecordEpisodes
    return wrapper(env, node, stream, player=player, bot=bot)
