"""Turns Boxoban's text into rows for `peerloom data import`: zcat train.txt.gz | python convert.py > levels.jsonl"""

import json
import sys
from collections.abc import Iterable, Iterator

TILES = " #@$."
SIDE = 10


def grids(lines: Iterable[str]) -> Iterator[list[list[int]]]:
    """Every row of a level begins with its outer wall. Other lines number the levels."""
    rows = ([TILES.index(symbol) for symbol in line.strip()] for line in lines if line.startswith("#"))
    return map(list, zip(*[rows] * SIDE, strict=True))


if __name__ == "__main__":
    for grid in grids(sys.stdin):
        print(json.dumps({"grid": grid}))
