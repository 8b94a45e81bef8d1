"""Scripted dungeon players of four styles over five releases, and Hanabi's real players, through the network."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, SkippedError, shared_data
from benchmarks.support.trained_network import trained_network
from tests.support.live_ops import STYLES, adjusted_rand_index, segments_of, styled_game
from tests.support.processes import run_cli
from tests.support.training import OfflineStudio, hanabi_games

RELEASES, BATCHES_MAX, BATCH = 5, 15, 300
HANABI = """name = "hanabi"
[streams.moves.fields]
plays = "bool"
discards = "bool"
hints_colour = "bool"
hints_rank = "bool"
scores = "bool"
[models.style]
task = "segments"
stream = "moves"
inputs = ["plays", "discards", "hints_colour", "hints_rank", "scores"]
"""


def dungeon() -> list[Row]:
    """Each batch has another mix of styles, so the order of the segments' sizes changes."""
    rng, truth = np.random.default_rng(0), np.arange(400) % 4
    test = [styled_game(style, 10**6 + number) for number, style in enumerate(truth)]
    found = {}
    with trained_network(STYLES + "training.release_every_s = 1") as (network, learn):
        for batch in range(BATCHES_MAX):
            styles = rng.choice(4, BATCH, p=np.roll([0.4, 0.3, 0.15, 0.15], batch))
            model = learn([styled_game(style, batch * BATCH + number) for number, style in enumerate(styles)])
            found[model.version] = np.array([model(**columns)["segment"] for columns, _ in test])
            if len(found) == RELEASES:
                break
        print(run_cli("model", "segments", "style", "--home", network.studio.path).stdout)
    indices = [adjusted_rand_index(labels, truth) for labels in found.values()]
    ids = [[int(np.bincount(labels[truth == style]).argmax()) for style in range(4)] for labels in found.values()]
    print(f"{batch + 1} batches; adjusted Rand indices {np.round(indices, 3)}; each style's id {ids}")
    kept = sum(each == ids[0] and len(set(each)) == 4 for each in ids)
    return [
        Row("segments: four styles, the worst release", "adjusted Rand index", min(indices), "the goal", 0.9, 1, True),
        Row("segments: releases that keep every style's id", "releases", kept, "the goal", RELEASES, 1, True),
    ]


def shorter_episodes() -> None:
    """An episode of fewer dungeons shows less of a style."""
    for dungeons in (1, 3):
        games, truth = [styled_game(number % 4, number, dungeons) for number in range(1000)], np.arange(1000) % 4
        with tempfile.TemporaryDirectory() as folder, OfflineStudio(Path(folder), STYLES) as room:
            room.add(games[:600])
            labels = segments_of(room.finish(room.learner()).version, games[600:])
        print(f"{dungeons} dungeons: {len(set(labels))} segments, index {adjusted_rand_index(labels, truth[600:]):.2f}")


def hanabi() -> None:
    games = []
    for moves, _ in hanabi_games(shared_data("hanabi") / "train.jsonl.gz"):
        kinds = {
            name: moves["action"] // 5 == kind
            for kind, name in enumerate(("plays", "discards", "hints_colour", "hints_rank"))
        }
        games.append((kinds | {"scores": moves["reward"] > 0}, {}))
    with trained_network(HANABI) as (network, learn):
        learn(games)
        print(run_cli("model", "segments", "style", "--home", network.studio.path).stdout)


def run() -> list[Row]:
    with contextlib.suppress(SkippedError):
        hanabi()
    shorter_episodes()
    return dungeon()
