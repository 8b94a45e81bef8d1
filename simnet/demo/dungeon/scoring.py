"""How often a policy wins on maps that no player has seen."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from peerloom.simnet.demo.dungeon.game import Dungeon

UNSEEN_SEEDS = 2**64  # Players take their seeds below this.


def win_rate(policy: Callable[..., Mapping[str, Any]], games: int = 200, *, batched: bool = False) -> float:
    """Call `policy(**observation)["move"]` each turn. With `batched`, each input holds a row for every open game."""
    dungeons = [Dungeon(UNSEEN_SEEDS + number) for number in range(games)]
    if batched:
        while playing := [game for game in dungeons if not game.over]:
            seen = [game.observe() for game in playing]
            moves = policy(**{name: np.stack([each[name] for each in seen]) for name in seen[0]})["move"]
            for game, move in zip(playing, moves, strict=True):
                game.step(int(move))
    for game in dungeons:
        while not game.over:
            game.step(int(policy(**game.observe())["move"]))
    return sum(game.won for game in dungeons) / games
