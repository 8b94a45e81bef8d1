"""The learner: PPO (Schulman et al., 2017) on V-trace's advantages (Espeholt et al., 2018).

Three policies take part, as in decoupled PPO (Hilton et al., 2022). The behaviour policy played, perhaps days ago, and
sets each step's importance weight. The policy at the start of the round is what the clipping stays near. The third is
being trained. Nothing depends on a game's units: rewards come scaled, advantages are standardized, and the learning
rate follows how far the last round moved the policy.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from peerloom.trainer.data.examples import OFFSET, Array, Examples
from peerloom.trainer.tasks.networks import DefaultNetwork
from peerloom.trainer.tasks.optimizers import build_optimizer
from peerloom.trainer.tasks.preprocessing import VECTOR
from peerloom.trainer.tasks.reinforcement.behaviour import Policy, Sequences
from peerloom.trainer.tasks.reinforcement.rollouts import Rollout, discount_of, discounted_sums, has_outcome_reward

EPOCHS = 3  # In each round.
MINIBATCHES = (4, 16)  # In each epoch, at least and at most. Between them, each has `batch_size` steps.
CLIP = 1.2  # The most that the loss rewards an action's probability for growing, or shrinking, by.
LAMBDA = 0.95  # Of the traces.
WEIGHT_MAX = 2.0  # A step's importance weight in the policy's loss. In the traces it is 1.
LOG_RATIO_MAX = 10.0
KL_TARGET = 0.02  # For each round, in nats. A round that moves four times as far is cut short.
FIRST_RATE, RATE_MIN = 0.2, 0.003  # Shares of `learning_rate`.
ENTROPY_DENSE, ENTROPY_SPARSE = 0.01, 0.06  # Where each step's reward guides the search, and where all are alike.
EXPLORING_SAMPLES = (400_000, 1_000_000)  # Between these, the extra entropy for sparse rewards fades. A guess.
# A network overshoots on unusual inputs, in the direction that it has been learning. Where most steps cost something, a
# critic that came down from 0 would make the bot shun all that is new, so it starts below the returns and comes up.
PENALTY_FLOOR = -2.0
CRITIC_WIDTH_MAX = 128
OBSERVED_ROWS = 512
TINY = 1e-8


class Minibatch(NamedTuple):
    sequences: Sequences
    log_probs: Tensor  # At the start of the round.
    advantages: Tensor  # Times their importance weights.
    targets: Tensor  # For the values.
    learns: Tensor


def v_trace(rollout: Rollout, rewards: Array, values: Array, ratios: Array, discount: float) -> tuple[Array, Array]:
    """Each step's advantage, and the target for its value. `ratios` are of the policy to the behaviour policy."""
    steps = rollout.steps
    discounts, traces = discount * ~steps["is_last"], np.minimum(ratios, 1) * steps["learns"]
    errors = rewards + discounts * np.roll(values, -1) - values
    advantages = discounted_sums(errors, discounts * LAMBDA * np.roll(traces, -1))
    return advantages, values + traces * advantages


