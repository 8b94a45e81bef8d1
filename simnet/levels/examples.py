"""Example dungeons, as a designer's script might make them: random runs of wall, and pieces dropped at random."""

import random
from collections.abc import Iterator

from peerloom.simnet.demo.dungeon.game import SIDE
from peerloom.simnet.levels.judge import judge

TILES = ".#@KDE"
WALLS = range(3, 35)
ENEMIES = (0, 0, 0, 1, 2, 3, 4, 5, 6)


def example_levels(seed: int = 0) -> Iterator[list[str]]:
    """Playable levels without end, with all numbers of walls and of enemies about equally common."""
    rng = random.Random(seed)
    while True:
        walls, enemies = rng.choice(WALLS), rng.choice(ENEMIES)
        while not judge(rows := _sketch(walls, enemies, rng))[0]:
            pass
        yield rows


def _sketch(walls: int, enemies: int, rng: random.Random) -> list[str]:
    tiles: dict[tuple[int, int], str] = {}
    while len(tiles) < walls:
        row, column, down = rng.randrange(SIDE), rng.randrange(SIDE), rng.randrange(2)
        for step in range(min(rng.randint(2, 5), walls - len(tiles))):
            tiles[(row + step * down) % SIDE, (column + step * (1 - down)) % SIDE] = "#"
    ground = [(row, column) for row in range(SIDE) for column in range(SIDE) if (row, column) not in tiles]
    tiles.update(zip(rng.sample(ground, 3 + enemies), "@KD" + "E" * enemies, strict=True))
    return ["".join(tiles.get((row, column), ".") for column in range(SIDE)) for row in range(SIDE)]


def grid_of(rows: list[str]) -> list[list[int]]:
    return [[TILES.index(symbol) for symbol in row] for row in rows]
