"""Anomaly scores: a model of people's mouse movements notices an aimbot, though it has never seen one."""

import numpy as np
from common import open_node, trained

FRAMES = 120


def person(rng):
    """A hand has inertia, and trembles."""
    speed = np.cumsum(rng.normal(0, 1, (FRAMES, 2)), axis=0)
    return speed - speed.mean(0) + rng.normal(0, 0.5, (FRAMES, 2))


def snapping(rng):
    return rng.normal(0, 40, (FRAMES, 2)) * (rng.random((FRAMES, 1)) < 0.15)


def gliding(rng):
    return np.tile(rng.normal(0, 3, 2), (FRAMES, 1))


with open_node() as node:
    rng = np.random.default_rng(0)
    for _ in range(300):
        with node.episode("aiming") as episode:
            episode.record_batch(mouse=person(rng))

    referee = trained(node, "referee")
    for hand in (person, snapping, gliding):
        referee.reset()
        scores = [referee(mouse=mouse)["anomaly"] for mouse in hand(rng)]
        print(f"{hand.__name__}: {np.median(scores):.1f}")
