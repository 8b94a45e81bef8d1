"""Plays the built-in dungeon for the page. Other games' rules are not known here, so their levels cannot be played."""

from typing import Annotated, Any

import msgspec

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Count, Message
from peerloom.node.models.generators.legend import Legend
from peerloom.simnet.demo.dungeon.game import CELLS, SIDE, TURNS_MAX, Move
from peerloom.simnet.levels.examples import TILES
from peerloom.simnet.levels.judge import DrawnDungeon, fault


class Game(Message):
    rows: list[str]
    seed: Count
    moves: Annotated[list[Move], msgspec.Meta(max_length=TURNS_MAX)]


def is_dungeon(legend: Legend) -> bool:
    return (legend.shape, legend.tiles) == ((SIDE, SIDE), tuple(TILES))


def replay(game: Game) -> dict[str, Any]:
    """Where the moves lead. `origins` maps each cell that the hero or an enemy is on to the one that it started on."""
    if why := (fault(game.rows) if [len(row) for row in game.rows] == [SIDE] * SIDE else "it is no dungeon"):
        raise UsageError(f"this level cannot be played: {why}")
    dungeon = DrawnDungeon(game.rows, game.seed)
    starts = [dungeon.hero, *dungeon.enemies]
    for move in game.moves:
        if not dungeon.over:
            dungeon.step(move)
    marks = {dungeon.door: "D"} | ({} if dungeon.has_key else {dungeon.key: "K"})
    marks |= {dungeon.hero: "@"} | dict.fromkeys(dungeon.enemies, "E")
    drawing = "".join(marks.get(cell, "." if cell in dungeon.floor else "#") for cell in CELLS)
    journeys = zip([dungeon.hero, *dungeon.enemies], starts, strict=True)
    return {
        "rows": [drawing[start : start + SIDE] for start in range(0, len(drawing), SIDE)],
        "origins": {CELLS.index(now): CELLS.index(start) for now, start in journeys},
        "turns_max": TURNS_MAX,
        **{name: getattr(dungeon, name) for name in ("turns", "has_key", "won", "caught", "over")},
    }
