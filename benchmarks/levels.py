"""Level generation on five games, the reward loop, players' taste, and speed.

Each generator is trained by the trainer's own learner on one thread, from 3,000 examples and with the default settings.
It is then run as a game runs it: from text prompts, through ONNX Runtime. Every sample counts, with no check and no
retry. Later runs reuse the trained generators (see `tests/support/levels.py`).

A prompt is the whole description of a further example. A level is true to it if it is playable, has every phrase, and
has each number to within 10%. The dungeon's prompts are instead all 27 combinations of enemies, walls and path, of
which no example has 9.

Variety is that of levels with no prompt, against as many examples: the entropy of their descriptions, and the mean
number of cells in which two differ. A level is novel if it differs in five cells from every example, turned and
mirrored too, and from every other sample.

Boxoban: a solution's length is the least number of pushes, found by A*. Playable is by the example's own judge, whose
solver gives up early.

Reward loop: the peer is the same network and search, trained with no practice for as much CPU time.

Taste: see `support/level_network.py`.
"""

import gzip
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from benchmarks import level_parts
from benchmarks.harness import Row, rows_of_parts, shared_data
from benchmarks.support.level_network import rated_releases
from peerloom.node.models.generators.amounts import ABOUT, amount_phrase
from peerloom.node.models.generators.results import Level
from peerloom.node.models.generators.verdict import Verdict, read_verdict
from peerloom.simnet.levels import PROJECT_FILE
from peerloom.simnet.levels.examples import example_levels, grid_of
from peerloom.simnet.levels.judge import PROPERTIES, judge
from peerloom.trainer import user_code
from peerloom.trainer.tasks.levels.evaluator import differences
from tests.support.environments import ROOT
from tests.support.levels import Trained, train

LEVELS = 400
LOOP_LEVELS = 2000
EXAMPLES = 3000
GAMES = {"dungeon": PROJECT_FILE.parent}
GAMES |= {name: ROOT / "examples" / name for name in ("maze", "platformer", "strategy", "boxoban")}
SOLVER_POSITIONS = 200_000

_NUMBERED = list(itertools.product(*(enumerate(phrases) for phrases, _ in PROPERTIES.values())))
COMBINATIONS = [[phrase for _, phrase in each] for each in _NUMBERED]
LEFT_OUT = [[phrase for _, phrase in each] for each in _NUMBERED if sum(number for number, _ in each) % 3 == 0]


def examples_of(game: str, count: int = EXAMPLES) -> np.ndarray:
    """The first `EXAMPLES` are trained on."""
    if game == "boxoban":
        with gzip.open(shared_data("boxoban") / "train.txt.gz", "rt") as lines:
            return np.array(
                list(itertools.islice(user_code.load("convert:grids", GAMES[game])(lines), count)), np.uint8
            )
    if game == "dungeon":
        grids = (grid_of(rows) for rows in example_levels() if judge(rows)[1] not in LEFT_OUT)
    else:
        grids = user_code.load("sketch_levels:grids", ROOT / "examples")(game)
    return np.array(list(itertools.islice(grids, count)), np.uint8)


def _generate(trained: Trained, prompts: list[list[str]], count: int) -> tuple[list[Level], list[float]]:
    """The levels, and the CPU time of each."""
    levels, times = [], []
    for seed, prompt in zip(range(count), itertools.cycle(prompts)):
        started = time.thread_time()
        levels.append(trained.sampler.level(", ".join(prompt), seed, None, {}))
        times.append(time.thread_time() - started)
    return levels, times


def _description(verdict: Verdict) -> list[str]:
    return [*verdict.phrases, *itertools.starmap(amount_phrase, verdict.numbers.items())]


def _is_true(verdict: Verdict, prompt: list[str]) -> bool:
    amounts = [phrase.split(ABOUT) for phrase in prompt if phrase not in verdict.phrases]
    return verdict.playable and all(
        name in verdict.numbers and abs(verdict.numbers[name] - float(value[0])) <= float(value[0]) / 10
        for name, *value in amounts
    )


def _entropy(verdicts: list[Verdict]) -> float:
    kinds = Counter(tuple(_description(each)) for each in verdicts if each.playable)
    return -sum(count / kinds.total() * math.log2(count / kinds.total()) for count in kinds.values())


def _novel(levels: list[Level], examples: np.ndarray) -> np.ndarray:
    grids = np.array([level.grid for level in levels])
    nearest = (differences(grids, grids) + grids[0].size * np.eye(len(grids))).min(axis=1)
    for turns, side in itertools.product(range(4), (grids, grids[:, ::-1])):
        nearest = np.minimum(nearest, differences(np.rot90(side, turns, (1, 2)), examples).min(axis=1))
    return nearest >= 5


