"""A platformer, seen from the side. The hero must be able to reach the flag and every coin.

A jump rises by up to two cells, moves sideways by up to four, and then falls straight down. So a gap of three can be
jumped, and a gap of four cannot. Spikes and the bottom of the screen kill.
"""

import re

RISE_MAX, LEAP_MAX = 2, 4
RUN_MIN = 9  # Columns from the start to the flag.


def judge(rows: list[str]) -> tuple[bool, list[str], dict[str, int], str]:
    tiles = {(y, x): tile for y, row in enumerate(rows) for x, tile in enumerate(row)}
    starts, flags, coins, spikes = ([cell for cell, tile in tiles.items() if tile == kind] for kind in "SFo^")
    if len(starts) != 1 or len(flags) != 1 or flags[0][1] - starts[0][1] < RUN_MIN:
        return False, [], {}, "it needs one start and, far to its right, one flag"
    if any(tiles.get((y + 1, x)) != "#" for y, x in starts + flags + spikes):
        return False, [], {}, "the start, the flag or a spike hangs in the air"
    touched = _touched(tiles, starts[0])
    if flags[0] not in touched:
        return False, [], {}, "a gap or a wall cannot be jumped"
    if not touched.issuperset(coins):
        return False, [], {}, "a coin is out of reach"
    skyline = "".join("#" if "#" in column else " " for column in zip(*rows, strict=True))
    gaps = [len(gap) for gap in re.findall(" +", skyline.strip())]
    phrases = [("no gaps", "one gap", "many gaps")[min(len(gaps), 2)], "spikes" if spikes else "no spikes"]
    return True, phrases, {"widest gap": max(gaps, default=0), "coins": len(coins)}, ""


def _touched(tiles: dict[tuple[int, int], str], start: tuple[int, int]) -> set[tuple[int, int]]:
    """Every cell that the hero can pass through and live."""
    air = {cell for cell, tile in tiles.items() if tile not in "#^"}
    footholds, touched = [start], {start}
    for y, x in footholds:
        for top in range(y, y - RISE_MAX - 1, -1):
            if (top, x) not in air:
                break
            for way in (-1, 1):
                arc = [(row, x) for row in range(top, y)]
                for column in range(x, x + way * (1 + (LEAP_MAX if top < y else 1)), way):
                    if (top, column) not in air:
                        break
                    arc.append((top, column))
                    low = top
                    while (low + 1, column) in air:
                        low += 1
                    if tiles.get((low + 1, column)) == "#":
                        touched.update(arc, [(row, column) for row in range(top, low + 1)])
                        if (low, column) not in footholds:
                            footholds.append((low, column))
    return touched
