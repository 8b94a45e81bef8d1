"""Prints a game's example levels for `peerloom data import`: python sketch_levels.py maze 3000 > levels.jsonl"""

import itertools
import json
import random
import runpy
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path


def grids(game: str, seed: int = 0) -> Iterator[list[list[int]]]:
    """Without end, the sketches that the judge passes."""
    folder, rng = Path(__file__).with_name(game), random.Random(seed)
    sketch, judge = (runpy.run_path(str(folder / f"{name}.py"))[name] for name in ("sketch", "judge"))
    tiles = tomllib.loads((folder / "peerloom.toml").read_text())["models"]["levels"]["generator"]["tiles"]
    while True:
        if judge(rows := sketch(rng))[0]:
            yield [[tiles.index(tile) for tile in row] for row in rows]


if __name__ == "__main__":
    for grid in itertools.islice(grids(sys.argv[1]), int(sys.argv[2])):
        print(json.dumps({"grid": grid}))
