"""Simulated players who like one kind of dungeon, and say so with some noise."""

import random
from typing import Any

from peerloom.simnet.demo.dungeon import Player, play
from peerloom.simnet.levels.judge import DrawnDungeon, judge

MOVE_S = 0.4


def play_and_rate(rows: list[str], likes: str, skill: float, rng: random.Random) -> dict[str, Any]:
    """The outcome of one level. `likes` is a phrase of the judge's, and is worth two stars."""
    playable, phrases = judge(rows)
    if not playable:
        return {"finished": False, "time_s": 0.0, "rating": 1}
    game = DrawnDungeon(rows, rng.getrandbits(32))
    moves = sum(1 for _ in play(game, Player(skill, rng.getrandbits(32))))
    stars = rng.gauss(2.0 + 2.0 * (likes in phrases) + 0.5 * game.won, 0.8)
    return {"finished": game.won, "time_s": moves * MOVE_S, "rating": min(5, max(1, round(stars)))}
