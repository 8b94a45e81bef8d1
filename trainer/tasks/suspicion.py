"""Finds episodes whose moves have nothing to do with what the player saw, as when a client sends false samples.

A sample's gain is how much better the model predicts it than a guess that ignores the inputs. An episode is suspect
when its mean gain is next to nothing, and it is long enough for that not to be chance. Its samples then count for
little, but never for nothing: honest play in a new part of the game is still learned, and is then trusted again.
"""

import numpy as np

from peerloom.trainer.tasks.examples import EPISODE, OFFSET, Array

GAIN_SHARE = 0.2  # Of the usual gain.
STANDARD_ERRORS = 2.5
SHARE_MAX = 0.25  # If more looks false, the model is at fault and not the players.
SUSPECT_WEIGHT = 0.1
EPISODES = 2**18
EVIDENCE_MAX = 256  # Samples. Older evidence fades, because the model has changed since.


def is_suspect(means: Array, counts: Array, usual: float, spread: float) -> Array:
    """By each episode's mean gain over `counts` samples, where all samples' gains are `usual` ± `spread`."""
    far = (usual - means) * np.sqrt(counts) > STANDARD_ERRORS * spread
    return far & (means < GAIN_SHARE * usual) & (usual > 0.1 * spread)


def suspect_episodes(gains: Array, index: Array) -> Array:
    """For episodes that are all at hand. `index` gives each sample's."""
    counts = np.bincount(index)
    suspect = is_suspect(np.bincount(index, gains) / counts, counts, gains.mean(), gains.std())
    return suspect & (suspect[index].mean() <= SHARE_MAX)  # type: ignore[no-any-return]


def guess_loss(classes: Array) -> Array:
    """Each sample's cross-entropy under the classes' frequencies in these rows."""
    _, index, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return -np.log(counts / classes.size)[index].reshape(len(classes), -1).mean(1)  # type: ignore[no-any-return]


class Suspicion:
    """Gathers the evidence on recent episodes from the batches that go by."""

    def __init__(self) -> None:
        self._episodes = np.zeros(EPISODES, np.uint64)
        self._sums, self._counts, self._lengths = np.zeros((3, EPISODES), np.float32)
        self._usual = self._spread = self.share = 0.0

    def weights(self, rows: Array, gains: Array) -> Array | None:
        """None when no sample of the batch is suspect."""
        if not np.isfinite(gains).all():
            return None
        slots = (rows[EPISODE] % np.uint64(EPISODES)).astype(np.int64)
        new = slots[self._episodes[slots] != rows[EPISODE]]
        self._sums[new] = self._counts[new] = self._lengths[new] = 0
        self._episodes[slots] = rows[EPISODE]
        np.add.at(self._sums, slots, gains.astype(np.float32))
        np.add.at(self._counts, slots, np.float32(1))
        np.maximum.at(self._lengths, slots, (rows[OFFSET] + 1).clip(max=EVIDENCE_MAX).astype(np.float32))
        # A sample that comes round again in a later pass is not more evidence.
        means, counts = self._sums[slots] / self._counts[slots], np.minimum(self._counts[slots], self._lengths[slots])
        self._sums[slots], self._counts[slots] = means * counts, counts
        self._usual += 0.02 * (float(gains.mean()) - self._usual)
        self._spread += 0.02 * (float(gains.std()) - self._spread)
        suspect = is_suspect(means, counts, self._usual, self._spread)
        self.share += 0.02 * (float(suspect.mean()) - self.share)
        if self.share > SHARE_MAX or not suspect.any():
            return None
        return np.where(suspect, SUSPECT_WEIGHT, 1).astype(np.float32)
