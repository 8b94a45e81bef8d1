"""Screens the rewards that devices report, and finds their scale.

The studio cannot tell one device's shards from another's, so each shard has one vote, and is judged against the median
of the recent shards that have any reward. One huge reward may be a rare jackpot, so it keeps its sign and counts as an
ordinary large one. A shard with more of them than episodes, or with far more reward in all than is usual, is left out.
The studio's own actors are believed, and what they have earned is never absurd.
"""

from collections import deque
from statistics import median_low

import numpy as np

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.measures import LARGEST
from peerloom.trainer.tasks.reinforcement.rollouts import Rollout, discounted_sums

SHARDS_REMEMBERED = 64
ABSURD_PEAKS = 10.0  # A reward this many times the usual shard's largest is absurd. A guess, like the next.
EXCESS = 5.0  # A shard may have this many times the usual reward for each step, and this many large rewards besides.


class RewardScreen:
    def __init__(self, discount: float) -> None:
        self._discount = discount
        # Of each shard: its largest reward, its mean absolute reward, its returns' root mean square, and 1 if trusted.
        self.shards: deque[list[float]] = deque(maxlen=SHARDS_REMEMBERED)
        self.clipped_rewards = self.refused_samples = 0

    @property
    def scale(self) -> float:
        """The size of a usual return. In this unit, values are near 1 in any game."""
        return max(self._usual(2), 1 / LARGEST) if self.shards else 1.0

    def observe(self, rollout: Rollout, *, trusted: bool) -> None:
        rewards = rollout.steps["reward"].clip(-LARGEST, LARGEST)
        if rewards.any():
            returns = discounted_sums(rewards, self._discount * ~rollout.steps["is_last"])
            sizes = np.abs(rewards)
            self.shards.append([*map(float, (sizes.max(), sizes.mean(), np.sqrt(np.square(returns).mean()), trusted))])

    def admit(self, rollout: Rollout) -> bool:
        """Whether to learn from a device's rollout. Its absurd rewards are replaced, and its returns then dropped."""
        rewards: Array = rollout.steps["reward"]
        if not self.shards:
            return True
        peak = max([self._usual(0), *(shard[0] for shard in self.shards if shard[3])])
        absurd, usual_total = np.abs(rewards) > ABSURD_PEAKS * peak, self._usual(1) * len(rewards)
        rewards[absurd] = peak * np.sign(rewards[absurd])
        if absurd.sum() > rollout.steps["is_last"].sum() or np.abs(rewards).sum() > EXCESS * (usual_total + peak):
            self.refused_samples += len(rewards)
            return False
        self.clipped_rewards += int(absurd.sum())
        if absurd.any():
            rollout.finished.clear()
        return True

    def _usual(self, figure: int) -> float:
        return float(median_low(shard[figure] for shard in self.shards))
