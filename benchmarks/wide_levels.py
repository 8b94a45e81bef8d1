"""Generating a level through Python, HTTP and the command, and a step of training, at 81 cells and at ten times that.

The network is untrained, since a pass costs the same whatever the weights. It is set to place eight pieces, about as
many as a dungeon has, and its critic passes nothing, so each search runs to its end. Figures are medians.
"""

import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy as np
import torch

from benchmarks.harness import Row
from benchmarks.support.growth import growth, seconds
from peerloom.node import MicroNode
from peerloom.node.daemon.roles import API_FILE
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.publishing import publish_candidate
from peerloom.trainer.registry import Terms
from peerloom.trainer.tasks.levels.network import LevelNetwork
from tests.support.levels import studio_with_levels

SHAPES = {"usual": (9, 9), "large": (27, 30)}
PIECES = 8
PROMPT = "any level"
_TABLES = """
[streams.{name}.fields]
grid = {{ dtype = "uint8", shape = {shape}, classes = 3 }}
[models.{name}]
task = "levels"
stream = "{name}"
target = "grid"
generator = {{ judge = "judge:judge", tiles = [".", "#", "@"], pieces = ["@"] }}
"""


def _median_s(action: Callable[[], object], count: int) -> float:
    return statistics.median(seconds(action) for _ in range(count))


def _stop_after_enough_pieces(network: LevelNetwork) -> None:
    """`upcoming` reads each state's count as twelve steps, and the piece is the last state."""
    first, last = network.upcoming[0], network.upcoming[-1]
    for weights in (*first.parameters(), *last.parameters()):
        weights.zero_()
    first.weight[0, 12 * (len(network.features.states) - 1) + PIECES - 1] = 1
    last.weight[0, 0], last.bias[-1] = 40, 20
    network.critic[-1].weight.zero_()  # No edit then seems better than the draft.


def _time(name: str, network: LocalNetwork, node: MicroNode, folder: Path) -> dict[str, float]:
    grids = np.random.default_rng(0).choice(3, (256, *SHAPES[name]), p=[0.7, 0.25, 0.05])
    project = 'name = "alone"' + _TABLES.format(name=name, shape=list(SHAPES[name]))
    with studio_with_levels(folder / name, project, folder / "judge.py", grids) as studio:
        learner = studio.learner()
        learner.loader.follow()
        while not learner.loader.next(may_repeat=True):
            pass
        step_s = _median_s(lambda: learner.state.train(learner.loader.next(may_repeat=True)), 5)
        _stop_after_enough_pieces(learner.state.best.network)
        version, _ = learner.task.pack(learner.state.best)
        learner.close(checkpoint=False)
    publish_candidate(network.studio.path, name, Candidate(version), Terms(force=True))
    generator = node.generator(name)
    if not generator.wait(60) or str(generator.generate()).count("@") != PIECES:
        raise RuntimeError("the generator did not arrive as it was set")
    access = json.loads((network.edges[0].path / API_FILE).read_text())
    command = [Path(sys.executable).with_name("peerloom"), "generate", PROMPT, "--model", name, "--home", node.home]
    with httpx.Client(base_url=access["url"], headers={"Authorization": f"Bearer {access['token']}"}) as client:
        post = functools.partial(client.post, f"/v1/models/{name}/generate", json={"prompt": PROMPT})
        client.get(f"/v1/models/{name}", params={"timeout": 60}, timeout=None).raise_for_status()
        times = {
            "generate, Python": _median_s(lambda: generator.generate(PROMPT), 50),
            "generate, command": _median_s(lambda: subprocess.run(command, check=True, capture_output=True), 3),
            "generate, HTTP": _median_s(lambda: post().raise_for_status(), 50),
            "a step of training": step_s,
        }
    return times


def run() -> list[Row]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "judge.py").write_text(f"def judge(rows):\n    return True, [{PROMPT!r}]\n")
        tables = "".join(_TABLES.format(name=name, shape=list(shape)) for name, shape in SHAPES.items())
        (folder / "peerloom.toml").write_text(f'name = "bench"\n{tables}')
        with (
            LocalNetwork(folder / "peerloom.toml", folder / "network", edges=1, trainer=False) as network,
            MicroNode(network.network_file, folder / "game") as node,
        ):
            usual, large = (_time(name, network, node, folder) for name in SHAPES)
    return [growth(f"{feature}: 81 cells", usual[feature], large[feature]) for feature in usual]
