"""Prediction of an outcome: a rhythm game guesses from the first notes who will clear a song, and sets the tempo."""

import numpy as np
from common import open_node, trained

with open_node() as node:
    rng = np.random.default_rng(0)
    for _ in range(1000):
        late_ms = rng.normal(0, rng.uniform(10, 70), size=30)
        with node.episode("songs") as episode:
            episode.record_batch(late_ms=late_ms)
            episode.outcome(cleared=bool((abs(late_ms) > 60).sum() <= 3))

    skill = trained(node, "skill")
    for name, sloppiness_ms in [("An expert", 15), ("A beginner", 65)]:
        skill.reset()
        for late_ms in rng.normal(0, sloppiness_ms, size=12):
            chance = skill(late_ms=late_ms)["probabilities"][1]
        print(f"{name} clears the song with chance {chance:.2f}, so the tempo goes {'up' if chance > 0.5 else 'down'}")
