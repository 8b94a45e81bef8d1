"""Overcooked through the network, as a mean of five seeds: how well a clone predicts people, and how well it cooks.

A MicroNode records the eight training games into an edge and a trainer. The model that the game then holds goes through
the test games step by step, told the move that the person made before. It also plays both cooks for 400 steps with
`act`, in 100 kitchens at once. Settings are the defaults, but for the keys in `VARIANTS`.
"""

import gzip
import itertools
import json
import runpy
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, shared_data
from benchmarks.support.trained_network import trained_network
from peerloom.node.models import Model
from tests.support.training import Played, columns_of

SEEDS, KITCHENS, STEPS = 5, 100, 400
CROSS_ENTROPY_MAX, SCORE_MIN = 0.75, 100
VARIANTS = {"the previous action": "previous_action = true", "memory too": "previous_action = true\nmemory = true"}


def episodes_of(path: Path) -> list[Played]:
    """One for each cook of each game."""
    with gzip.open(path) as lines:
        rows = sorted(map(json.loads, lines), key=lambda row: row["player"])
    columns = [columns_of(list(own)) for _, own in itertools.groupby(rows, lambda row: row["player"])]
    return [({name: each[name] for name in each if name not in ("game", "player", "score")}, {}) for each in columns]


def cross_entropy(model: Model, episodes: list[Played]) -> float:
    losses = []
    for number, (columns, _) in enumerate(episodes):
        cook, before = model.for_player(f"test {number}"), {}
        for step, action in enumerate(columns["action"]):
            answer = cook(**{name: column[step] for name, column in columns.items()}, **before)
            losses.append(-np.log(answer["probabilities"][action]))
            before = {"previous_action": action}
    return float(np.mean(losses))


def self_play(model: Model, kitchen: type) -> float:
    kitchens, points = [kitchen() for _ in range(KITCHENS)], 0
    for _ in range(STEPS):
        seen = columns_of([each.view(seat) for each in kitchens for seat in (0, 1)])
        moves = model.act_batch(range(2 * KITCHENS), **seen)["action"].reshape(KITCHENS, 2)
        points += sum(each.step(pair) for each, pair in zip(kitchens, moves.tolist(), strict=True))
    return points / KITCHENS


def run() -> list[Row]:
    data, rows = shared_data("overcooked"), []
    train, test = episodes_of(data / "train.jsonl.gz"), episodes_of(data / "test.jsonl.gz")
    kitchen = runpy.run_path(str(data / "kitchen.py"))["Kitchen"]
    for variant, keys in VARIANTS.items():
        project, results = (data / "peerloom.toml").read_text(), []
        for seed in range(SEEDS):
            text = project.replace("[models.partner]", f"[models.partner]\n{keys}\ntraining = {{ seed = {seed} }}")
            with trained_network(text) as (_, learn):
                model = learn(train)
                model.seed(seed)
                results.append((cross_entropy(model, test), self_play(model, kitchen)))
            print(f"with {variant}, seed {seed}: {results[-1][0]:.3f} nats, {results[-1][1]:.0f} points", flush=True)
        loss, score = np.mean(results, 0)
        name = f"learning: Overcooked with {variant}"
        rows += [
            Row(f"{name}, cross-entropy", "nats", loss, "target", CROSS_ENTROPY_MAX, 1.0),
            Row(f"{name}, self-play", "points", score, "target", SCORE_MIN, 1.0, higher_is_better=True),
        ]
    return rows
