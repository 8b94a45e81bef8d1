"""Players' taste on a real network: a trainer, an edge and a micro node as processes on loopback.

The trainer resumes from the trained dungeon generator. Simulated players of all skills ask for levels with no prompt,
play them, and rate those with many walls two stars higher. Each round waits until the trainer has learned
from all ratings so far, and plays the version that is then live. The gate may have kept the last one.
"""

import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from peerloom.node import MicroNode
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.simnet.levels import MODEL, PROJECT_FILE, STREAM
from peerloom.simnet.levels.judge import judge
from peerloom.simnet.levels.players import play_and_rate
from tests.support.levels import Trained, studio_with_levels
from tests.support.processes import wait_for

LIKES = "many walls"
ROUNDS = 4  # The first version, and three releases.
LEVELS = 200
PLAYERS = 10
_RELEASE_TIMEOUT_S = 900


class Round(NamedTuple):
    liked: float  # The share of levels.
    rating: float
    version: str


def rated_releases(trained: Trained, examples: np.ndarray) -> list[Round]:
    rng, rounds = random.Random(0), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with studio_with_levels(folder, PROJECT_FILE.read_text(), PROJECT_FILE.with_name("judge.py"), examples) as room:
            (training := room.studio.home / "training" / MODEL).mkdir(parents=True)
            shutil.copy(trained.checkpoint, training)
        with (
            LocalNetwork(folder / "peerloom.toml", folder, edges=1) as network,
            MicroNode(network.network_file, folder / "game", consent=True, seal_after_s=3600) as node,
        ):
            for number in range(ROUNDS):
                wait_for(partial(_settled_version, network, node, number * LEVELS), _RELEASE_TIMEOUT_S)
                rounds.append(_play(node, rng))
                print(rounds[-1], file=sys.stderr)
                if len(rounds) < ROUNDS:
                    node.flush(_RELEASE_TIMEOUT_S)
    return rounds


def _settled_version(network: LocalNetwork, node: MicroNode, played: int) -> str | None:
    status, version = network.studio.read_status(), node.generator(MODEL).version
    training = status.get("training", {}).get(MODEL, {})
    rests = (training.get("played"), training.get("state"), training.get("candidate_waits")) == (played, "idle", False)
    return version if rests and version == status["models"].get(MODEL, {}).get("stable") else None


def _play(node: MicroNode, rng: random.Random) -> Round:
    results = []
    for number in range(LEVELS):
        skill = (number % PLAYERS + 0.5) / PLAYERS
        level = node.generator(MODEL).generate(seed=rng.getrandbits(32), skill=skill)
        outcome = play_and_rate(list(level.rows), LIKES, skill, rng)
        with node.episode(STREAM, player=f"player {number % PLAYERS}") as episode:
            episode.record(grid=level.grid, prompt=level.prompt, skill=skill)
            episode.outcome(**outcome)
        results.append((LIKES in judge(list(level.rows))[1], outcome["rating"]))
    return Round(*np.mean(results, axis=0).tolist(), level.version)
