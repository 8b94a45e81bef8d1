"""Scores a version for the release gate, by generating as a player's machine would. Nothing here needs torch.

Every version answers the same prompts with the same seed. A level that repeats another earns nothing, so a version
that has lost its variety loses to one that has not.

A game that shipped with 0.2.0 cannot repair a level, and gets the first draft. So a version that 0.2.0 trained is
scored by `draft_reward` alone, and one that would replace it is compared on that.
"""

import math

import numpy as np
from msgspec.structs import replace

from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models import Session, Version
from peerloom.node.models.generators.generator import Sampler, prompt_numbers
from peerloom.node.models.generators.sampling import HIDDEN, Array
from peerloom.trainer.candidate import Score
from peerloom.trainer.tasks.levels.dataset import LevelDataset
from peerloom.trainer.tasks.levels.judging import Referee, agrees, posed, succeeds
from peerloom.trainer.tasks.levels.reward_model import LIKING_MAX

QUESTIONS = 256
DISTINCT_SHARE = 0.05  # Of its cells, in which a level must differ from every other.
_BATCH_SIZE = 32
_REMEMBERED = 3  # Versions: the live one, the candidate, and what its diff made of it.


def differences(grids: Array, others: Array) -> Array:
    """For each grid, the number of cells in which it differs from each of `others`."""
    tiles = np.arange(max(grids.max(), others.max()) + 1)
    ours, theirs = ((each[..., None] == tiles).reshape(len(each), -1).astype(np.float32) for each in (grids, others))
    return np.asarray(grids[0].size - ours @ theirs.T)


def _distinct(grids: Array) -> Array:
    """Which grids differ enough from all those before them."""
    alike = differences(grids, grids) < math.ceil(DISTINCT_SHARE * grids[0].size)
    return np.asarray(~np.tril(alike, -1).any(axis=1))


class LevelEvaluator:
    def __init__(self, dataset: LevelDataset, referee: Referee) -> None:
        self._dataset, self._referee = dataset, referee
        self._answers: dict[tuple[str, bytes], dict[str, Array]] = {}
        self._scores_drafts = False  # Whether a version of 0.2.0 has been judged. The gate judges the stable one first.

    def judge(self, version: Version) -> Score | None:
        """None if there are no examples to take prompts from, or the version is no generator of these levels."""
        if not len(self._dataset.examples):
            return None
        questions = posed(np.resize(self._dataset.examples[:QUESTIONS], QUESTIONS), np.random.default_rng(0))
        questions["prompt"][::2] = 0  # What players like can only show where the prompt leaves room.
        key = version.hash, questions["prompt"].tobytes()
        try:
            answers = self._answers.pop(key) if key in self._answers else self._answer(version, questions)
        except PeerloomError:
            return None
        if not answers:
            return None
        self._answers = dict([*self._answers.items(), (key, answers)][-_REMEMBERED:])
        rows = next(iter(answers.values()))
        measures = {name: self._rewards(each) for name, each in answers.items()}
        measures |= {"playable": rows["playable"], "agreement": agrees(rows), "distinct": _distinct(rows["grid"])}
        totals = {name: values.astype(np.float64) for name, values in measures.items()}
        return Score(np.arange(QUESTIONS, dtype=np.uint64), np.ones(QUESTIONS), totals, is_sampled=True)

    def _rewards(self, rows: Array) -> Array:
        liking = self._dataset.reward_model.liking(rows) / (2 * LIKING_MAX)
        return np.asarray(succeeds(rows) * _distinct(rows["grid"]) * (1 + liking))

    def _answer(self, version: Version, questions: Array) -> dict[str, Array]:
        """The judged levels, by the name of the measure that they count for. Empty for another game's generator."""
        sampler, legend = Sampler(Session(version), version.hash), self._referee.legend
        theirs = sampler.legend
        if any(getattr(theirs, name) != getattr(legend, name) for name in ("shape", "tiles", "slots", "traits")):
            return {}
        self._scores_drafts |= not theirs.has_critic
        answers = {"reward": self._generate(sampler, questions)} if theirs.has_critic else {}
        if self._scores_drafts:
            sampler.legend = replace(theirs, has_critic=False)
            answers["draft_reward"] = self._generate(sampler, questions)
        return answers

    def _generate(self, sampler: Sampler, questions: Array) -> Array:
        legend, theirs, rng = self._referee.legend, sampler.legend, np.random.default_rng(0)
        parts = []
        for part in np.split(questions, QUESTIONS // _BATCH_SIZE):
            asked = ([legend.phrases[number - 1] for number in prompt if number] for prompt in part["prompt"])
            prompts = np.array([prompt_numbers(theirs, phrases) for phrases in asked])
            grids = sampler.grids(np.full(part["grid"].shape, HIDDEN), prompts, part["context"].copy(), rng)
            parts.append(self._referee.rows(grids, prompt=part["prompt"], context=part["context"]))
        return self._referee.judge(np.concatenate(parts))
