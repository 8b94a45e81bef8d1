"""Makes the generator's batches: levels to imitate, judged levels to criticize and repair, and descriptions.

Examples are imitated as often as players would like them, and those of rare kinds a little more. A few of the levels
that are imitated are the generator's own successes. More would let its leanings grow, and cost variety.

The judged levels are spoiled examples and, from practice, what the search itself comes across, which is where the
critic's mistakes matter. The replay buffer holds each result apart and gives as many of each, so rare failures are
still studied.
"""

from typing import Any

import numpy as np
import torch

from peerloom.node.models.generators.sampling import HIDDEN, Array
from peerloom.node.models.generators.search import Effort, search
from peerloom.node.models.generators.slots import possible_values
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.trainer.data.buffers import BalancedBuffers
from peerloom.trainer.data.examples import source_of
from peerloom.trainer.data.loader import Loader
from peerloom.trainer.tasks.base import TrainingContext, Weights
from peerloom.trainer.tasks.levels import critic, diffusion
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.levels.judging import NO_SOURCE, Referee, posed, some_of, succeeds
from peerloom.trainer.tasks.levels.objective import LevelBatch, LevelObjective
from peerloom.trainer.tasks.levels.record_network import RecordNetwork
from peerloom.trainer.tasks.levels.schedule import StepBudget
from peerloom.trainer.tasks.levels.survey import survey

