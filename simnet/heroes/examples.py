"""Example heroes, as a designer's script might make them: random parts and numbers, kept if the judge passes them."""

import itertools
import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peerloom.simnet.heroes import PROJECT_FILE
from peerloom.simnet.heroes.judge import judge
from peerloom.simnet.heroes.parts import PARTS, draw_parts

EMPTY_SHARES = {"cloak": 0.5, "boots": 0.2, "armour": 0.08, "hair": 0.1, "hat": 0.4, "weapon": 0.08, "shield": 0.5}


def example_heroes(seed: int = 0) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    while True:
        hero: dict[str, Any] = {
            slot: "" if rng.random() < EMPTY_SHARES.get(slot, 0) else rng.choice(list(parts))
            for slot, parts in PARTS.items()
        }
        hero |= {"strength": rng.randint(1, 10), "speed": rng.randint(1, 10)}
        if judge(hero)[0]:
            yield hero


def write_project(folder: Path, examples: int) -> None:
    """Write `peerloom.toml`, `judge.py`, `parts/` and `examples.jsonl`."""
    draw_parts(folder / "parts")
    for name in (PROJECT_FILE.name, "judge.py"):
        shutil.copy(PROJECT_FILE.with_name(name), folder)
    lines = (json.dumps(hero) + "\n" for hero in itertools.islice(example_heroes(), examples))
    (folder / "examples.jsonl").write_text("".join(lines))
