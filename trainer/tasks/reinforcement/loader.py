"""The loop of rounds. Each gathers fresh steps from players and actors, trains on them a few times, and drops them.

Early rounds are small, so that the policy improves at once. They grow with the play so far, which lowers the noise as
the gains get smaller.
"""

import contextlib
import dataclasses
import functools
import math
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Version
from peerloom.trainer.data.examples import SOURCE, Array
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import TrainingContext, Weights
from peerloom.trainer.tasks.deployed import TENSOR_PREFIX
from peerloom.trainer.tasks.reinforcement.actors import Actors, packed
from peerloom.trainer.tasks.reinforcement.arrivals import Arrivals
from peerloom.trainer.tasks.reinforcement.behaviour import Behaviour, Policy, Replay
from peerloom.trainer.tasks.reinforcement.league import League
from peerloom.trainer.tasks.reinforcement.ppo import PPO, Minibatch
from peerloom.trainer.tasks.reinforcement.practice import ActorSetup
from peerloom.trainer.tasks.reinforcement.rewards import RewardScreen
from peerloom.trainer.tasks.reinforcement.rollouts import Rollout, RolloutReader, discount_of, joined_rollouts
from peerloom.trainer.tasks.starting_weights import start_from

if TYPE_CHECKING:
    from peerloom.trainer.tasks.reinforcement.task import Reinforcement

ROUND_BATCHES = (2, 64)  # A round has from this many to that many times `batch_size` steps,
ROUND_GROWTH = 1 / 32  # and between them, this times the square root of all the steps so far.
ROUND_BYTES_MAX = 2**25
PRACTICE_SHARE_MIN = 1 / 4  # Of a round, which actors are asked for however much the players bring.
EPISODES_AVERAGED = 100
CLONE_EVERY_S = 10.0  # How often the model that it started from is looked at for a newer version.
ACTORS_SOURCE = 0


