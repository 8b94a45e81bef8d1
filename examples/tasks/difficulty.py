"""Difficulty: a shooter sizes each wave so that whoever plays wins about two in three."""

import numpy as np
from common import open_node, trained

rng = np.random.default_rng(0)


def staircase(enemies=(), won=(), **_):
    """The fallback: one enemy more after a win, and two fewer after a loss."""
    choice = 8 if len(won) == 0 else int(np.clip(enemies[-1] + (1 if won[-1] else -2), 2, 16))
    return {"choice": choice, "propensity": 1.0}


def play(node, name, skill, waves):
    """One player's session. Returns their mean chance of winning a wave, in percent."""
    challenge, chances = node.model("challenge", fallback=staircase).for_player(name), []
    with node.episode("waves", player=name) as episode:
        for _ in range(waves):
            answer = challenge()
            chances.append(1 / (1 + np.exp((answer["choice"] - skill) / 2)))
            wave = {
                "enemies": answer["choice"],
                "won": rng.random() < chances[-1],
                "accuracy": rng.normal(skill / 20, 0.05),
            }
            episode.record(**wave, propensity=answer["propensity"])
            challenge.remember(**wave)
    return 100 * np.mean(chances)


with open_node() as node:
    for number in range(150):
        play(node, f"player {number}", rng.uniform(4, 16), 20)

    trained(node, "challenge")
    for name, skill in [("A beginner", 5), ("An expert", 15)]:
        play(node, name, skill, 10)
        print(f"{name} now wins {play(node, name, skill, 30):.0f}% of the time")
