"""Overcooked from people: the ally starts as the training players' clone, and practises beside it.

It is scored beside a clone of the test players, which it has never met. Its CPU time includes training its own clone.
"""

import contextlib
import gzip
import itertools
import json
import runpy
import shutil
from operator import itemgetter
from statistics import mean, median

import numpy as np

from benchmarks.harness import Row, shared_data
from benchmarks.support.practice import SEEDS, cpu_s, model_of, project_folder
from peerloom.node.models import Session
from tests.support.training import OfflineStudio, columns_of, merged

CPU_S = 60  # A fifth of what the target allows.
GAMES, STEPS = 50, 400
ALLY = """
[models.ally]
task = "reinforcement"
stream = "play"
inputs = ["me_cell", "me_dir", "me_held", "mate_cell", "mate_dir", "mate_held", "pot_onions", "pot_time", "counters"]
target = "action"
reward = "reward"
start_from = "partner"
actors = "arena:practise"
"""


def _people(split: str) -> list:
    with gzip.open(shared_data("overcooked") / f"{split}.jsonl.gz", "rt") as lines:
        seats = itertools.groupby(sorted(map(json.loads, lines), key=itemgetter("player")), itemgetter("player"))
        return [(columns_of(list(rows)), {}) for _, rows in seats]


def _clone(studio: OfflineStudio, split: str, seed: int):
    studio.add(_people(split))
    with contextlib.closing(studio.learner("partner", seed)) as learner:
        return studio.finish(learner).version


def _score(kitchen_class, ours, theirs) -> float:
    models, totals = [model_of(ours, 1), model_of(theirs, 2)], []
    for game in range(GAMES):
        kitchen, seats = kitchen_class(), list(enumerate(models[:: 1 if game % 2 else -1]))
        moves = (tuple(model.act(**kitchen.view(seat))["action"] for seat, model in seats) for _ in range(STEPS))
        totals.append(sum(map(kitchen.step, moves)))
    return mean(totals)


def _cross_entropy(version) -> float:
    moves = merged(_people("test"))
    probabilities = Session(version).run_batch(moves)["probabilities"]
    return float(-np.log(np.take_along_axis(probabilities, moves["action"][:, None], 1)).mean())


def learn(seed: int) -> dict:
    data = shared_data("overcooked")
    project = (data / "peerloom.toml").read_text() + ALLY
    with project_folder("overcooked") as folder:
        kitchen_class = runpy.run_path(shutil.copy(data / "kitchen.py", folder))["Kitchen"]
        began = cpu_s()
        with OfflineStudio(folder, project) as studio:
            clone = _clone(studio, "train", seed)
            learner = studio.learner("ally", seed, released=lambda model, version=None: {"partner": clone}.get(model))
            with contextlib.closing(learner):
                while cpu_s() - began < CPU_S:
                    learner.step()
                ally, report = learner.task.pack(learner.state.best)[0], learner.status()["reinforcement"]
        with OfflineStudio(folder / "test", project) as studio:
            stranger = _clone(studio, "test", seed)
    result = {"ally": _score(kitchen_class, ally, stranger), "clone": _score(kitchen_class, clone, stranger)}
    result |= {"ally_nats": _cross_entropy(ally), "clone_nats": _cross_entropy(clone)}
    print("Overcooked", seed, result, report)
    return result


def run(seeds=SEEDS) -> list[Row]:
    results = [learn(seed) for seed in seeds]
    middle = {key: median(each[key] for each in results) for key in results[0]}
    return [
        Row("Overcooked, beside a stranger's clone", "points", middle["ally"], "the target", 150, 1, True),
        Row("Overcooked, loss on people's moves", "nats", middle["ally_nats"], "its clone", middle["clone_nats"], 0),
    ]
