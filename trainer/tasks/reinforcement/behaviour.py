"""The behaviour policy: how likely each recorded action was when it was played. A game records only the version.

That version's weights are run again on the samples, and its memory is rebuilt along each episode as the game carried
it, across swaps too. Where the actions were not drawn from a known version, each counts as certain. That is exact for
a scripted fallback or a plain call, and for anyone else it errs towards giving the step too little weight.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Version
from peerloom.trainer.data.examples import EPISODE, OFFSET, SOURCE, Array, Examples
from peerloom.trainer.tasks.actions.objective import ActionObjective
from peerloom.trainer.tasks.recurrent import Memory
from peerloom.trainer.tasks.reinforcement.rollouts import TAILS_MAX, Rollout
from peerloom.trainer.tasks.starting_weights import load_weights

log = logging.getLogger(__name__)

SEQUENCE_STEPS = 32  # With memory, gradients flow this far back. Each sequence starts from the state that the game had.
VERSIONS_KEPT = 64  # It is also how many are looked up in one round.
CHUNK_BYTES = 2**23
Z_MAX = 4.0  # Actions that were drawn from the named version fail the test less than once in a thousand times.


class Policy(ActionObjective):
    """With no clone to start from, the targets are independent, and each number has one mode."""

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__(examples, folder, None if examples.spec.start_from else 1, dropout=0.0)
        for module in self.modules():  # Dropout would change the policy between calls. A GPU's RNN needs the mode.
            module.training = isinstance(module, nn.RNNBase)


@dataclass(frozen=True)
class Sequences:
    """Some of a rollout's steps, as sequences of consecutive ones. Without memory, each step is one."""

    all_rows: Array
    starts: Array
    lengths: Array
    states: Tensor | None  # At each one's start.

    @functools.cached_property
    def places(self) -> Array:
        ends = self.lengths.cumsum()
        return np.asarray((self.starts + self.lengths - ends).repeat(self.lengths) + np.arange(ends[-1]))

    def rows(self) -> Array:
        return self.all_rows.take(self.places)

    def memory(self) -> Memory | None:
        return None if self.states is None else Memory(self.states, self.lengths.tolist())

    def take(self, chosen: Array) -> "Sequences":
        states = None if self.states is None else self.states[torch.from_numpy(chosen)]
        return replace(self, starts=self.starts[chosen], lengths=self.lengths[chosen], states=states)

    def split(self, count: int, *, shuffled: bool = False) -> Iterator["Sequences"]:
        order = torch.randperm(len(self.starts)).numpy() if shuffled else np.arange(len(self.starts))
        return map(self.take, np.array_split(order, min(count, len(order))))


