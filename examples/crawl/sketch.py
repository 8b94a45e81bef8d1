"""Prints examples for `peerloom data import`: random characters from parts/ that the judge passes."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

EMPTY_SHARES = {
    "cloak": 0.6, "base": 0, "boots": 0.4, "legs": 0.4, "body": 0.05, "gloves": 0.6,
    "hair": 0.4, "beard": 0.95, "head": 0.5, "hand1": 0.05, "hand2": 0.5,
}  # fmt: skip


def characters(parts: Path, judge: Callable) -> Iterator[dict]:
    rng = random.Random(0)
    names = {slot: sorted(path.stem for path in (parts / slot).glob("*.png")) for slot in EMPTY_SHARES}
    while True:
        hero = {slot: "" if rng.random() < share else rng.choice(names[slot]) for slot, share in EMPTY_SHARES.items()}
        hero |= {"strength": rng.randint(1, 10), "speed": rng.randint(1, 10)}
        if judge(hero)[0]:
            yield hero


if __name__ == "__main__":
    from judge import judge

    for hero in itertools.islice(characters(Path(__file__).with_name("parts"), judge), 20_000):
        print(json.dumps(hero))
