"""A game small enough to learn in seconds: a hero and coins on a 4×4 grid. The hero must not start beside a coin."""

import random

import numpy as np
import pytest

from tests.support.training import OfflineStudio

PROJECT = """
name = "coins"
[streams.levels.fields]
grid = { dtype = "uint8", shape = [4, 4], classes = 4 }
prompt = { dtype = "text", default = "" }
skill = { dtype = "float32", min = 0, max = 1 }
[streams.levels.outcome]
rating = { dtype = "uint8", min = 1, max = 5 }
[models.levels]
task = "levels"
stream = "levels"
target = "grid"
inputs = ["skill"]
[models.levels.generator]
judge = "judge:judge"
tiles = [".", "#", "@", "o"]
pieces = ["@", "o"]
symmetry = "all"
prompt = "prompt"
feedback = { rating = 1 }
width = 8
steps = 400
"""
JUDGE = """
def judge(rows):
    heroes, coins = ([(y, x) for y in range(4) for x in range(4) if rows[y][x] == tile] for tile in "@o")
    (row, column), = heroes
    return all(abs(row - y) + abs(column - x) > 1 for y, x in coins), ["rich" if len(coins) > 1 else "poor"]
"""


def sketches(count, seed=0):
    """About half are playable."""
    rng = random.Random(seed)
    tiles = ([2, *[3] * rng.choice([1, 3]), *[1] * 5, *[0] * 16][:16] for _ in range(count))
    return np.array([rng.sample(each, 16) for each in tiles], np.uint8).reshape(-1, 4, 4)


def columns(grids, prompt="", skill=0.5):
    return {"grid": grids, "prompt": np.full(len(grids), prompt), "skill": np.full(len(grids), skill)}


def is_rich(grids):
    return (grids == 3).sum(axis=(-1, -2)) > 1


def rated(count, *, rich, skill=0.5):
    """Played levels, by someone who likes either the rich ones or the others."""
    return [
        (columns(grid[None], skill=skill), {"rating": 2 + 3 * (is_rich(grid) == rich)}) for grid in sketches(count, 1)
    ]


@pytest.fixture
def room(tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    with OfflineStudio(tmp_path, PROJECT) as room:
        room.add([(columns(sketches(600)), {})])
        yield room