class RoundLoader(Loader):
    def __init__(
        self, task: "Reinforcement", context: TrainingContext, weights: Weights[PPO], *, relearns: bool
    ) -> None:
        spec, examples, saved = task.spec, task.examples, task.saved
        self._task, self._context, self._weights, self._spec = task, context, weights, spec
        self.samples, self.rounds, self.practised = saved.samples, saved.rounds, saved.practised
        self.arrivals = Arrivals(spec, context.catalog, saved.place, relearns=relearns)
        self._reader = RolloutReader(task.name, examples)
        self.screen, self.league = RewardScreen(discount_of(examples)), League(saved.league, context.seed)
        self.screen.shards.extend(saved.reward_figures)
        self._behaviour = Behaviour(self._spare_policy(), functools.partial(context.released, task.name))
        self._clone = Replay(self._spare_policy()) if spec.start_from else None
        self._clone_read_at = -math.inf
        self._waiting: list[tuple[Rollout, bool]] = []  # For the next round, each with whether it is the actors'.
        self._round: Iterator[Minibatch] | None = None
        self.last_rows = np.zeros(0, examples.dtype)
        self._returns: deque[float] = deque(maxlen=EPISODES_AVERAGED)
        self._releases: dict[bytes, int] = {}  # The candidates' count when each version was found to be stable.
        self._candidates_seen = -1
        self._figures: dict[str, float] = {}
        self._traced: Version | None = None
        self._newest: tuple[int, bytes] | None = None  # The actors' version, with the rounds that it had trained for.
        self._actors: Actors | None = None
        if spec.actors and self._may_practise:
            setup = functools.partial(ActorSetup, task.name, spec.actors, spec.stream, context.catalog.schema)
            count = spec.reinforcement.actor_processes
            self._actors = Actors(count, setup, task.project_folder, context.released, context.clock)

    @property
    def is_filling(self) -> bool:
        return bool(self._waiting) and not self.busy

    @property
    def is_in_round(self) -> bool:
        return self._round is not None

    def follow(self) -> bool:
        if len(erased := self.arrivals.follow()):
            self._reader.erase(erased)
            for replay in self._replays:
                replay.erase(erased)
            self._waiting = [each for each in self._waiting if not np.isin(each[0].rows[SOURCE], erased).any()]
            if np.isin(self.last_rows[SOURCE], erased).any():
                self._round, self.last_rows = None, self.last_rows[:0].copy()
        return bool(len(erased))

    def next(self, *, may_repeat: bool) -> Minibatch | None:
        self.busy = True
        if self._round is None:
            size = self._round_size()
            self._gather(size)
            if self._waiting_steps < size:
                self.busy = bool(self.arrivals or (self._actors and self._actors.are_playing))
                return None
            self._round = self._begin_round()
        if (minibatch := next(self._round, None)) is None:
            self._round, self.rounds = None, self.rounds + 1
        return minibatch

    def drop_prepared(self) -> None:
        self._round, self.rounds = None, self.rounds + 1

    def scores(self) -> dict[str, float]:
        """Those that the model log keeps with a version. They are of the play that led up to it."""
        scores = {"return": float(np.mean(self._returns))} if self._returns else {}
        scores |= {"rating": self.league.rating} if scores and self._spec.actors else {}
        return scores | {name: value for name, value in self._weights.live.figures.items() if name == "clone_kl"}

    def status(self) -> dict[str, Any]:
        figures = self.scores() | self._weights.live.figures | self._figures
        report = {name: round(value, 4) for name, value in figures.items()} | {
            "rounds": self.rounds,
            "practised_samples": self.practised,
            "skipped_samples": self.arrivals.skipped_samples,
            "refused_samples": self.screen.refused_samples,
            "clipped_rewards": self.screen.clipped_rewards,
            "actors_problem": self._actors and self._actors.problem,
        }
        return {"reinforcement": report, "illegal_actions": self._reader.illegal}

    def holders(self) -> dict[str, Array]:
        return {
            "arrivals": self.arrivals.sources(),
            "tails": self._reader.sources(),
            "memories": np.concatenate([replay.sources() for replay in self._replays]),
            "rounds": np.concatenate([self.last_rows[SOURCE], *(each.rows[SOURCE] for each, _ in self._waiting)]),
        }

    def close(self) -> None:
        if self._actors:
            self._actors.close()
            self._actors = None

    def _gather(self, size: int) -> None:
        """Read a slice of the players' samples. Once there are none to read, or enough, hear from the actors."""
        for batch, source, picked, is_first in self.arrivals.take(size) if self._waiting_steps < size else ():
            self._add(self._reader.read(batch, source, picked), is_practice=False, votes=is_first)
        if not self._actors or (self.arrivals and self._waiting_steps < size):
            return
        if not self._actors.are_playing or (self._newest and self._newest[0] != self.rounds):
            if not self._may_practise:
                return self.close()
            wanted = max(size - self._waiting_steps, math.ceil(size * PRACTICE_SHARE_MIN))
            self._actors.order(wanted, self._newest_version(), self.league)
        for batch in self._actors.collect():
            self.practised += batch.rows
            self._add(self._reader.read(batch, ACTORS_SOURCE), is_practice=True, votes=True)

    def _add(self, rollout: Rollout | None, *, is_practice: bool, votes: bool) -> None:
        if rollout is not None:
            self._waiting.append((rollout, is_practice))
            if votes:
                self.screen.observe(rollout, trusted=is_practice)
            if is_practice:
                self.league.record(rollout.finished)

    def _begin_round(self) -> Iterator[Minibatch]:
        admitted = [rollout for rollout, is_practice in self._waiting if is_practice or self.screen.admit(rollout)]
        self._waiting = []
        if not any(each.steps["learns"].any() for each in admitted):
            return iter(())
        rollout = joined_rollouts(admitted)
        learns, self.last_rows = rollout.steps["learns"], rollout.rows
        self.samples += int(learns.sum())
        self._returns.extend(total for total, context in rollout.finished if self._task.name in context.versions)
        self._note_lag(rollout.steps["version"][rollout.rows[SOURCE] != ACTORS_SOURCE])
        sequences, behaviour, known = self._behaviour.log_probs(rollout)
        self._figures["unknown_behaviour_share"] = float(1 - known[learns].mean())
        clone = self._followed_clone(self._clone).run(rollout)[1] if self._clone else None
        rewards = rollout.steps["reward"] / self.screen.scale
        return self._weights.live.round(rollout, sequences, rewards, behaviour, clone, self.samples)

    def _round_size(self) -> int:
        batch_size = self._spec.training.batch_size
        least, most = (batches * batch_size for batches in ROUND_BATCHES)
        return max(
            least,
            int(
                min(
                    ROUND_GROWTH * math.sqrt(self.samples) * batch_size, most, ROUND_BYTES_MAX / self.last_rows.itemsize
                )
            ),
        )

    def _newest_version(self) -> bytes:
        """The weights of this moment in the graph that is released. The actors play them without any gate or diff."""
        if self._newest is None or self._newest[0] != self.rounds:
            self._traced = self._traced or self._task.pack(self._weights.best)[0]
            live = {TENSOR_PREFIX + name: each for name, each in self._weights.live.state_dict().items()}
            tensors = {
                name: live[name].numpy(force=True).copy() if name in live else tensor
                for name, tensor in self._traced.tensors.items()
            }
            version = dataclasses.replace(self._traced, tensors=tensors, probes={}, ranges={})
            self._behaviour.learn_of(version)
            self._newest = self.rounds, packed(version)
            self.league.consider(*self._newest)
        return self._newest[1]

    def _followed_clone(self, clone: Replay) -> Replay:
        """People play on, so the clone that the policy stays near is always the newest."""
        spec, context, is_first = self._spec, self._context, self._clone_read_at < 0
        if is_first or (spec.starting_model and context.clock() - self._clone_read_at >= CLONE_EVERY_S):
            self._clone_read_at = context.clock()
            try:
                start_from(clone.policy, spec, self._task.project_folder, context.released)
            except PeerloomError:  # It has been withdrawn, or is now another network. The last one that fit stays.
                if is_first:
                    raise
        return clone

    def _note_lag(self, versions: Array) -> None:
        """By how many releases the players' samples are behind, on average. An unknown version is older than all."""
        progress = self._task.schedule.progress
        if progress.candidates != self._candidates_seen and not progress.unsettled:
            self._candidates_seen = progress.candidates
            with contextlib.suppress(PeerloomError):
                if stable := self._context.released(self._task.name):
                    self._behaviour.learn_of(stable)
                    self._releases.setdefault(stable.hash.encode(), progress.candidates)
                    self._releases = dict(list(self._releases.items())[-1024:])
        names, counts = np.unique(versions[versions != b""], return_counts=True)
        if len(names) and self._releases:
            oldest, newest = min(self._releases.values()), max(self._releases.values())
            lags = [newest - self._releases.get(bytes(name), oldest - 1) for name in names]
            self._figures["lag_versions"] = float(np.average(lags, weights=counts))

    def _spare_policy(self) -> Policy:
        policy = Policy(self._task.examples, self._task.project_folder).move_to(self._weights.live.device)
        policy.load_state_dict(self._weights.live.state_dict(), strict=False)
        return policy

    @property
    def _replays(self) -> list[Replay]:
        return [self._behaviour.replay, *([self._clone] if self._clone else [])]

    @property
    def _waiting_steps(self) -> int:
        return sum(len(rollout.rows) for rollout, _ in self._waiting)

    @property
    def _may_practise(self) -> bool:
        limit = self._spec.reinforcement.practice_samples
        return limit is None or self.practised < limit
