"""Scripted stand-ins for people, from reckless to careful."""

import random
from collections.abc import Iterator
from typing import Any

from peerloom.simnet.demo.dungeon.game import STRIDES, UNREACHABLE, Dungeon, Move, Tile, distance

DANGER = {0: 200.0, 1: 100.0, 2: 0.5}  # What ending a move this near an enemy costs, in moves.
DEAD_END = 10.0  # And what it costs to be in a dead end then.
BLUNDER_CHANCE = 0.25  # At skill 0.


class Player:
    """Knows the map and takes the shortest way. With less skill, it overlooks enemies and blunders more often."""

    def __init__(self, skill: float = 1.0, seed: int = 0) -> None:
        self.skill = skill
        self._rng = random.Random(seed)
        self._plan: tuple[Dungeon, int] | None = None
        self._walk: list[int] = []

    def move(self, game: Dungeon) -> int:
        goal = game.door if game.has_key else game.key
        if self._plan != (game, goal):
            self._plan, self._walk = (game, goal), game.walking_distances(goal)
        if self._rng.random() < BLUNDER_CHANCE * (1 - self.skill):
            return self._rng.randrange(len(Move))
        enemies = game.enemies if self._rng.random() < self.skill else []

        def cost(move: int) -> float:
            cell = game.hero + STRIDES[move]
            if self._walk[cell] == UNREACHABLE:
                return UNREACHABLE
            danger = sum(DANGER.get(distance(cell, enemy), 0.0) for enemy in enemies)
            if danger and sum(cell + stride in game.floor for stride in STRIDES[: Move.WAIT]) <= 1:
                danger += DEAD_END
            return self._walk[cell] + danger

        return min(range(len(Move)), key=cost)


def play(game: Dungeon, player: Player) -> Iterator[dict[str, Any]]:
    """Play to the end, yielding each sample as `episode.record` takes it. The outcome is then `won=game.won`."""
    while not game.over:
        observation = game.observe()
        move = player.move(game)
        yield {**observation, "move": move, "reward": game.step(move)}


def random_policy(**observation: Any) -> dict[str, int]:
    """A fallback that knows nothing. Its dice are the observation, so a score can be repeated."""
    return {"move": random.Random(b"".join(value.tobytes() for value in observation.values())).randrange(Move.WAIT)}


def scripted_policy(*, view: Any, key: Any, door: Any, has_key: Any, **_: Any) -> dict[str, int]:
    """A fallback that follows the compass, turning aside only from a wall or an enemy straight ahead."""
    rows, columns = door if has_key else key
    middle = len(view) // 2
    ahead = (view[middle - 1, middle], view[middle + 1, middle], view[middle, middle - 1], view[middle, middle + 1])
    gains = (-rows, rows, -columns, columns)
    return {"move": max(range(Move.WAIT), key=lambda move: (ahead[move] not in (Tile.WALL, Tile.ENEMY), gains[move]))}
