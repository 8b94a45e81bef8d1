"""Gymnasium's spaces as fields. Each leaf of a Dict or Tuple is one field, named by its path: `observation.image`.

A Sequence is a list field, or one for each leaf of its items.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from msgspec.structs import replace

from peerloom.datavault.schema import Field, Stream
from peerloom.netflow.base.errors import UsageError

OBSERVATION, ACTION, REWARD = "observation", "action", "reward"
TOTAL_REWARD, STEPS = "total_reward", "steps"
ACTION_MASK = "action_mask"  # Where PettingZoo puts one in `info`.

SEQUENCE_ITEMS = 64  # A Sequence states no longest length. The project file can raise this one.
_UTF8_BYTES_MAX = 4


class Leaf(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    space: Space[Any]
    sequence: spaces.Sequence | None = None  # The one that `path` leads to, if the leaf is of its items.
    item_path: tuple[str | int, ...] = ()

    def pick(self, value: Any) -> Any:
        value = _follow(value, self.path)
        return self.items(value) if self.sequence is not None else value

    def items(self, sequence: Any) -> Any:
        """The leaf's part of each item of a Sequence's value."""
        assert self.sequence is not None
        if self.sequence.stack or not self.item_path:
            return _follow(sequence, self.item_path)
        return [_follow(item, self.item_path) for item in sequence]


def _follow(value: Any, path: tuple[str | int, ...]) -> Any:
    return functools.reduce(operator.getitem, path, value)


def leaves(space: Space[Any], name: str, path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, inner in parts:
            yield from leaves(inner, name + "." + re.sub(r"[^\w.-]", "_", str(key)), (*path, key))
    elif isinstance(space, spaces.Sequence):
        for leaf in leaves(space.feature_space, name):
            yield Leaf(leaf.name, path, leaf.sequence or leaf.space, space, leaf.path)
    else:
        yield Leaf(name, path, space)


def _integers(name: str, shape: tuple[int, ...], low: int, high: int) -> Field:
    if low < 0:
        return Field(name, "int64", shape, min=low, max=high)
    dtype: Any = np.min_scalar_type(high).name
    return Field(name, dtype, shape, classes=high + 1) if low == 0 else Field(name, dtype, shape, min=low, max=high)


def field_of(leaf: Leaf) -> Field:
    """A Box's bounds are left out: environments often step outside them, and the studio would quarantine that."""
    name, space = leaf.name, leaf.space
    if leaf.sequence is not None:
        return replace(field_of(Leaf(name, (), space)), max_items=SEQUENCE_ITEMS)
    shape = tuple(map(int, space.shape or ()))
    if isinstance(space, spaces.Discrete):
        return _integers(name, (), int(space.start), int(space.start + space.n - 1))
    if isinstance(space, spaces.MultiDiscrete):
        return _integers(name, shape, int(space.start.min()), int((space.start + space.nvec - 1).max()))
    if isinstance(space, spaces.MultiBinary):
        return Field(name, "int8", shape, classes=2)
    if isinstance(space, spaces.Box):
        dtype: Any = np.dtype(space.dtype).name
        return Field(name, dtype, shape)
    if isinstance(space, spaces.Text):
        widest = max((len(letter.encode()) for letter in space.character_set), default=_UTF8_BYTES_MAX)
        return Field(name, "text", max_bytes=max(1, space.max_length * widest))
    if space.dtype is not None and np.dtype(space.dtype).kind == "U":  # Such as MiniGrid's missions.
        return Field(name, "text")
    raise UsageError(f"{name} is a {type(space).__name__} space, which has no fixed size; wrap it into one that has")


def stream_of(env: Any, name: str = "play") -> Stream:
    """The stream that holds an environment exactly. A sample is an observation, the action taken and its reward."""
    observations = getattr(env, "single_observation_space", env.observation_space)
    actions = getattr(env, "single_action_space", env.action_space)
    return _stream(name, _fields(observations, actions))


def _fields(observations: Space[Any], actions: Space[Any]) -> tuple[Field, ...]:
    return tuple(field_of(leaf) for leaf in (*leaves(observations, OBSERVATION), *leaves(actions, ACTION)))


def _stream(name: str, fields: tuple[Field, ...]) -> Stream:
    return Stream(name, (*fields, Field(REWARD, "float64")), (Field(TOTAL_REWARD, "float64"), Field(STEPS, "uint32")))


def stream_name_of(agent: object) -> str:
    name = re.sub(r"[^\w-]+", "_", str(agent))
    return name if name[:1].isalpha() else f"agent_{name}"


def role_of(agent: object) -> str:
    """PettingZoo numbers the agents of one kind: `archer_0` and `archer_1` are both `archer`."""
    return re.sub(r"[_-]?\d+$", "", stream_name_of(agent))


def streams_of(env: Any, name: str = "play") -> list[Stream]:
    """The streams that hold a PettingZoo environment, which this resets.

    If all agents have the same spaces, there is one, called `name`. Otherwise there is one for each role, or failing
    that for each agent.
    """
    reset = env.reset()
    infos = env.infos if reset is None else reset[1]
    masks = any(ACTION_MASK in info for info in infos.values())
    fields = {}
    for agent in getattr(env, "possible_agents", None) or env.agents:
        actions = env.action_space(agent)
        fields[agent] = _fields(env.observation_space(agent), actions)
        if masks and isinstance(actions, spaces.Discrete):
            fields[agent] += (Field(ACTION_MASK, "bool", (int(actions.n),), default=True),)
    namers: list[Callable[[object], str]] = [lambda _: name, role_of, stream_name_of]
    for namer in namers:
        named = {namer(agent): own for agent, own in fields.items()}
        if all(named[namer(agent)] == own for agent, own in fields.items()):
            break
    return [_stream(*each) for each in named.items()]
