"""Whether the gate keeps the better player, on Overcooked, with real daemons and default settings.

The trainer clones people's play and releases the clone. Two changed copies are then published:

- A frozen cook, which has the same probabilities and likelihood, but always takes the likeliest action.
- An eager cook, which seldom stands still. People mostly do, so its likelihood is poor.

`evaluate` is 400 steps of self-play with `act`. The peer is the gate on held-out likelihood, given the same versions.
"""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import onnx

from benchmarks.harness import Row, shared_data
from peerloom.node.models import Version
from peerloom.node.models.checks import with_probes
from peerloom.node.models.version import TEMPERATURE
from peerloom.node.studio import Studio
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.publishing import publish_candidate
from peerloom.trainer.registry import Terms
from peerloom.trainer.registry.gate import held_out_gate
from tests.support.live_training import is_done, released, wait_for_training
from tests.support.processes import run_cli
from tests.support.training import OfflineStudio

STAY = 4
ARENA = """
from kitchen import Kitchen

def play(model, seed):
    kitchen, cooks = Kitchen(), [model.for_player(seat) for seat in (0, 1)]
    return sum(
        kitchen.step([cook.act(**kitchen.view(seat))["action"] for seat, cook in enumerate(cooks)]) for _ in range(400)
    )
"""


def frozen(clone: Version) -> Version:
    """Its graph takes any temperature for 0."""
    model = onnx.load_from_string(clone.graph)
    for node in model.graph.node:
        node.input[:] = ["cold" if name == TEMPERATURE else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Sub", [TEMPERATURE, TEMPERATURE], ["cold"]))
    return with_probes(dataclasses.replace(clone, graph=model.SerializeToString()))[0]


def eager(clone: Version) -> Version:
    (name,) = [name for name, tensor in clone.tensors.items() if name.endswith("bias") and tensor.shape == (6,)]
    bias = clone.tensors[name].copy()
    bias[STAY] -= 3
    return with_probes(dataclasses.replace(clone, tensors={**clone.tensors, name: bias}))[0]


def run() -> list[Row]:
    data, right = shared_data("overcooked"), {"play": 0, "likelihood": 0}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(data / "kitchen.py", folder)
        (folder / "arena.py").write_text(ARENA)
        (folder / "peerloom.toml").write_text((data / "peerloom.toml").read_text() + 'evaluate = "arena:play"\n')
        with LocalNetwork(folder / "peerloom.toml", folder, 1) as network:
            home = network.studio.path
            run_cli(
                "data", "import", data / "train.jsonl.gz", "--stream", "play", "--episode", "player", "--home", home
            )
            wait_for_training(network.studio, "partner", is_done)
            clone = released(network.studio, "partner")
            with Studio(home) as studio:
                by_likelihood = held_out_gate(OfflineStudio(folder, studio).task().judge(studio.catalog), clone)
            for version, should_pass in ((frozen(clone), False), (eager(clone), True)):
                decision = publish_candidate(home, "partner", Candidate(version), Terms())
                verdict = by_likelihood(version)
                print(f"released: {decision.released}, {decision.reason}\n  by likelihood: {verdict.reason}")
                right["play"] += decision.released == should_pass
                right["likelihood"] += verdict.passes == should_pass
    name = "gate: an eager Overcooked cook passes, and a frozen one fails"
    print(f"right verdicts by likelihood: {right['likelihood']}")
    return [Row(name, "right verdicts", right["play"], "both", 2, 1.0, higher_is_better=True)]
