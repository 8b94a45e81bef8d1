"""The rules. A seed fixes the map and the enemies' dice.

The hero sees the tiles nearby, and a compass that points straight at the key and at the door, through walls.
Finding a way round walls and enemies is left to the player. A cell is one index into a grid with a thick wall round it.
"""

import random
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Observation = dict[str, NDArray[Any]]

SIDE = 9  # Of the floor, in tiles.
SIGHT = 3
STRIDE = SIDE + 2 * SIGHT
WALLS = 9
ENEMIES = 2
CHASE_DISTANCE = 3
CHASE_CHANCE = 0.15
TURNS_MAX = 80
UNREACHABLE = 999
CELLS = [(SIGHT + row) * STRIDE + SIGHT + column for row in range(SIDE) for column in range(SIDE)]


class Tile(IntEnum):
    FLOOR = 0
    WALL = 1
    KEY = 2
    DOOR = 3
    ENEMY = 4


class Move(IntEnum):
    UP = 0
    DOWN = 1
    LEFT = 2
    RIGHT = 3
    WAIT = 4


STRIDES = (-STRIDE, STRIDE, -1, 1, 0)  # By Move.


def offset(start: int, end: int) -> tuple[int, int]:
    """Rows down and columns right."""
    return end // STRIDE - start // STRIDE, end % STRIDE - start % STRIDE


def distance(start: int, end: int) -> int:
    rows, columns = offset(start, end)
    return abs(rows) + abs(columns)


class Dungeon:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        while not self._lay_out():
            pass
        self._terrain = np.full(STRIDE * STRIDE, Tile.WALL, np.uint8)
        self._terrain[list(self.floor)] = Tile.FLOOR
        self.has_key = self.won = self.caught = False
        self.turns = 0
        self.last_move = int(Move.WAIT)

    def _lay_out(self) -> bool:
        """Place the hero, key, door, enemies and floor. False if the map is unfair, and must be drawn again."""
        self.hero, self.key, self.door, *others = self._rng.sample(CELLS, 3 + ENEMIES + WALLS)
        self.enemies = others[:ENEMIES]
        self.floor = set(CELLS).difference(others[ENEMIES:])
        if any(distance(self.hero, enemy) <= 2 for enemy in self.enemies):
            return False
        walk = self.walking_distances(self.key)
        return all(3 <= walk[cell] < UNREACHABLE for cell in (self.hero, self.door))

    def walking_distances(self, goal: int) -> list[int]:
        """How many moves each cell is from `goal`, round walls."""
        walk = [UNREACHABLE] * (STRIDE * STRIDE)
        walk[goal] = 0
        queue = [goal]
        for cell in queue:
            for near in (cell - STRIDE, cell + STRIDE, cell - 1, cell + 1):
                if walk[near] == UNREACHABLE and near in self.floor:
                    walk[near] = walk[cell] + 1
                    queue.append(near)
        return walk

    @property
    def over(self) -> bool:
        return self.won or self.caught or self.turns >= TURNS_MAX

    def step(self, move: int) -> float:
        """Play one turn and return its reward. A move into a wall waits."""
        self.turns += 1
        self.last_move = move
        if self.hero + STRIDES[move] in self.floor:
            self.hero += STRIDES[move]
        self.has_key |= self.hero == self.key
        self.caught = self.hero in self.enemies
        self.won = self.has_key and self.hero == self.door and not self.caught
        if not (self.won or self.caught):
            self.enemies = [self._next_cell(enemy) for enemy in self.enemies]
            self.caught = self.hero in self.enemies
        return float(self.won - self.caught)

    def _next_cell(self, enemy: int) -> int:
        choices = [enemy + stride for stride in STRIDES if enemy + stride in self.floor]
        if distance(enemy, self.hero) <= CHASE_DISTANCE and self._rng.random() < CHASE_CHANCE:
            return min(choices, key=lambda cell: distance(cell, self.hero))
        return self._rng.choice(choices)

    def tiles(self, centre: int = STRIDE * STRIDE // 2, reach: int = SIDE // 2 + 1) -> NDArray[np.uint8]:
        """The square of tiles about a cell: by default the whole map with its outer wall. The hero is not drawn."""
        grid = self._terrain.copy()
        grid[self.door] = Tile.DOOR
        if not self.has_key:
            grid[self.key] = Tile.KEY
        for enemy in self.enemies:
            grid[enemy] = Tile.ENEMY
        row, column = divmod(centre, STRIDE)
        return grid.reshape(STRIDE, STRIDE)[row - reach : row + reach + 1, column - reach : column + reach + 1].copy()

    def observe(self) -> Observation:
        """The model's inputs, by field name."""
        return {
            "view": self.tiles(self.hero, SIGHT),
            "key": np.array((0, 0) if self.has_key else offset(self.hero, self.key), np.int8),
            "door": np.array(offset(self.hero, self.door), np.int8),
            "has_key": np.array(self.has_key),
            "last_move": np.array(self.last_move, np.uint8),
        }
