"""What false samples cost, and what rewards add. The Learner reads sealed shards, and its last candidate is scored.

False samples: in a tenth of Hanabi's training games, held-out ones included, the moves are random, or every field is,
or the move is always the next one, or always the same one. Each is a mean of two seeds, against clean runs.

Rewards: half of the dungeon's players ignore enemies, a quarter mostly do, and a quarter play well. The same 4,000
games teach `imitation` and `reward`, and each plays 1,000 unseen maps. It takes about six minutes in all.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, shared_data
from peerloom.node.models import Version
from peerloom.simnet.demo.dungeon import PROJECT_FILE
from tests.support.training import (
    OfflineStudio,
    Played,
    accuracy,
    dungeon_games,
    dungeon_win_rate,
    hanabi_games,
    merged,
)

Columns = dict[str, np.ndarray]

SEEDS = 2
CLASSES = {"action": 20, "partner_move": 21}
FALSEHOODS: dict[str, Callable[[Columns, np.random.Generator], Columns]] = {
    "random moves": lambda game, rng: {"action": rng.integers(20, size=game["action"].shape)},
    "random fields": lambda game, rng: {
        name: rng.integers(CLASSES.get(name, 256), size=each.shape) for name, each in game.items()
    },
    "always the next move": lambda game, rng: {"action": (game["action"] + 1) % 20},
    "always one move": lambda game, rng: {"action": np.full_like(game["action"], 7)},
}


def trained(project: str, games: Sequence[Played], seed: int) -> Version:
    with tempfile.TemporaryDirectory() as folder, OfflineStudio(Path(folder), project, seed) as room:
        room.add(games)
        learner = room.learner(seed=seed)
        candidate = room.finish(learner)
        learner.close()
    return candidate.version


def falsehood_rows(kinds: Sequence[str] = tuple(FALSEHOODS)) -> list[Row]:
    data = shared_data("hanabi")
    games, test = hanabi_games(data / "train.jsonl.gz"), merged(hanabi_games(data / "test.jsonl.gz"))

    def score(kind: str | None, seed: int) -> float:
        rng, mixed = np.random.default_rng(seed), list(games)
        for number in rng.choice(len(games), len(games) // 10, replace=False) if kind else ():
            mixed[number] = (dict(games[number][0]) | FALSEHOODS[kind](dict(games[number][0]), rng), {})
        found = 100 * accuracy(trained((data / "peerloom.toml").read_text(), mixed, seed), test, "action")
        print(f"{kind or 'clean'}, seed {seed}: {found:.2f}%", flush=True)
        return found

    means = {kind: float(np.mean([score(kind, seed) for seed in range(SEEDS)])) for kind in (None, *kinds)}
    floor = means.pop(None) - 2
    return [
        Row(
            f"training: a tenth false, {kind}",
            "% of test moves",
            mean,
            "clean, less two points",
            floor,
            1.0,
            higher_is_better=True,
        )
        for kind, mean in means.items()
    ]


def reward_rows() -> list[Row]:
    imitation = PROJECT_FILE.read_text()
    projects = {"imitation": imitation} | {
        name: imitation.replace('task = "imitation"', f'task = "reward"\n{setting}')
        for name, setting in [("by outcome", 'reward = "won"'), ("by discounted reward", 'reward = "reward"')]
    }
    wins: dict[str, list[float]] = {name: [] for name in projects}
    for seed in range(SEEDS):
        games = dungeon_games(4000, (0.0, 0.0, 0.3, 1.0), seed)
        for name, project in projects.items():
            wins[name].append(100 * dungeon_win_rate(trained(project, games, seed), 1000))
        print(f"seed {seed}: players {np.mean([outcome['won'] for _, outcome in games]):.1%}, {wins}", flush=True)
    plain = float(np.mean(wins.pop("imitation")))
    return [
        Row(
            f"training: reward {name}, mixed skill",
            "% won",
            float(np.mean(each)),
            "imitation",
            plain,
            1.0,
            higher_is_better=True,
        )
        for name, each in wins.items()
    ]


def run() -> list[Row]:
    torch.set_num_threads(1)
    return [*reward_rows(), *falsehood_rows()]
