"""k-means over weighted summaries, for the number of segments that the silhouette prefers, and ids that last."""

from collections.abc import Generator

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from peerloom.trainer.data.examples import Array

SEGMENTS_MAX = 8
SEGMENT_EPISODES_MIN, SEGMENT_SHARE_MIN = 10, 0.02  # A smaller group is no segment, and its mean would hide nobody.
RESTARTS, ITERATIONS_MAX = 6, 50
SILHOUETTE_POINTS = 1000
NEAR_BEST = 0.95  # The live number of segments stays while its silhouette is this share of the best.
OVERLAP_MIN = 0.25  # Of the union of an old segment and a new one, for the new one to inherit the id.


def consistency(first: Array, second: Array) -> Array:
    """Each value's correlation between the halves of an episode. A style lasts, and chance does not."""
    first, second = first - first.mean(0), second - second.mean(0)
    spreads = first.std(0) * second.std(0)
    return np.clip((first * second).mean(0) / np.maximum(spreads, 1e-9), 0, 1)  # type: ignore[no-any-return]


def centres_of(points: Array, labels: Array) -> Array:
    """The mean of each label's points, in the labels' order."""
    return np.stack([points[labels == label].mean(0) for label in np.unique(labels)])


def silhouettes(points: Array, labels: Array) -> Array:
    """How much nearer each point is to its own cluster than to the next, from -1 to 1 (Rousseeuw, 1987)."""
    members = labels[:, None] == np.unique(labels)
    if members.shape[1] < 2:
        return np.zeros(len(points))
    others = members.sum(0) - members
    means = cdist(points, points) @ members / np.maximum(others, 1)
    own, nearest = means[members], np.where(members, np.inf, means).min(1)
    return np.where(others[members], (nearest - own) / np.maximum(np.maximum(own, nearest), 1e-12), 0)


def cluster(points: Array, live: Array | None) -> Generator[None, None, tuple[Array, float]]:
    """Each point's cluster, and the silhouette. `live` are their segments in the live version, if there is one."""
    rng, live_count = np.random.default_rng(0), 0 if live is None else len(np.unique(live))
    found = {1: (np.zeros(len(points), np.int64), 0.0)}
    for count in range(2, SEGMENTS_MAX + 1):
        runs = [_k_means(points, _seeds(points, count, rng)) for _ in range(RESTARTS)]
        if live is not None and count == live_count:  # It goes on from the live segments, unless they are much worse.
            labels, inertia = _k_means(points, centres_of(points, live))
            runs.append((labels, inertia * 0.97))
        smallest = max(SEGMENT_EPISODES_MIN, SEGMENT_SHARE_MIN * len(points))
        if runs := [run for run in runs if np.bincount(run[0], minlength=count).min() >= smallest]:
            labels = min(runs, key=lambda run: run[1])[0]
            found[count] = labels, float(silhouettes(points[:SILHOUETTE_POINTS], labels[:SILHOUETTE_POINTS]).mean())
        yield
    return found[max(found, key=lambda count: found[count][1] / (NEAR_BEST if count == live_count else 1))]


def lasting_ids(labels: Array, live: Array | None, next_id: int) -> Array:
    """Each cluster's id: that of the live segment with most of the same episodes, or else a new one, largest first."""
    sizes = np.bincount(labels)
    ids = np.full(len(sizes), -1, np.int64)
    if live is not None:
        old, members = np.unique(live, return_inverse=True)
        shared = np.zeros((len(sizes), len(old)))
        np.add.at(shared, (labels, members), 1)
        overlap = shared / (sizes[:, None] + shared.sum(0) - shared)
        for new, match in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
            ids[new] = old[match] if overlap[new, match] >= OVERLAP_MIN else -1
    unmatched = [label for label in np.argsort(-sizes, kind="stable") if ids[label] < 0]
    ids[unmatched] = next_id + np.arange(len(unmatched))
    return ids


def _seeds(points: Array, count: int, rng: np.random.Generator) -> Array:
    """k-means++."""
    centres = points[rng.integers(len(points), size=1)]
    while len(centres) < count:
        distances = cdist(points, centres, "sqeuclidean").min(1) + 1e-12
        centres = np.vstack([centres, points[rng.choice(len(points), p=distances / distances.sum())]])
    return centres


def _k_means(points: Array, centres: Array) -> tuple[Array, float]:
    """Lloyd's iterations. Returns the labels, and the sum of squared distances."""
    labels = np.full(len(points), -1)
    for _ in range(ITERATIONS_MAX):
        before, labels = labels, (points @ centres.T - np.square(centres).sum(1) / 2).argmax(1)
        if (labels == before).all():
            break
        members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
        centres = members.T @ points / np.maximum(members.sum(0), 1)[:, None]
    return labels, float(np.square(points - centres[labels]).sum())
