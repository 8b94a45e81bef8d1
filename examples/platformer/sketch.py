"""Draws stretches of ground at changing heights, with gaps between some. Not all of them can be jumped."""

import random

HEIGHT, WIDTH = 7, 16


def sketch(rng: random.Random) -> list[str]:
    heights, gap_share = [rng.randint(1, 3)] * 2, rng.random()
    while len(heights) < WIDTH:
        height = min(max(heights[-1] + rng.randint(-2, 3), 1), 4)
        heights += [0] * rng.randint(1, 4) * (rng.random() < gap_share) + [height] * rng.randint(2, 4)
    heights[WIDTH - 2 :] = [heights[WIDTH - 2] or heights[-1]] * 2
    tiles = {(HEIGHT - 1 - up, x): "#" for x, height in enumerate(heights) for up in range(height)}
    for x in rng.sample(range(2, WIDTH - 2), rng.choice([0, 0, 1, 2])):
        tiles[HEIGHT - 1 - heights[x], x] = "^"
    for x in rng.sample(range(2, WIDTH - 2), rng.randint(0, 4)):
        tiles[HEIGHT - 1 - heights[x] - rng.randint(1, 2), x] = "o"
    for x, tile in ((rng.randrange(2), "S"), (WIDTH - 1 - rng.randrange(2), "F")):
        tiles[HEIGHT - 1 - heights[x], x] = tile
    return ["".join(tiles.get((y, x), ".") for x in range(WIDTH)) for y in range(HEIGHT)]
