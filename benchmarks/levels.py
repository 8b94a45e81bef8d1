"""Level generation: the dungeon, Boxoban, the reward loop, players' taste, and speed.

Each generator is trained by the trainer's own learner on one thread, with its project file as shipped, and then run as
a game runs it: from text prompts, through ONNX Runtime. Every sample counts; none is filtered or repaired. The first
run trains for about 40 minutes, and later ones reuse the result (see `support/levels.py`).

Dungeon: no example has any of 9 of the 27 combinations of enemies, walls and path, so no prompt in training does. An
unplayable level has no path, and counts as wrong on it. A level is novel if it differs in five cells from every
example, turned and mirrored too, and from every other sample.

Boxoban: samples have no prompt. A solution's length is the least number of pushes, found by A*. A level on which the
solver gives up counts as unsolvable. Novelty is against all 50,000 levels.

Reward loop: the peer is the same network and sampler, trained on the examples alone for as much CPU time.
Variety is the entropy of the descriptions of levels with no prompt, which is greatest when all kinds are as common.

Taste: see `support/level_network.py`.
"""

import gzip
import itertools
import math
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, shared_data
from benchmarks.support.level_network import rated_releases
from peerloom.node.models.generators.generator import Level
from peerloom.simnet.levels import PROJECT_FILE
from peerloom.simnet.levels.examples import example_levels, grid_of
from peerloom.simnet.levels.judge import PROPERTIES, judge
from peerloom.trainer import user_code
from peerloom.trainer.tasks.levels.evaluator import differences
from tests.support.environments import ROOT
from tests.support.levels import Trained, train

LEVELS = 500
LOOP_LEVELS = 5000
EXAMPLES = 20_000
BOXOBAN = ROOT / "examples" / "boxoban"
SOLVER_POSITIONS = 200_000

_NUMBERED = list(itertools.product(*(enumerate(phrases) for phrases, _ in PROPERTIES.values())))
COMBINATIONS = [[phrase for _, phrase in each] for each in _NUMBERED]
LEFT_OUT = [[phrase for _, phrase in each] for each in _NUMBERED if sum(number for number, _ in each) % 3 == 0]


def dungeon_examples() -> np.ndarray:
    seen = (rows for rows in example_levels() if judge(rows)[1] not in LEFT_OUT)
    return np.array([grid_of(rows) for rows in itertools.islice(seen, EXAMPLES)], np.uint8)


def boxoban_examples(path: Path) -> np.ndarray:
    with gzip.open(path, "rt") as lines:
        return np.array(list(user_code.load("convert:grids", BOXOBAN)(lines)), np.uint8)


def _generate(trained: Trained, prompts: list[list[str]], count: int) -> list[Level]:
    return [trained.sampler.level(", ".join(prompts[seed % len(prompts)]), seed, None, {}) for seed in range(count)]


def _novel(levels: list[Level], examples: np.ndarray) -> np.ndarray:
    grids = np.array([level.grid for level in levels])
    nearest = (differences(grids, grids) + grids[0].size * np.eye(len(grids))).min(axis=1)
    for turns, side in itertools.product(range(4), (grids, grids[:, ::-1])):
        nearest = np.minimum(nearest, differences(np.rot90(side, turns, (1, 2)), examples).min(axis=1))
    return nearest >= 5


def _share(name: str, passed: object, least: float) -> Row:
    return Row(name, "%", 100 * float(np.mean(passed)), "stated floor", least, 1, higher_is_better=True)


def _speed(name: str, trained: Trained, prompt: str) -> Row:
    times = []
    for seed in range(LEVELS):
        started = time.thread_time()
        trained.sampler.level(prompt, seed, None, {})
        times.append(time.thread_time() - started)
    return Row(f"{name}: one level, 99th percentile", "CPU ms", 1e3 * np.percentile(times, 99), "stated limit", 50, 1)


def dungeon(trained: Trained, examples: np.ndarray) -> list[Row]:
    rows = [Row("dungeon: training", "CPU min", trained.cpu_s / 60, "stated limit", 15, 1)]
    for name, prompts in (("all prompts", COMBINATIONS), ("left-out prompts", LEFT_OUT)):
        levels = _generate(trained, prompts, LEVELS)
        verdicts = [judge(list(level.rows)) for level in levels]
        rows.append(_share(f"dungeon, {name}: playable", [playable for playable, _ in verdicts], 97))
        for place, aspect in enumerate(PROPERTIES):
            right = [prompts[seed % len(prompts)][place] in phrases for seed, (_, phrases) in enumerate(verdicts)]
            rows.append(_share(f"dungeon, {name}: right on {aspect}", right, 90))
        rows.append(_share(f"dungeon, {name}: novel", _novel(levels, examples), 95))
    return [*rows, _speed("dungeon", trained, "many enemies")]


def _variety(trained: Trained) -> float:
    kinds = Counter(tuple(judge(list(level.rows))[1]) for level in _generate(trained, [[]], LEVELS))
    return -sum(count / LEVELS * math.log2(count / LEVELS) for count in kinds.values())


def reward_loop(trained: Trained, examples: np.ndarray) -> list[Row]:
    alone = train(PROJECT_FILE, examples, without_practice_s=trained.cpu_s)
    ours, theirs = (
        100 * float(np.mean([not judge(list(level.rows))[0] for level in _generate(each, COMBINATIONS, LOOP_LEVELS)]))
        for each in (trained, alone)
    )
    peer = "examples alone, equal CPU time"
    return [
        Row("reward loop: unplayable dungeons", "%", ours, peer, theirs, 2),
        Row("reward loop: variety", "bits", _variety(trained), peer, _variety(alone), 0.95, higher_is_better=True),
    ]


def boxoban(examples: np.ndarray) -> list[Row]:
    trained, solve = train(BOXOBAN / "peerloom.toml", examples), user_code.load("judge:solve", BOXOBAN)
    levels = _generate(trained, [[]], LEVELS)
    real = [trained.sampler.legend.rows(grid) for grid in examples[:: len(examples) // LEVELS]]
    ours, theirs = (
        np.array([solve(list(rows), SOLVER_POSITIONS, shortest=True) or 0 for rows in each])
        for each in ([level.rows for level in levels], real)
    )
    good = (ours > 0) & _novel(levels, examples)
    medians = float(np.median(ours[good])), float(np.median(theirs[theirs > 0]))
    return [
        Row("boxoban: training", "CPU min", trained.cpu_s / 60, "stated limit", 30, 1),
        _share("boxoban: solvable and novel, four boxes off their goals", good, 80),
        Row("boxoban: median solution", "pushes", medians[0], "real levels", medians[1], 0.7, higher_is_better=True),
        _speed("boxoban", trained, ""),
    ]


def taste(trained: Trained, examples: np.ndarray) -> list[Row]:
    first, *_, last = rated_releases(trained, examples)
    return [
        Row("taste: levels of the liked kind", "%", 100 * last.liked, "first release", 100 * first.liked, 1.25, True),
        Row("taste: mean rating", "of 5", last.rating, "first release", first.rating, 1.05, True),
    ]


def run() -> list[Row]:
    real = boxoban_examples(shared_data("boxoban") / "train.txt.gz")
    examples = dungeon_examples()
    trained = train(PROJECT_FILE, examples)
    return [*dungeon(trained, examples), *reward_loop(trained, examples), *taste(trained, examples), *boxoban(real)]
