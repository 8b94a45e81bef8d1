"""Recommendation: a mission board suggests what to play next, from a history that never leaves the device."""

import numpy as np
from common import open_node, trained

KINDS = np.arange(60).reshape(3, 20)  # Races, puzzles and battles.


def in_order(mission=(), offered=range(60)):
    """The fallback, which answers until a model has come."""
    return {"items": [each for each in offered if each not in mission]}


with open_node() as node:
    rng = np.random.default_rng(0)
    for _ in range(600):  # Each episode is one player's missions.
        with node.episode("played") as episode:
            episode.record_batch(mission=[*rng.choice(rng.choice(KINDS), 6, replace=False), rng.integers(60)])

    board = node.model("next", fallback=in_order)
    for puzzle in (23, 31):
        board.remember(mission=puzzle)
    print(f"The fallback suggests mission {board(offered=[4, 23, 27, 45])['items'][0]}")

    trained(node, "next")
    print(f"The model suggests mission {board(offered=[4, 23, 27, 45])['items'][0]}")
    print(f"Of its first ten, {np.isin(board()['items'][:10], KINDS[1]).sum()} are puzzles")
