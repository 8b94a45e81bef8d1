"""Imitation with two targets: a bot learns to steer and brake as a player does."""

import numpy as np
from common import open_node, trained


def player(offset, drift, bend, speed):
    return float(np.clip(bend - 0.5 * offset - 2 * drift, -1, 1)), bool(abs(bend) * speed**2 > 0.3)


def drive(rng, steps=100):
    """Yields each sample of one lap."""
    offset, drift, bend, speed = rng.normal(0, 0.5), 0.0, 0.0, 1.0
    for _ in range(steps):
        steer, brake = player(offset, drift, bend, speed)
        yield {"offset": offset, "bend": bend, "speed": speed}, {"steer": steer, "brake": brake}
        drift += 0.1 * (steer - bend) + rng.normal(0, 0.02)
        offset, bend = offset + drift, 0.9 * bend + rng.normal(0, 0.15)
        speed += -0.05 if brake else 0.01


with open_node() as node:
    rng = np.random.default_rng(0)
    for _ in range(200):
        with node.episode("driving") as episode:
            for seen, done in drive(rng):
                episode.record(**seen, **done)

    driver = trained(node, "driver")
    errors, agreed = [], []
    for _ in range(10):
        with node.episode("driving", bot=True):  # What it remembers of the step before ends with the lap.
            for seen, done in drive(rng):
                answer = driver(**seen)  # The likeliest action. A bot that plays would call `driver.act`.
                errors.append(abs(answer["steer"] - done["steer"]))
                agreed.append(answer["brake"] == done["brake"])
    print(f"Steering is off by {np.mean(errors):.3f}, and braking agrees on {np.mean(agreed):.0%}")
