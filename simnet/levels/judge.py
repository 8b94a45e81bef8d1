"""Whether a drawn dungeon can be played, and what it is like in words."""

from bisect import bisect_right

from peerloom.simnet.demo.dungeon.game import CELLS, UNREACHABLE, Dungeon, distance

# Each property's phrases, and the values at which the second and later ones begin.
PROPERTIES = {
    "enemies": (("no enemies", "few enemies", "many enemies"), (1, 4)),
    "walls": (("few walls", "some walls", "many walls"), (13, 25)),
    "path": (("short path", "medium path", "long path"), (12, 19)),
}


class DrawnDungeon(Dungeon):
    """The game on a given map, which has one hero, one key and one door. The seed is for the enemies' dice."""

    def __init__(self, rows: list[str], seed: int = 0) -> None:
        self._drawing = "".join(rows)
        super().__init__(seed)

    def _lay_out(self) -> bool:
        self.hero, self.key, self.door = (CELLS[self._drawing.index(symbol)] for symbol in "@KD")
        self.enemies = [cell for cell, symbol in zip(CELLS, self._drawing, strict=True) if symbol == "E"]
        self.floor = {cell for cell, symbol in zip(CELLS, self._drawing, strict=True) if symbol != "#"}
        return True


def solve(rows: list[str]) -> int | None:
    """The fewest moves that fetch the key and reach the door. None if the game would not deal this map."""
    return moves if isinstance(moves := _moves_or_fault(rows), int) else None


def fault(rows: list[str]) -> str:
    """Why the game would not deal this map. Empty if it would."""
    return why if isinstance(why := _moves_or_fault(rows), str) else ""


def _moves_or_fault(rows: list[str]) -> int | str:
    for symbol, name in (("@", "hero"), ("K", "key"), ("D", "door")):
        if (count := "".join(rows).count(symbol)) != 1:
            return f"there is {'more than one' if count else 'no'} {name}"
    game = DrawnDungeon(rows)
    walk = game.walking_distances(game.key)
    for name, leg in (("hero", walk[game.hero]), ("door", walk[game.door])):
        if not 3 <= leg < UNREACHABLE:
            return f"the key is {'too near' if leg < 3 else 'walled off from'} the {name}"
    if any(distance(game.hero, enemy) <= 2 for enemy in game.enemies):
        return "an enemy starts too near the hero"
    return walk[game.hero] + walk[game.door]


def judge(rows: list[str]) -> tuple[bool, list[str]]:
    drawing, moves = "".join(rows), solve(rows)
    values = {"enemies": drawing.count("E"), "walls": drawing.count("#"), "path": moves}
    return moves is not None, [
        phrases[bisect_right(starts, value)]
        for name, (phrases, starts) in PROPERTIES.items()
        if (value := values[name]) is not None
    ]