class PPO(Policy):
    """The policy, and a critic that shares only its preprocessing. No version holds the critic."""

    gradient_norm_max = 1.0
    average_steps_max = 1  # An average would only make the released policy lag further.
    rate: Tensor  # The share of `learning_rate` that the policy learns at.
    floor: Tensor  # What is added to the critic's output. The first round sets it.

    def __init__(self, examples: Examples, folder: Path) -> None:
        super().__init__(examples, folder)
        # An outcome may depend on how long the episode has lasted, which the critic is therefore told.
        self._tells_time, shapes = has_outcome_reward(examples), dict(self.preprocessor.shapes)
        if self._tells_time:
            shapes[VECTOR] = (shapes.get(VECTOR, (0,))[0] + 1,)
        width = min(self._spec.training.width, CRITIC_WIDTH_MAX)
        self.critic = DefaultNetwork(shapes, 1, width, 0.0, recurrent=bool(self.state_size))
        self.critic_start = nn.Linear(self.state_size, self.critic.state_size) if self.state_size else None
        for network in (self.network, self.critic):  # The first policy is uniform, and the first values are 0.
            for parameter in network.layers[-1].parameters() if isinstance(network, DefaultNetwork) else ():
                nn.init.zeros_(parameter)
        self.register_buffer("rate", torch.tensor(FIRST_RATE))
        self.register_buffer("floor", torch.tensor(float("nan")))
        self.figures: dict[str, float] = {}  # Of the last round.
        self._divergences: list[float] = []

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        named = list(self.named_parameters())
        return [[each for name, each in named if name.startswith("critic") == wanted] for wanted in (False, True)]

    def optimizers(self) -> list[torch.optim.Optimizer]:
        optimizers = [build_optimizer(each, self._spec.training, self._folder) for each in self.parameter_groups()]
        self._policy_optimizer = optimizers[0]
        return optimizers

    def observe(self, batch: Minibatch) -> None:  # type: ignore[override]
        """New statistics change the policy, so they are taken only at the start of a round."""

    def round(
        self,
        rollout: Rollout,
        sequences: Sequences,
        rewards: Array,
        behaviour: Array,
        clone: Array | None,
        samples: int,
    ) -> Iterator[Minibatch]:
        """One round's minibatches, each to be trained on before the next is asked for.

        `behaviour` and `clone` are the log-probabilities that those policies give each step's action. `samples` counts
        the steps of all rounds so far.
        """
        settings, learns = self._spec.reinforcement, rollout.steps["learns"]
        minibatches = int(np.clip(len(learns) // self._spec.training.batch_size, *MINIBATCHES))
        with torch.no_grad():
            if self.floor.isnan():
                self.floor.fill_(PENALTY_FLOOR * bool(clone is None and np.median(rewards[learns]) < 0))
            if clone is None:  # A clone keeps the statistics that it was trained with.
                self.preprocessor.observe(self.tensors(rollout.rows[:: len(rollout.rows) // OBSERVED_ROWS + 1].copy()))
            parts = [self._evaluate(part) for part in sequences.split(max(1, minibatches // 2))]
        log_probs, values = (torch.cat(each).numpy(force=True) for each in zip(*parts, strict=True))

        ratios = np.exp((log_probs - behaviour).clip(-LOG_RATIO_MAX, LOG_RATIO_MAX))
        advantages, targets = v_trace(rollout, rewards, values, ratios, discount_of(self._examples))
        weights = np.minimum(ratios, WEIGHT_MAX) * learns

        def mean(of: Array) -> float:
            return float(np.where(learns, of, 0) @ weights / weights.sum())

        advantages -= mean(advantages)
        advantages /= np.sqrt(mean(np.square(advantages))) + TINY

        # Both the entropy's gradient and that of the KL divergence from the clone are policy gradients of a bonus.
        surprise = (-log_probs - mean(-log_probs)).clip(-LOG_RATIO_MAX, LOG_RATIO_MAX)
        sparseness = mean(rewards == np.median(rewards[learns])) * np.interp(samples, EXPLORING_SAMPLES, (1, 0))
        usual = 0.0 if clone is not None else ENTROPY_DENSE + sparseness * (ENTROPY_SPARSE - ENTROPY_DENSE)
        advantages += surprise * (usual if settings.entropy_weight is None else settings.entropy_weight)
        self.figures = {"entropy": mean(-log_probs)}
        if clone is not None:
            gaps = (log_probs - clone).clip(-LOG_RATIO_MAX, LOG_RATIO_MAX)
            advantages -= settings.kl_weight * (gaps - mean(gaps))
            self.figures["clone_kl"] = max(mean(gaps), 0.0)

        columns = (log_probs, advantages * weights / weights.mean(), targets, learns)
        table = self._tensor(np.array(columns, np.float32))
        for group in self._policy_optimizer.param_groups:
            group["lr"] = float(self.rate) * self._spec.training.learning_rate
        for _ in range(EPOCHS):
            self._divergences.clear()
            for part in sequences.split(minibatches, shuffled=True):
                yield Minibatch(part, *table[:, self._tensor(part.places)])
            if (moved := float(np.mean(self._divergences))) > 4 * KL_TARGET:
                break
        self.rate.mul_(np.clip((KL_TARGET / (moved + TINY)) ** 0.25, 0.5, 1.3)).clamp_(RATE_MIN, 1)

    def forward(self, batch: Minibatch) -> Tensor:
        log_probs, values = self._evaluate(batch.sequences)
        log_ratios = (log_probs - batch.log_probs).clamp(-LOG_RATIO_MAX, LOG_RATIO_MAX) * batch.learns
        ratios = log_ratios.exp()
        gains = torch.minimum(ratios * batch.advantages, ratios.clamp(1 / CLIP, CLIP) * batch.advantages)
        self._divergences.append(float((ratios.detach() - 1 - log_ratios.detach()).mean()))
        return ((values - batch.targets).square() * batch.learns - gains).mean()

    def _evaluate(self, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """The log-probability of each step's action, and the value of its observation."""
        rows = sequences.rows()
        inputs = self.tensors(rows)
        prepared, memory, critic_memory = self.preprocessor(inputs), sequences.memory(), sequences.memory()
        log_probs = self.actions(inputs, self._run(inputs, prepared, memory)).log_prob(inputs)
        prepared = {name: value.detach() for name, value in prepared.items()}
        if self._tells_time:
            time = self._tensor(np.log1p(rows[OFFSET][:, None] / 10, dtype=np.float32))
            prepared[VECTOR] = torch.cat([prepared[VECTOR], time], 1) if VECTOR in prepared else time
        if critic_memory and self.critic_start:  # It begins each sequence from what the policy remembered.
            critic_memory.state = self.critic_start(critic_memory.state)
        return log_probs, self.critic(prepared, critic_memory)[:, 0] + self.floor
