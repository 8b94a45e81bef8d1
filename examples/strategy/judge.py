"""A map for two sides, which must be fair. Armies cross plains and forest, but not water or mountains.

A cell is the land of the side whose base is nearer. The sides need about as much land, as many mines, and about as
short a march to their first.
"""

MARCH_MIN = 8  # Between the bases.
LAND_GAP_MAX = 0.2  # Of both sides' land together.

Cell = tuple[int, int]


def judge(rows: list[str]) -> tuple[bool, list[str], dict[str, int], str]:
    land = {(y, x): tile for y, row in enumerate(rows) for x, tile in enumerate(row) if tile not in "~^"}
    reds, blues, mines = ([cell for cell, tile in land.items() if tile == kind] for kind in "AB$")
    if len(reds) != 1 or len(blues) != 1 or not mines:
        return False, [], {}, "it needs one base for each side, and mines"
    red, blue = marches(land, reds[0]), marches(land, blues[0])
    if not all(cell in red for cell in blues + mines):
        return False, [], {}, "a base or a mine is cut off"
    if red[blues[0]] < MARCH_MIN:
        return False, [], {}, "the bases are too near"
    sides = {cell: (red[cell] > blue[cell]) - (red[cell] < blue[cell]) for cell in red}
    if abs(sum(sides.values())) > LAND_GAP_MAX * sum(map(abs, sides.values())):
        return False, [], {}, "one side has much more land"
    firsts = [min(steps[mine] for mine in mines) for steps in (red, blue)]
    if sum(sides[mine] for mine in mines) or abs(firsts[0] - firsts[1]) > 1:
        return False, [], {}, "one side has more mines, or a nearer one"
    phrases = ["many mines" if len(mines) > 3 else "few mines", "near mines" if min(firsts) < 3 else "far mines"]
    return True, phrases, {"march": red[blues[0]]}, ""


def marches(land: dict[Cell, str], base: Cell) -> dict[Cell, int]:
    """The steps to each cell that can be reached."""
    steps, queue = {base: 0}, [base]
    for y, x in queue:
        for cell in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
            if cell in land and cell not in steps:
                steps[cell] = steps[y, x] + 1
                queue.append(cell)
    return steps