EXAMPLES, OWN_LEVELS = 26, 3  # Imitated in a batch.
JUDGED = 12  # In a batch, for each result.
DESCRIPTIONS = 128
CHARACTERS_PER_LEVEL = 4  # Batches of characters are this many times as large, since one costs so much less.
SPOILED_LEVELS, SPOIL_EVERY_STEPS = 96, 8
WARM_UP_SHARE = 0.25  # Of `steps`, with no practice. Before that, failures are too obvious to teach anything.
PRACTICE_LEVELS, PRACTICE_EVERY_STEPS = 48, 50
PRACTICE_EFFORT = Effort(drafts=1, rounds=5)
PRACTICE_CANDIDATES = 6  # Judged for each level, on average.
RESULTS = ("unplayable", "untrue", "successes", "finished")  # The last are the successes that a search ended with.
REPLAY_CAPACITY = 2000  # For each result.
SURVEYED_CELLS = 100_000
_FINISHED = RESULTS.index("finished")
_SHORTLIST = 512  # Examples, from which a batch's are chosen by their reward.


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
        self._practised, self._surveyed, self.busy = 0, 0, True
        self._places, self._scale = np.zeros(0), CHARACTERS_PER_LEVEL if referee.legend.slots else 1

    @property
    def is_filling(self) -> bool:
        return self.busy

    def follow(self) -> bool:
        self._dataset.follow()
        erased, self._dataset.erased = self._dataset.erased, []
        if erased:
            self.replay.erase(np.array(erased))
            self._surveyed = 0
        return bool(erased)

    def next(self, *, may_repeat: bool) -> LevelBatch | None:
        dataset, settings, steps = self._dataset, self._settings, self._weights.steps
        self.busy = dataset.work() or self._budget.earn(dataset, steps)
        self.samples = len(dataset.examples)
        while dataset.fresh:
            self._remember(dataset.fresh.pop(), finished=True)
        if self.busy or not may_repeat or not self.samples:
            return None
        if self.samples >= 2 * self._surveyed:
            self._survey(dataset.examples)
        if not steps % SPOIL_EVERY_STEPS or not self.replay.levels[:_FINISHED].any():
            self._spoil(self._scale * SPOILED_LEVELS)
        if settings.practice and steps >= WARM_UP_SHARE * settings.steps and not steps % PRACTICE_EVERY_STEPS:
            self._practise()
        return self._batch()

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
            "encoder_error": dataset.glossary.error,
            "unknown_parts": sorted(dataset.unknown_parts),
        }

    def close(self) -> None:
        self.replay.close()

    def _remember(self, rows: Array, *, finished: bool = False) -> None:
        self.replay.add(rows, rows["playable"] + succeeds(rows) * (1 + finished), rows["source"])

    def _survey(self, examples: Array) -> None:
        """Before the first step, and whenever the examples have doubled."""
        legend, self._surveyed = self._referee.legend, len(examples)
        self._places = critic.usual_places(examples["grid"], legend.classes)
        network = self._weights.live.network
        if isinstance(network, RecordNetwork):  # A character has no paths to survey.
            self._places *= possible_values(legend.slots)
            return
        judged = self._spoil(max(min(SURVEYED_CELLS // examples["grid"][0].size, len(examples)), SPOILED_LEVELS))
        survey(network.features, legend, examples, judged)
        self._weights.average.network.get_submodule("features").load_state_dict(network.features.state_dict())

    def _spoil(self, count: int) -> Array:
        rows = self._pick(count)
        rows["grid"] = critic.spoil(rows["grid"], self._places, self._rng)
        self._remember(self._referee.judge(rows))
        return rows

    def _practise(self) -> None:
        """Search for the descriptions of some examples, and keep the results and some of the candidates."""
        asked, referee, objective = self._pick(PRACTICE_LEVELS), self._referee, self._weights.average
        prompts, contexts = asked["description"].astype(np.int64), asked["context"].copy()
        seen: list[tuple[Array, Array]] = []

        def network(rows: Array, grids: Array, prompts: Array) -> tuple[Array, Array]:
            is_finished = (grids >= 0).all(axis=(1, 2))
            seen.append((rows[is_finished], grids[is_finished]))
            cells, upcoming = objective.network.outputs(*objective.tensors(grids, prompts, contexts[rows]))
            return cells.numpy(force=True), upcoming.numpy(force=True)

        starts, avoided = np.full(asked["grid"].shape, HIDDEN), np.zeros_like(asked["true"])
        with torch.inference_mode():
            grids = search(network, starts, prompts, avoided, self._pieces, self._rng, PRACTICE_EFFORT)
        results = referee.judge(referee.rows(grids, prompt=prompts, context=contexts))
        owners, grids = map(np.concatenate, zip(*seen, strict=True))
        chosen = self._rng.permutation(len(owners))[: PRACTICE_CANDIDATES * len(asked)]
        candidates = results[owners[chosen]]
        candidates["goal"] = np.where(succeeds(candidates)[:, None, None], candidates["grid"], grids[chosen])
        candidates["grid"] = grids[chosen]
        self._remember(referee.judge(candidates))
        self._remember(results, finished=True)
        self._practised += len(asked)

    def _batch(self) -> LevelBatch:
        rng, reward_model = self._rng, self._dataset.reward_model
        replayed, results = self.replay.draw(self._scale * JUDGED * int(np.count_nonzero(self.replay.levels)))
        self.replay.add(replayed, results, replayed["source"])  # A level costs more to make than to train on.
        own, judged = replayed[results == _FINISHED][: self._scale * OWN_LEVELS], replayed[results != _FINISHED]
        own["prompt"] = np.where(own["source"][:, None] == NO_SOURCE, some_of(own["description"], rng), own["prompt"])
        shortlist = self._pick(_SHORTLIST)
        odds, rewards = reward_model.reward(shortlist), reward_model.reward(own)
        liked = shortlist[rng.choice(_SHORTLIST, DESCRIPTIONS, p=odds / odds.sum())]
        imitated = np.concatenate([liked[: self._scale * EXAMPLES], own])
        weights = np.concatenate([np.ones(self._scale * EXAMPLES), rewards * len(own) / (rewards.sum() or 1)])
        grids = diffusion.turn(imitated["grid"], self._settings.symmetry, rng)
        pairs = diffusion.turn(np.stack([judged["grid"], judged["goal"]], axis=3), self._settings.symmetry, rng)
        judged["grid"], judged["goal"] = pairs[..., 0], pairs[..., 1]
        masked = diffusion.DiffusionBatch(diffusion.mask(grids, self._pieces, rng), grids, weights)
        prompts, rest = diffusion.partial_prompts(liked["description"], rng)
        return LevelBatch(imitated, masked, judged, (prompts, liked["context"].copy(), rest))

    def _pick(self, count: int) -> Array:
        return posed(self._dataset.draw(count, self._rng), self._rng)
