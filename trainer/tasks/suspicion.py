"""Finds episodes whose moves have nothing to do with what the player saw, as when a client sends false samples.

A sample's gain is how much better the model predicts it than a guess that ignores the inputs. An episode is suspect
when its mean gain is next to nothing, and it is long enough for that not to be chance. Its samples then count for
little, but never for nothing: honest play in a new part of the game is still learned, and is then trusted again.
"""

import numpy as np

from peerloom.trainer.data.examples import EPISODE, OFFSET, Array

GAIN_SHARE = 0.2  # Of the usual gain.
STANDARD_ERRORS = 2.5
SHARE_MAX = 0.25  # If more looks false, the model is at fault and not the players.
SUSPECT_WEIGHT = 0.04
BATCHES_AT_ONCE = 8
RATE = 0.15  # Of the running means.
EPISODES = 2**18
EVIDENCE_MAX = 256  # Samples. Older evidence fades, because the model has changed since.


def is_suspect(means: Array, counts: Array, usual: float, std: float) -> Array:
    """By each episode's mean gain over `counts` samples, where all samples' gains are `usual` ± `std`."""
    far = (usual - means) * np.sqrt(counts) > STANDARD_ERRORS * std
    return far & (means < GAIN_SHARE * usual) & (usual > 0.1 * std)


def suspect_episodes(gains: Array, index: Array) -> Array:
    """For episodes that are all at hand. `index` gives each sample's."""
    counts = np.bincount(index)
    suspect = is_suspect(np.bincount(index, gains) / counts, counts, gains.mean(), gains.std())
    return suspect & (suspect[index].mean() <= SHARE_MAX)  # type: ignore[no-any-return]


def guess_loss(classes: Array) -> Array:
    """Each sample's cross-entropy under the classes' frequencies in these rows."""
    index = classes.astype(np.int64)
    losses: Array = np.log(classes.size / np.bincount(index.ravel())[index])
    return losses if losses.ndim == 1 else losses.reshape(len(classes), -1).mean(1)


class Suspicion:
    """Gathers the evidence on recent episodes from the batches that go by."""

    def __init__(self) -> None:
        self._episodes = np.zeros(EPISODES, np.uint64)
        self._sums, self._counts, self._lengths = np.zeros((3, EPISODES), np.float32)
        self._suspect = np.zeros(EPISODES, np.uint64)  # The episode in each slot, if it is suspect.
        self._recent: list[tuple[Array, Array, Array]] = []
        self._usual = self._std = self.share = 0.0

    def weights(self, rows: Array, gains: Array) -> Array | None:
        """None when no sample of the batch is suspect."""
        episodes = rows[EPISODE].copy()
        self._recent.append((episodes, rows[OFFSET].copy(), gains))
        if len(self._recent) == BATCHES_AT_ONCE:
            self._weigh_evidence(*map(np.concatenate, zip(*self._recent, strict=True)))
            self._recent.clear()
        suspect = self._suspect[episodes % np.uint64(EPISODES)] == episodes
        return np.where(suspect, SUSPECT_WEIGHT, 1) if self.share <= SHARE_MAX and suspect.any() else None

    def _weigh_evidence(self, episodes: Array, offsets: Array, gains: Array) -> None:
        if not np.isfinite(gains).all():
            return
        slots = (episodes % np.uint64(EPISODES)).astype(np.int64)
        new = slots[self._episodes[slots] != episodes]
        self._sums[new] = self._counts[new] = self._lengths[new] = 0
        self._episodes[slots] = episodes
        np.add.at(self._sums, slots, gains.astype(np.float32))
        np.add.at(self._counts, slots, np.float32(1))
        np.maximum.at(self._lengths, slots, (offsets + 1).clip(max=EVIDENCE_MAX).astype(np.float32))
        # A sample that comes round again in a later epoch is not more evidence.
        means, counts = self._sums[slots] / self._counts[slots], np.minimum(self._counts[slots], self._lengths[slots])
        self._sums[slots], self._counts[slots] = means * counts, counts
        self._usual += RATE * (float(gains.mean()) - self._usual)
        self._std += RATE * (float(gains.std()) - self._std)
        suspect = is_suspect(means, counts, self._usual, self._std)
        self._suspect[slots] = episodes * suspect
        self.share += RATE * (float(suspect.mean()) - self.share)