class Replay:
    """Runs policies over rollouts, and carries each episode's memory from one rollout to the next."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._memories: dict[int, tuple[int, int, Tensor]] = {}  # By episode: the next offset, the source, the state.

    @torch.no_grad()
    def run(self, rollout: Rollout, load: Callable[[bytes], object] | None = None) -> tuple[Sequences, Array, Array]:
        """The sequences, and the log-probabilities of each step's action and of one that is drawn in its place.

        `load` gives the policy the weights of the version that the coming steps name.
        """
        policy, sequences = self.policy, self._cut(rollout)
        recorded, drawn = np.zeros((2, len(rollout.rows)))
        versions = rollout.steps["version"][sequences.starts]
        for chosen in self._groups(rollout, sequences, versions if load else np.zeros(len(versions))):
            if load:
                load(versions[chosen[0]])
            if sequences.states is not None:
                sequences.states[torch.from_numpy(chosen)] = self._recall(rollout.rows[sequences.starts[chosen]])
            part = sequences.take(chosen)
            inputs, memory = policy.tensors(part.rows()), part.memory()
            actions = policy.actions(inputs, memory=memory)
            recorded[part.places] = actions.log_prob(inputs).numpy(force=True)
            drawn[part.places] = actions.log_prob(actions.draw()).numpy(force=True)
            if memory:
                self._remember(rollout, part.starts + part.lengths - 1, memory.state)
        return sequences, recorded, drawn

    def sources(self) -> Array:
        return np.array([source for _, source, _ in self._memories.values()], np.int64)

    def erase(self, sources: Array) -> None:
        gone = set(sources.tolist())
        self._memories = {episode: each for episode, each in self._memories.items() if each[1] not in gone}

    def _cut(self, rollout: Rollout) -> Sequences:
        """A sequence has one version. A step that bootstraps stands alone, since it will come again."""
        rows, steps, size = rollout.rows, rollout.steps, self.policy.state_size
        begins = np.ones(len(rows), bool)
        if size:
            begins = np.roll(steps["is_last"], 1) | steps["bootstraps"] | (rows[OFFSET] % SEQUENCE_STEPS == 0)
            begins |= steps["version"] != np.roll(steps["version"], 1)
        starts = np.flatnonzero(begins)
        states = torch.zeros(len(starts), size, device=self.policy.device) if size else None
        return Sequences(rows, starts, np.diff(starts, append=len(rows)), states)

    def _groups(self, rollout: Rollout, sequences: Sequences, versions: Array) -> Iterator[Array]:
        """Sequences that can run together: those of one version, with equally many before them in their episodes."""
        keys = np.unique(versions, return_inverse=True)[1]
        if sequences.states is not None:
            episodes = rollout.rows[EPISODE][sequences.starts]
            order = np.argsort(episodes, kind="stable")
            keys[order] += (np.arange(len(order)) - np.searchsorted(episodes[order], episodes[order])) * len(keys)
        order = np.argsort(keys, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            chunks = sequences.lengths[group].sum() * rollout.rows.itemsize // CHUNK_BYTES + 1
            yield from np.array_split(group, min(chunks, len(group)))

    def _recall(self, firsts: Array) -> Tensor:
        blank = torch.zeros(self.policy.state_size, device=self.policy.device)
        found = (self._memories.get(episode, (-1, 0, blank)) for episode in firsts[EPISODE].tolist())
        offsets = firsts[OFFSET].tolist()
        return torch.stack([each[2] if each[0] == at else blank for each, at in zip(found, offsets, strict=True)])

    def _remember(self, rollout: Rollout, lasts: Array, states: Tensor) -> None:
        for row, step, state in zip(rollout.rows[lasts], rollout.steps[lasts], states, strict=True):
            if not step["bootstraps"]:
                self._memories.pop(int(row[EPISODE]), None)
            if not step["is_last"]:
                self._memories[int(row[EPISODE])] = int(row[OFFSET]) + 1, int(row[SOURCE]), state.clone()
        while len(self._memories) > TAILS_MAX:
            del self._memories[next(iter(self._memories))]


class Behaviour:
    def __init__(self, policy: Policy, find: Callable[[str], Version | None]) -> None:
        """`policy` is a spare one, whose weights are overwritten. `find` gives the version with a hash."""
        self.replay, self._find = Replay(policy), find
        self._versions: dict[bytes, Version | None] = {}
        self._loaded = b""

    def learn_of(self, version: Version) -> None:
        self._keep(version.hash.encode(), version)

    def log_probs(self, rollout: Rollout) -> tuple[Sequences, Array, Array]:
        """The rollout's sequences, each action's log-probability, and whether it was drawn from a known version."""
        steps = rollout.steps
        names, index, counts = np.unique(steps["version"], return_inverse=True, return_counts=True)
        found = {bytes(name): self._version(bytes(name)) for name in names[np.argsort(-counts)[:VERSIONS_KEPT]]}
        sequences, recorded, drawn = self.replay.run(rollout, lambda name: self._load(found, bytes(name)))
        known = np.array([found.get(bytes(name)) is not None for name in names])[index]
        gaps = np.where(steps["learns"], recorded - drawn, 0).clip(-Z_MAX, Z_MAX)
        # A person's episode stands out by itself if it is long, and with the rest of its shard if it is short.
        for unit in (rollout.rows[EPISODE], rollout.rows[SOURCE]):
            groups = np.unique(unit, return_inverse=True)[1] * 2 + steps["bot"]
            known &= _look_drawn(gaps * known, groups)
        return sequences, np.where(known, recorded, 0.0), known

    def _version(self, name: bytes) -> Version | None:
        version = self._versions.get(name)
        if name and name not in self._versions:
            try:
                version = self._find(name.decode())
            except (PeerloomError, ValueError) as error:
                log.debug("samples name a version that cannot be had: %s", error)
        self._keep(name, version)
        return version

    def _keep(self, name: bytes, version: Version | None) -> None:
        self._versions.pop(name, None)
        self._versions[name] = version
        if len(self._versions) > VERSIONS_KEPT:
            del self._versions[next(iter(self._versions))]

    def _load(self, found: dict[bytes, Version | None], name: bytes) -> None:
        """A version of another architecture, such as one that a person published, turns out to be unknown."""
        if name != self._loaded and (version := found.get(name)):
            try:
                fits = not load_weights(self.replay.policy, version.tensors, "")
            except PeerloomError:
                fits = False
            self._loaded = name if fits else b""
            if not fits:
                found[name] = self._versions[name] = None


def _look_drawn(gaps: Array, groups: Array) -> Array:
    """A gap is between the log-probabilities of the recorded action and of a drawn one. If both were drawn from one
    policy, it is as likely to be negative as positive, so its group's sum is small beside its root sum of squares."""
    return np.asarray(np.square(np.bincount(groups, gaps)) <= Z_MAX**2 * np.bincount(groups, np.square(gaps)))[groups]
