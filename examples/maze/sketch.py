"""Draws a maze by a depth-first walk, and opens a few more walls."""

import random

SIDE = 11


def sketch(rng: random.Random) -> list[str]:
    rooms = [(y, x) for y in range(1, SIDE, 2) for x in range(1, SIDE, 2)]
    trail = [rng.choice(rooms)]
    tiles = {trail[0]: "."}
    while trail:
        y, x = trail[-1]
        if ahead := [c for c in ((y - 2, x), (y + 2, x), (y, x - 2), (y, x + 2)) if c in rooms and c not in tiles]:
            trail.append(room := rng.choice(ahead))
            tiles[room] = tiles[(y + room[0]) // 2, (x + room[1]) // 2] = "."
        else:
            trail.pop()
    walls = [(y, x) for y in range(1, SIDE - 1) for x in range(1, SIDE - 1) if (y + x) % 2 and (y, x) not in tiles]
    tiles |= dict.fromkeys(rng.sample(walls, rng.choice([0, 0, 0, 1, 2, 3, 4])), ".")
    tiles |= zip(rng.sample(list(tiles), 2), "SG", strict=True)
    return ["".join(tiles.get((y, x), "#") for x in range(SIDE)) for y in range(SIDE)]
