"""Characters: the built-in heroes, and the real parts of `examples/crawl/`, each trained for half the default steps.

Each prompt is put together from two or three features of a character that the judge passed and that no training saw, so
it can be met. It is read from text, and what was asked for is checked on the record by name, not by the reader. Every
sample counts: there is no retry against the judge. A character is new if it is no example and no other sample.

An edit asks a generated character for another one's weapon. The peer keeps everything else as it was.
"""

import itertools
import random
import re
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, shared_data
from peerloom.node.models.generators.generator import Sampler
from peerloom.simnet.heroes.examples import example_heroes, write_project
from peerloom.trainer import user_code
from tests.support.characters import sampler_of, studio_with_characters, trained_version
from tests.support.environments import ROOT

CHARACTERS = 500
STEPS = 2000
HERO_EXAMPLES = 10_000
CRAWL = ROOT / "examples" / "crawl"
# For each slot that is asked for: its words in a prompt, and how many words of a part's name are said.
HERO_WORDS = {"body": ("a {}", 2), "armour": ("in a {}", 2), "weapon": ("with a {}", 1), "cloak": ("a {} cloak", 1)}
CRAWL_WORDS = {"base": ("a {}", 1), "body": ("in {}", 9), "hand1": ("with a {}", 9), "cloak": ("a {} cloak", 1)}

Test = Callable[[dict], bool]


def trained(folder: Path, examples: list[dict]) -> tuple[Sampler, float]:
    """The generator, and the CPU seconds that it took."""
    import torch

    torch.set_num_threads(1)
    started = time.process_time()
    with studio_with_characters(folder, examples, f"steps = {STEPS}\n") as room:
        return sampler_of(trained_version(room)), time.process_time() - started


def _part_wish(record: dict, slot: str, words: dict) -> tuple[str, Test]:
    pattern, count = words[slot]
    said = re.findall("[a-z]+", re.sub("_(two|three|four|five)", "", record[slot]))[:count]  # Those number variants.
    return pattern.format(" ".join(said)), lambda made: set(said) <= set(re.findall("[a-z]+", made[slot]))


def _wishes(record: dict, words: dict, judge: Callable) -> list[tuple[str, Test]]:
    return [
        *(_part_wish(record, slot, words) for slot in words if record[slot]),
        *((phrase, lambda made, phrase=phrase: phrase in judge(made)[1]) for phrase in judge(record)[1]),
        (f"a speed of at least {record['speed']}", lambda made: made["speed"] >= record["speed"]),
    ]


def measure(
    name: str, sampler: Sampler, judge: Callable, examples: list[dict], unseen: list[dict], words: dict
) -> list[Row]:
    rng, made, true, times, doubted = random.Random(0), [], [], [], []
    for seed, record in enumerate(unseen):
        wishes = _wishes(record, words, judge)
        wishes = rng.sample(wishes, min(rng.choice([2, 3]), len(wishes)))
        started = time.thread_time()
        hero = sampler.level(", ".join(said for said, _ in wishes), seed, None, {})
        hero.png()
        times.append(time.thread_time() - started)
        made.append(hero.record)
        doubted.append(any("seems to allow no" in problem for problem in hero.problems))
        true.append(all(test(hero.record) for _, test in wishes))
    known = {tuple(each[slot] for slot in made[0]) for each in examples}
    new = len({tuple(each.values()) for each in made} - known) / len(made)
    weapon = list(words)[2]
    pairs = [(old, other) for old, other in zip(made, unseen[::-1], strict=True) if other[weapon]]
    edits = [sampler.level(_part_wish(other, weapon, words)[0], 0, old, {}).record for old, other in pairs]
    changes = [
        sum(old[slot] != now[slot] for slot in old if slot != weapon)
        for (old, _), now in zip(pairs, edits, strict=True)
    ]
    swapped = 100 * np.mean([judge(old | {weapon: other[weapon]})[0] for old, other in pairs])
    return [
        Row(
            f"{name}: pass the judge",
            "%",
            100 * np.mean([judge(each)[0] for each in made]),
            "stated floor",
            97,
            1,
            True,
        ),
        Row(f"{name}: have what was asked for", "%", 100 * np.mean(true), "stated floor", 90, 1, True),
        Row(f"{name}: wrongly reported as impossible", "%", 100 * np.mean(doubted), "stated limit", 3, 1),
        Row(f"{name}: new", "%", 100 * new, "stated floor", 95, 1, True),
        Row(
            f"{name}: one with its sprite, 99th percentile",
            "CPU ms",
            1e3 * np.percentile(times, 99),
            "stated limit",
            50,
            1,
        ),
        Row(
            f"{name}: pass after an edit",
            "%",
            100 * np.mean([judge(e)[0] for e in edits]),
            "a plain swap",
            swapped,
            1,
            True,
        ),
        Row(f"{name}: other slots that an edit changes", "mean", np.mean(changes), "stated limit", 1, 1),
    ]


def _rows(name: str, folder: Path, records: Iterator[dict], count: int, words: dict) -> list[Row]:
    examples, unseen = list(itertools.islice(records, count)), list(itertools.islice(records, CHARACTERS))
    sampler, cpu_s = trained(folder, examples)
    training = Row(f"{name}: training", "CPU min", cpu_s / 60, "stated limit", 15, 1)
    return [training, *measure(name, sampler, user_code.load("judge:judge", folder), examples, unseen, words)]


def heroes() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        write_project(Path(name), 0)
        return _rows("heroes", Path(name), example_heroes(), HERO_EXAMPLES, HERO_WORDS)


def crawl() -> list[Row]:
    with tempfile.TemporaryDirectory() as name, tarfile.open(shared_data("characters") / "parts.tar.gz") as parts:
        folder = Path(shutil.copytree(CRAWL, Path(name, "crawl"), ignore=shutil.ignore_patterns("parts")))
        parts.extractall(folder / "parts", filter="data")
        records = user_code.load("sketch:characters", folder)(folder / "parts", user_code.load("judge:judge", folder))
        return _rows("real parts", folder, records, 20_000, CRAWL_WORDS)


def run() -> list[Row]:
    shared_data("characters")
    return [*heroes(), *crawl()]
