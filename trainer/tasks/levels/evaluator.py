"""Scores a version for the release gate, by generating as a player's machine would. Nothing here needs torch.

Every version answers the same prompts with the same seed. A level that repeats another earns nothing, so a version
that has lost its variety loses to one that has not.
"""

import math

import numpy as np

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


class LevelEvaluator:
    def __init__(self, dataset: LevelDataset, referee: Referee) -> None:
        self._dataset, self._referee = dataset, referee
        self._answers: dict[tuple[str, bytes], Array] = {}

    def judge(self, version: Version) -> Score | None:
        """None if there are no examples to take prompts from, or the version is no generator of these levels."""
        if not len(self._dataset.examples):
            return None
        questions = posed(np.resize(self._dataset.examples[:QUESTIONS], QUESTIONS), np.random.default_rng(0))
        questions["prompt"][::2] = 0  # What players like can only show where the prompt leaves room.
        key = version.hash, questions["prompt"].tobytes()
        try:
            rows = self._answers.pop(key) if key in self._answers else self._answer(version, questions)
        except PeerloomError:
            return None
        if rows is None:
            return None
        self._answers = dict([*self._answers.items(), (key, rows)][-_REMEMBERED:])
        grids = rows["grid"]
        distinct = ~np.tril(differences(grids, grids) < math.ceil(DISTINCT_SHARE * grids[0].size), -1).any(axis=1)
        measures = {
            "reward": succeeds(rows) * distinct * (1 + self._dataset.reward_model.liking(rows) / (2 * LIKING_MAX)),
            "playable": rows["playable"],
            "agreement": agrees(rows),
            "distinct": distinct,
        }
        totals = {name: values.astype(np.float64) for name, values in measures.items()}
        return Score(np.arange(QUESTIONS, dtype=np.uint64), np.ones(QUESTIONS), totals, is_sampled=True)

    def _answer(self, version: Version, questions: Array) -> Array | None:
        sampler, legend = Sampler(Session(version), version.hash), self._referee.legend
        theirs, rng = sampler.legend, np.random.default_rng(0)
        if any(getattr(theirs, name) != getattr(legend, name) for name in ("shape", "tiles", "slots", "traits")):
            return None
        parts = []
        for part in np.split(questions, QUESTIONS // _BATCH_SIZE):
            asked = ([legend.phrases[number - 1] for number in prompt if number] for prompt in part["prompt"])
            prompts = np.array([prompt_numbers(theirs, phrases) for phrases in asked])
            grids = sampler.grids(np.full(part["grid"].shape, HIDDEN), prompts, part["context"].copy(), rng)
            parts.append(self._referee.rows(grids, prompt=part["prompt"], context=part["context"]))
        return self._referee.judge(np.concatenate(parts))
