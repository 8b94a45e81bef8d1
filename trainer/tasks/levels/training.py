"""Trains the generator: on examples, and on its own levels by their reward.

A level's reward is zero unless the judge finds it playable and true to its prompt, and otherwise its appeal to players.
The replay buffer holds each result apart and gives as many of each, so rare failures are still studied.
The network learns which actions lead to which, and imitates the successes by their reward. Half of every batch is
examples, which ties the generator to their variety. So does practising on an example's whole description: whatever a
prompt left free would follow the generator's own leanings, and imitating those makes them grow.
"""

from pathlib import Path

import numpy as np
import torch

from peerloom.node.models.generators.sampling import HIDDEN, Array, unmask
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.tasks.levels import diffusion
from peerloom.trainer.tasks.levels.judging import NO_SOURCE, Referee, agrees, posed, some_of, succeeds
from peerloom.trainer.tasks.levels.network import TRIALS, LevelNetwork
from peerloom.trainer.tasks.levels.optimizer import Optimizer
from peerloom.trainer.tasks.levels.policy import LevelPolicy
from peerloom.trainer.tasks.levels.reward_model import RewardModel

BATCH_SIZE = 64
PRACTICE_LEVELS = 32
PRACTICE_EVERY_STEPS = 5  # Practice then takes about as long as training.
PRACTICE_GUIDANCE = (1.0, 2.0)  # Less than in play, so that there are failures to learn from.
RESULTS = ("unplayable", "untrue", "successes")
REPLAY_CAPACITY = 2000  # For each result.
REPLAY_MIN = 32  # Levels, before they are trained on.
_SHORTLIST = 4  # Examples looked at for each one that is chosen by its appeal.


class LevelTrainer:
    def __init__(self, settings: GeneratorSpec, referee: Referee, folder: Path, seed: int) -> None:
        self._settings, self._referee = settings, referee
        self._pieces = referee.legend.piece_numbers
        self._rng = np.random.default_rng(seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.optimizer = Optimizer(LevelNetwork(referee.legend, settings.width))
        self.replay = BalancedBuffers(folder, referee.dtype, len(RESULTS), REPLAY_CAPACITY, seed=seed)
        self.practised = 0

    def remember(self, rows: Array) -> None:
        self.replay.add(rows, rows["playable"].astype(np.int64) + succeeds(rows), rows["source"])

    def practise(self, examples: Array) -> None:
        """Generate for the descriptions of some examples, and keep the levels with their verdicts."""
        rows = self._pick(examples, PRACTICE_LEVELS)
        legend = self._referee.legend
        policy = LevelPolicy(self.optimizer.average, legend, PRACTICE_GUIDANCE).study(examples)
        prompts, contexts = rows["description"].astype(np.int64), rows["context"].copy()

        def predict(chosen: Array, grids: Array) -> tuple[Array, Array]:
            cells, upcoming = policy(*map(torch.from_numpy, (grids, prompts[chosen], contexts[chosen])))
            return cells.numpy(), upcoming.numpy()

        with torch.inference_mode():
            grids = unmask(predict, np.full((len(rows), *legend.shape), HIDDEN), self._pieces, self._rng)
        self.remember(self._referee.judge(self._referee.rows(grids, prompt=prompts, context=contexts)))
        self.practised += len(rows)

    def train(self, examples: Array, taste: RewardModel) -> float:
        """One step. Returns its loss."""
        replayed = examples[:0]
        if len(self.replay) >= REPLAY_MIN:
            replayed = self.replay.draw(BATCH_SIZE // 2)[0]
            self.remember(replayed)  # A level costs far more to make than to train on, so it stays until replaced.
        count = BATCH_SIZE - len(replayed)
        shortlist = self._pick(examples, _SHORTLIST * count)
        appeal = taste.appeal(shortlist)
        success = succeeds(replayed)
        rewards = success * taste.appeal(replayed)
        weights = np.concatenate([np.ones(count), rewards * success.sum() / (rewards.sum() or 1)])
        is_practice = replayed["source"] == NO_SOURCE
        replayed["prompt"][is_practice] = some_of(replayed["prompt"][is_practice], self._rng)
        rows = np.concatenate([self._rng.choice(shortlist, count, p=appeal / appeal.sum()), replayed])
        grids = diffusion.turn(rows["grid"], self._settings.symmetry, self._rng)
        masked = diffusion.mask(grids, self._pieces, self._rng)
        trials = np.stack([replayed["playable"], np.where(replayed["playable"], agrees(replayed), np.nan)], axis=1)
        lesson = diffusion.DiffusionBatch(
            masked, grids, weights, np.concatenate([np.full((count, TRIALS), np.nan), trials])
        )
        inputs = masked, rows["prompt"].astype(np.int64), rows["context"].copy()
        loss = diffusion.loss(self.optimizer.network(*map(torch.from_numpy, inputs)), lesson, self._pieces)
        self.optimizer.step(loss)
        return loss.item()

    def _pick(self, examples: Array, count: int) -> Array:
        return posed(examples[self._rng.integers(len(examples), size=count)], self._rng)
