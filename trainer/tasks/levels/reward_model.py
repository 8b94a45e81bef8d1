"""What players like, fitted to their feedback so that it extends to levels that no one has played.

It is a ridge regression on a level's phrases, and on their products with the player's context. The ridge keeps a
handful of ratings from counting for much.
"""

import numpy as np

from peerloom.node.models.generators.sampling import Array

RIDGE = 10.0  # In ratings.
# A level that is liked one standard deviation more is imitated e times as often for each so many ratings. Under a fixed
# tilt, the first release after feedback would reach the final mix of levels, and no later one could be better.
RATINGS_PER_TILT = 400
TILT_MAX = 2.5
LIKING_MAX = 1.5  # In standard deviations. It bounds how far feedback can narrow the generator.


class RewardModel:
    def __init__(self, played: Array) -> None:
        """`played` holds judged levels with feedback."""
        self._phrases = np.setdiff1d(played["description"], [0])
        self._tilt = min(len(played) / RATINGS_PER_TILT, TILT_MAX)
        self._usual = self._marks(played).sum(axis=0) / max(len(played), 1)
        # Context alone explains who rates generously, which is no merit of the level.
        inputs = np.concatenate([self._features(played), played["context"]], axis=1).astype(np.float64)
        weights = np.linalg.solve(inputs.T @ inputs + RIDGE * np.eye(inputs.shape[1]), inputs.T @ played["feedback"])
        self._weights = weights[: -played["context"].shape[1]]

    def liking(self, rows: Array) -> Array:
        """Expected feedback, in standard deviations from the mean. A level's own counts for half, where it has some."""
        expected = self._features(rows) @ self._weights
        own = np.where(np.isnan(rows["feedback"]), expected, rows["feedback"])
        return np.asarray(np.clip((expected + own) / 2, -LIKING_MAX, LIKING_MAX))

    def reward(self, rows: Array) -> Array:
        return np.asarray(np.exp(self._tilt * self.liking(rows)))

    def by_phrase(self) -> dict[int, float]:
        """How much each phrase adds to the liking of a middling player."""
        return dict(zip(self._phrases.tolist(), self._weights[: len(self._phrases)].tolist(), strict=True))

    def _marks(self, rows: Array) -> Array:
        return np.asarray((rows["description"][:, :, None] == self._phrases).any(axis=1), np.float32)

    def _features(self, rows: Array) -> Array:
        marks = self._marks(rows) - self._usual
        return np.concatenate([marks, *(marks * trait[:, None] for trait in rows["context"].T[1:])], axis=1)
