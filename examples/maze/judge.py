"""A maze has an outer wall, corridors one cell wide, no part that is cut off, and a goal well away from the start."""

PATH_MIN = 8


def judge(rows: list[str]) -> tuple[bool, list[str], dict[str, int], str]:
    tiles = {(y, x): tile for y, row in enumerate(rows) for x, tile in enumerate(row) if tile != "#"}
    starts, goals = ([cell for cell, tile in tiles.items() if tile == kind] for kind in "SG")
    if len(starts) != 1 or len(goals) != 1:
        return False, [], {}, "it needs one start and one goal"
    if any(y in (0, len(rows) - 1) or x in (0, len(rows[0]) - 1) for y, x in tiles):
        return False, [], {}, "the outer wall has a hole"
    if any((y + 1, x) in tiles and (y, x + 1) in tiles and (y + 1, x + 1) in tiles for y, x in tiles):
        return False, [], {}, "a corridor is two cells wide"
    steps, queue = {starts[0]: 0}, [starts[0]]
    for y, x in queue:
        for cell in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
            if cell in tiles and cell not in steps:
                steps[cell] = steps[y, x] + 1
                queue.append(cell)
    if len(steps) < len(tiles):
        return False, [], {}, "a part is cut off"
    if (path := steps[goals[0]]) < PATH_MIN:
        return False, [], {}, "the goal is too near the start"
    loops = sum(((y + 1, x) in tiles) + ((y, x + 1) in tiles) for y, x in tiles) - len(tiles) + 1
    return True, ["no loops" if loops == 0 else "few loops" if loops < 3 else "many loops"], {"path": path}, ""
