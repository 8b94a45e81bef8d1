"""One environment's play, step by step.

An environment may write its next observation, or clip an action, in the same array. So each value is packed into
the coming row the moment it is seen. That one copy is all that a frame costs before the spool takes it.
"""

import functools
import mmap
from collections.abc import Mapping
from typing import Any, Protocol, SupportsFloat

from gymnasium import Space

from peerloom.datavault.schema import RowCodec, Schema, default_of
from peerloom.datavault.schema.rows import Packer
from peerloom.netflow.base.errors import UsageError
from peerloom.node.game import Episode
from peerloom.node.gym.spaces import ACTION, OBSERVATION, REWARD, STEPS, TOTAL_REWARD, Leaf, field_of, leaves
from peerloom.node.models.slot import CallCounter

Places = list[tuple[slice, Packer, tuple[str | int, ...]]]  # Where in the row, how, and the path to the value.


class RecordingNode(Protocol):
    """A MicroNode."""

    @property
    def schema(self) -> Schema: ...
    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode: ...


def _places(codec: RowCodec, start: int) -> tuple[dict[str, tuple[slice, Packer]], int]:
    """Where each field goes and how, and where the last one stops."""
    places = {}
    for name, pack in codec.packers:
        places[name] = slice(start, start := start + codec.fields[name].size), pack
    return places, start


def _pack_sequence(pack: Packer, leaf: Leaf, sequence: Any) -> Any:
    return pack(leaf.items(sequence))


class FieldMapping:
    """Where each of a stream's fields comes from, and where it goes in a ROW_END, which starts with a row."""

    def __init__(self, node: RecordingNode, name: str | None, observations: Space[Any], actions: Space[Any]) -> None:
        if name is None and len(node.schema.streams) != 1:
            raise UsageError(f"name the stream to record into, one of: {', '.join(node.schema.streams)}")
        self.node = node
        self.policy_calls: CallCounter = getattr(node, "policy_calls", CallCounter())
        self.calls_seen = self.policy_calls.count  # If they differ at a step, a model was asked for its action.
        self.stream = node.schema.stream(name or next(iter(node.schema.streams)))
        self.codec = RowCodec(self.stream.fields)
        declared = self.codec.fields
        self.observations = [leaf for leaf in leaves(observations, OBSERVATION) if leaf.name in declared]
        self.actions = [leaf for leaf in leaves(actions, ACTION) if leaf.name in declared]
        supplied = {leaf.name for leaf in self.observations + self.actions}
        if not supplied:
            raise UsageError(
                f"stream {self.stream.name!r} declares none of this environment's observations or actions; "
                "`peerloom init --gym ID` writes a project file that does"
            )
        for leaf in self.observations + self.actions:
            ours, theirs = field_of(leaf), declared[leaf.name]
            if (ours.shape, not ours.max_items) != (theirs.shape, not theirs.max_items):
                raise UsageError(f"field {leaf.name!r} is {theirs.describe()}, and the space gives {ours.describe()}")
        self.from_info = [name for name in declared if name not in supplied and name != REWARD]
        self.places, start = _places(self.codec, 0)
        outcomes, self.flags_start = _places(RowCodec(self.stream.outcome), start)
        self.flags = bytes(name in {leaf.name for leaf in self.observations} for name in declared) + bytes(
            len(outcomes) + 1
        )
        first_flag = self.flags_start + len(declared)
        self.outcomes = [(name, *place, flag) for flag, (name, place) in enumerate(outcomes.items(), first_flag)]

    def places_of(self, parts: list[Leaf], index: int | None = None) -> Places:
        """`index` picks one environment's values out of a vector's."""
        places: Places = []
        for leaf in parts:
            span, pack = self.places[leaf.name]
            pack = pack if leaf.sequence is None else functools.partial(_pack_sequence, pack, leaf)
            places.append((span, pack, leaf.path if index is None else (*leaf.path, index)))
        return places

    def model_inputs(self, observation: Any) -> dict[str, Any]:
        self.calls_seen = -1
        return {leaf.name: leaf.pick(observation) for leaf in self.observations}


class EnvRecorder:
    """Follows one environment from episode to episode."""

    def __init__(self, mapping: FieldMapping, index: int | None = None) -> None:
        self.episode: Episode | None = None
        self.is_lost = False  # After an error, until an observation is seen again.
        self.observations = mapping.places_of(mapping.observations, index)
        self.actions = mapping.places_of(mapping.actions, index)
        self._mapping = mapping
        self._reward = mapping.places.get(REWARD)
        # Unlike a bytearray, it copies once.
        self._buffer = mmap.mmap(-1, mapping.flags_start + len(mapping.flags), access=mmap.ACCESS_COPY)
        self._buffer[mapping.flags_start :] = mapping.flags
        self._row = memoryview(self._buffer)[: mapping.codec.size]
        self.steps = 0
        self._total = 0.0
        self._bot = False
        self._marked_bot = False  # As the episode has it. Reading that in each step would be slower.

    def start(self, observation: Any, player: str | None) -> None:
        self.stop()
        self.put(self.observations, observation)
        self.episode = self._mapping.node.episode(self._mapping.stream.name, player)
        self.steps, self._total, self._marked_bot = 0, 0.0, False

    def put(self, places: Places, whole: Any) -> None:
        row = self._buffer
        for span, pack, path in places:
            value = whole
            for key in path:
                value = value[key]
            row[span] = pack(value)

    def act(self, actions: Any, bot: bool | None, asked: bool) -> None:
        """With `bot=None`, an action is a bot's if a model was asked, or if it repeats a bot's (frame skipping)."""
        held = self._action() if bot is None and self._bot and not asked else None
        self.put(self.actions, actions)
        self._bot = (asked or (held is not None and held == self._action())) if bot is None else bool(bot)

    def _action(self) -> list[bytes]:
        return [self._buffer[span] for span, _, _ in self.actions]

    def step(self, episode: Episode, reward: SupportsFloat, info: Mapping[str, Any] | None) -> None:
        """Record the observation and the action that were put last. With no `info`, that of the step before stands."""
        if self._marked_bot != self._bot:
            episode.bot = self._marked_bot = self._bot
        row, mapping = self._buffer, self._mapping
        if self._reward is not None:
            span, pack = self._reward
            row[span] = pack(reward)
        for name in mapping.from_info if info is not None or not self.steps else ():
            span, pack = mapping.places[name]
            row[span] = pack(info[name] if info and name in info else default_of(mapping.codec.fields[name]))
        episode.record_row(self._row)
        self.steps += 1
        self._total += float(reward)

    def end(self, episode: Episode, terminated: bool, info: Mapping[str, Any]) -> None:
        """The observation that was put last is the final one."""
        buffer = self._buffer
        for name, span, pack, flag in self._mapping.outcomes:
            value = self._total if name == TOTAL_REWARD else self.steps if name == STEPS else info.get(name)
            buffer[span] = bytes(span.stop - span.start) if value is None else pack(value)
            buffer[flag] = value is not None
        buffer[-1] = bool(terminated)
        episode.end_row(buffer)
        self.episode = None

    def abandon(self) -> None:
        """A step was lost, so the row no longer holds what the environment shows."""
        episode, self.episode, self.is_lost = self.episode, None, True
        if episode is not None and self.steps:
            episode.abandon()

    def stop(self) -> None:
        """The environment was reset or closed in mid-episode. If no step was taken, nothing is stored."""
        self.is_lost = False
        if self.episode is not None and self.steps:
            self.end(self.episode, False, {})
        self.episode = None
