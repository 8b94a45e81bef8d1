"""Draws patches of terrain, a base near each end, and pairs of mines about as far from each. No map is mirrored."""

import random

HEIGHT, WIDTH = 8, 11


def sketch(rng: random.Random) -> list[str]:
    tiles = {}
    for tile in "ff~^" + "".join(rng.choices("~^", k=rng.randint(0, 4))):
        y, x = rng.randrange(HEIGHT), rng.randrange(WIDTH)
        for _ in range(rng.randint(4, 9)):
            tiles[y, x] = tile
            down, right = rng.choice([(0, 1), (0, -1), (1, 0), (-1, 0)])
            y, x = y + down, x + right
    plains = [(y, x) for y in range(HEIGHT) for x in range(WIDTH) if (y, x) not in tiles]
    plains = sorted(plains, key=lambda cell: cell[1])
    bases = rng.choice(plains[:16]), rng.choice(plains[-16:])
    for _ in range(rng.randint(1, 2)):
        steps = rng.randint(1, 5)
        for y, x in bases:
            tiles[min(plains, key=lambda c: abs(abs(c[0] - y) + abs(c[1] - x) - steps) + rng.random())] = "$"
    tiles |= zip(bases, "AB", strict=True)
    return ["".join(tiles.get((y, x), ".") for x in range(WIDTH)) for y in range(HEIGHT)]
