"""Makes the generator's batches: of examples, and of its own levels, weighted by their reward.

A level's reward is zero unless the judge finds it playable and true to its prompt, and otherwise the reward model's.
The replay buffer holds each result apart and gives as many of each, so rare failures are still studied.
The network learns which actions lead to which, and imitates the successes by their reward. Half of every batch is
examples, which ties the generator to their variety. So does practising on an example's whole description: whatever a
prompt left free would follow the generator's own leanings, and imitating those makes them grow.
"""

from typing import Any

import numpy as np
import torch

from peerloom.node.models.generators.sampling import HIDDEN, Array, unmask
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.data.examples import source_of
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import TrainingContext, Weights
from peerloom.trainer.tasks.levels import diffusion
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.levels.judging import NO_SOURCE, Referee, agrees, posed, some_of, succeeds
from peerloom.trainer.tasks.levels.network import TRIALS
from peerloom.trainer.tasks.levels.objective import LevelObjective
from peerloom.trainer.tasks.levels.policy import LevelPolicy
from peerloom.trainer.tasks.levels.reward_model import RewardModel
from peerloom.trainer.tasks.levels.schedule import StepBudget

BATCH_SIZE = 64
WARM_UP_SHARE = 0.25  # Of `steps`, on examples alone. Before that, failures are too obvious to teach anything.
PRACTICE_LEVELS = 32
PRACTICE_EVERY_STEPS = 5  # Practice then takes about as long as training.
PRACTICE_GUIDANCE = (1.0, 2.0)  # Less than in play, so that there are failures to learn from.
RESULTS = ("unplayable", "untrue", "successes")
REPLAY_CAPACITY = 2000  # For each result.
REPLAY_MIN = 32  # Levels, before they are trained on.
_SHORTLIST = 4  # Examples drawn for each one that is then chosen by its reward.


class LevelLoader(Loader):
    """A checkpoint keeps no level. The replay buffer soon fills again, from the vault and from practice."""

    def __init__(
        self,
        settings: GeneratorSpec,
        referee: Referee,
        dataset: LevelDataset,
        budget: StepBudget,
        context: TrainingContext,
        weights: Weights[LevelObjective],
    ) -> None:
        self._settings, self._referee, self._dataset = settings, referee, dataset
        self._budget, self._weights, self._pieces = budget, weights, referee.legend.piece_numbers
        self._rng = np.random.default_rng(context.seed)
        self.replay = BalancedBuffers(
            context.rows_folder, referee.dtype, len(RESULTS), REPLAY_CAPACITY, seed=context.seed
        )
        self._practised, self.busy = 0, True

    @property
    def is_filling(self) -> bool:
        return self.busy

    def follow(self) -> bool:
        self._dataset.follow()
        erased, self._dataset.erased = self._dataset.erased, []
        if erased:
            self.replay.erase(np.array(erased))
        return bool(erased)

    def next(self, *, may_repeat: bool) -> tuple[diffusion.DiffusionBatch, Array] | None:
        dataset, settings, steps = self._dataset, self._settings, self._weights.steps
        self.busy = dataset.work() or self._budget.earn(dataset, steps)
        self.samples = len(dataset.examples)
        while dataset.fresh:
            self._remember(dataset.fresh.pop())
        if self.busy or not may_repeat or not self.samples:
            return None
        if settings.practice and steps >= WARM_UP_SHARE * settings.steps and not steps % PRACTICE_EVERY_STEPS:
            self._practise(dataset.examples)
        return self._batch(dataset.examples, dataset.reward_model)

    def holders(self) -> dict[str, Array]:
        cids, by_seq = self._dataset.cids, self._dataset.holders() | {"replay": set(self.replay.sources().tolist())}
        return {name: np.array([source_of(cids[seq]) for seq in cids.keys() & seqs]) for name, seqs in by_seq.items()}

    def status(self) -> dict[str, Any]:
        dataset, phrases = self._dataset, self._referee.legend.phrases
        liking = dataset.reward_model.by_phrase()
        return {
            "samples": len(dataset.examples) + len(dataset.played),
            "examples": len(dataset.examples),
            "unplayable_examples": dataset.unplayable_examples,
            "played": len(dataset.played),
            "practised": self._practised,
            "replay": dict(zip(RESULTS, self.replay.levels.tolist(), strict=True)),
            "liking": {phrases[number - 1]: round(gain, 3) for number, gain in liking.items()},
            "judge_error": self._referee.error,
        }

    def close(self) -> None:
        self.replay.close()

    def _remember(self, rows: Array) -> None:
        self.replay.add(rows, rows["playable"].astype(np.int64) + succeeds(rows), rows["source"])

    def _practise(self, examples: Array) -> None:
        """Generate for the descriptions of some examples, and keep the levels with their verdicts."""
        rows = self._pick(examples, PRACTICE_LEVELS)
        legend = self._referee.legend
        policy = LevelPolicy(self._weights.average.network, legend, PRACTICE_GUIDANCE).study(examples)
        prompts, contexts = rows["description"].astype(np.int64), rows["context"].copy()

        def predict(chosen: Array, grids: Array) -> tuple[Array, Array]:
            inputs = grids, prompts[chosen], contexts[chosen]
            cells, upcoming = policy(*(torch.as_tensor(each, device=self._weights.average.device) for each in inputs))
            return cells.numpy(force=True), upcoming.numpy(force=True)

        with torch.inference_mode():
            grids = unmask(predict, np.full((len(rows), *legend.shape), HIDDEN), self._pieces, self._rng)
        self._remember(self._referee.judge(self._referee.rows(grids, prompt=prompts, context=contexts)))
        self._practised += len(rows)

    def _batch(self, examples: Array, reward_model: RewardModel) -> tuple[diffusion.DiffusionBatch, Array]:
        replayed = examples[:0]
        if len(self.replay) >= REPLAY_MIN:
            replayed = self.replay.draw(BATCH_SIZE // 2)[0]
            self._remember(replayed)  # A level costs far more to make than to train on, so it stays until replaced.
        count = BATCH_SIZE - len(replayed)
        shortlist = self._pick(examples, _SHORTLIST * count)
        odds = reward_model.reward(shortlist)
        success = succeeds(replayed)
        rewards = success * reward_model.reward(replayed)
        weights = np.concatenate([np.ones(count), rewards * success.sum() / (rewards.sum() or 1)])
        is_practice = replayed["source"] == NO_SOURCE
        replayed["prompt"][is_practice] = some_of(replayed["prompt"][is_practice], self._rng)
        rows = np.concatenate([self._rng.choice(shortlist, count, p=odds / odds.sum()), replayed])
        grids = diffusion.turn(rows["grid"], self._settings.symmetry, self._rng)
        masked = diffusion.mask(grids, self._pieces, self._rng)
        trials = np.stack([replayed["playable"], np.where(replayed["playable"], agrees(replayed), np.nan)], axis=1)
        successes = np.concatenate([np.full((count, TRIALS), np.nan), trials])
        return diffusion.DiffusionBatch(masked, grids, weights, successes), rows

    def _pick(self, examples: Array, count: int) -> Array:
        return posed(examples[self._rng.integers(len(examples), size=count)], self._rng)