def _share(name: str, passed: object, least: float) -> Row:
    return Row(name, "%", 100 * float(np.mean(passed)), "stated floor", least, 1, higher_is_better=True)


def quality(game: str, trained: Trained) -> list[Row]:
    examples, further = np.split(examples_of(game, EXAMPLES + LEVELS), [EXAMPLES])
    ask, legend = user_code.load("judge:judge", GAMES[game]), trained.sampler.legend
    real = [read_verdict(ask(legend.rows(grid))) for grid in further]
    prompts = COMBINATIONS if game == "dungeon" else [_description(each) for each in real if each.playable]
    (levels, times), (free, _) = _generate(trained, prompts, LEVELS), _generate(trained, [[]], LEVELS)
    verdicts, free_verdicts = ([read_verdict(ask(list(level))) for level in each] for each in (levels, free))
    asked = list(itertools.islice(itertools.cycle(prompts), LEVELS))
    true = list(map(_is_true, verdicts, asked))
    apart = [differences(grids, grids).mean() for grids in (np.array([level.grid for level in free]), further)]
    rows = [
        Row(f"{game}: training", "CPU min", trained.cpu_s / 60, "stated limit", 15, 1),
        _share(f"{game}: playable", [each.playable for each in verdicts], 97),
        _share(f"{game}: playable with no prompt", [each.playable for each in free_verdicts], 97),
        _share(f"{game}: true to the prompt", true, 85),
        Row(f"{game}: variety of descriptions", "bits", _entropy(free_verdicts), "examples", _entropy(real), 1, True),
        Row(f"{game}: difference between two", "cells", apart[0], "examples", apart[1], 1, True),
        _share(f"{game}: novel", _novel(levels, examples), 95),
        Row(f"{game}: one level, 99th percentile", "CPU ms", 1e3 * np.percentile(times, 99), "stated limit", 50, 1),
    ]
    if game == "dungeon":
        unseen = [is_true for is_true, prompt in zip(true, asked, strict=True) if prompt in LEFT_OUT]
        rows.append(_share("dungeon: true to a left-out prompt", unseen, 85))
    if game == "boxoban":
        ours, theirs = (_median_pushes(each) for each in (map(list, free), map(legend.rows, further)))
        rows.append(Row("boxoban: median solution", "pushes", ours, "real levels", theirs, 0.7, higher_is_better=True))
    return rows


def _median_pushes(levels: Iterable[list[str]]) -> float:
    solve = user_code.load("judge:solve", GAMES["boxoban"])
    return float(np.median([pushes for rows in levels if (pushes := solve(rows, SOLVER_POSITIONS, shortest=True))]))


def reward_loop(trained: Trained) -> list[Row]:
    both = trained, train(PROJECT_FILE, examples_of("dungeon"), without_practice_s=trained.cpu_s)
    ours, theirs = (
        100 * float(np.mean([not judge(list(level))[0] for level in _generate(each, COMBINATIONS, LOOP_LEVELS)[0]]))
        for each in both
    )
    bits = [_entropy([read_verdict(judge(list(level))) for level in _generate(each, [[]], LEVELS)[0]]) for each in both]
    peer = "no practice, equal CPU time"
    return [
        Row("reward loop: unplayable dungeons", "%", ours, peer, theirs, 2),
        Row("reward loop: variety", "bits", bits[0], peer, bits[1], 0.95, higher_is_better=True),
    ]


def taste(trained: Trained) -> list[Row]:
    rounds = rated_releases(trained, examples_of("dungeon"))
    steps = itertools.pairwise(rounds)
    rises = sum(after.version != before.version and after.rating > before.rating for before, after in steps)
    first, *_, last = rounds
    return [
        Row("taste: releases in a row that are rated higher", "releases", rises, "stated floor", 3, 1, True),
        Row("taste: levels of the liked kind", "%", 100 * last.liked, "first release", 100 * first.liked, 1.25, True),
        Row("taste: mean rating", "of 5", last.rating, "first release", first.rating, 1.05, True),
    ]


def trained_on(game: str) -> Trained:
    return train(GAMES[game] / "peerloom.toml", examples_of(game))


def run() -> list[Row]:
    shared_data("boxoban")
    rows = [row for game in GAMES for row in quality(game, trained_on(game))]
    return [*rows, *reward_loop(dungeon := trained_on("dungeon")), *taste(dungeon), *rows_of_parts(level_parts)]
