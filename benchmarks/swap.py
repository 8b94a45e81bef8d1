"""A 60 Hz game loop, which calls an 11M-parameter model on every frame, while new versions of it are swapped in.

The game is a process of its own with a real `MicroNode`. Each version is published to a real edge while the game runs,
and the game's sidecar fetches, rebuilds and checks it, all on this machine. A frame is missed when its call returns
after the next frame was due. Every frame from the first publication to a second after the last swap counts.
"""

import itertools
import json
import subprocess
import sys
import time

import numpy as np

from benchmarks.harness import Row
from peerloom.node import MicroNode
from tests.support.environments import ROOT

FRAME_S = 1 / 60
SWAPS = 3
WIDTHS = (256, 2048, 2048, 2048, 1024, 16)
TIMEOUT_S = 300


def play(network_file: str, home: str) -> None:
    """Prints each version as it comes into use, and at the end how long after its start each frame was done."""
    x = np.ones(WIDTHS[0], np.float32)
    with MicroNode(network_file, home) as node:
        model = node.model("big")
        assert model.wait(TIMEOUT_S)
        versions, frames_s, frames_left = [], [], 60
        due = started = time.perf_counter()
        while frames_left and due < started + TIMEOUT_S:
            time.sleep(max(due - time.perf_counter(), 0))
            model(x=x)
            done = time.perf_counter()
            frames_s.append(done - due)
            due = max(due + FRAME_S, done)
            if model.version not in versions:
                versions.append(model.version)
                print(model.version, flush=True)
            frames_left -= len(versions) > SWAPS
    print(json.dumps(frames_s))


def run() -> list[Row]:
    # The game's process imports this module too, and a game does not load these.
    import torch
    from torch import nn

    from benchmarks.support.publishing import network_for, publish_file
    from peerloom.trainer.export import Exporter, to_onnx

    torch.manual_seed(0)
    module = nn.Sequential(*(part for pair in itertools.pairwise(WIDTHS) for part in (nn.Linear(*pair), nn.Tanh())))
    exporter = Exporter(module, {"x": np.ones((2, WIDTHS[0]))}, ["y"])
    with network_for(["big"]) as (network, folder):
        hashes = []
        for index in range(SWAPS + 1):
            for parameter in module.parameters():
                parameter.data += 1e-3 * torch.randn_like(parameter)
            version = exporter.export()
            assert version.parameters > 11e6
            (folder / f"{index}.onnx").write_bytes(to_onnx(version))
            hashes.append(version.hash)
        command = [sys.executable, "-m", "benchmarks.swap", network.network_file, folder / "game"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as game:
            for index, expected in enumerate(hashes):
                publish_file(network, "big", folder / f"{index}.onnx")
                assert game.stdout.readline().strip() == expected
            frames_s = np.array(json.loads(game.stdout.readline()))
    on_time = int((frames_s <= FRAME_S).sum())
    return [
        Row(
            f"swap: frames on time over {SWAPS} swaps",
            "frames",
            on_time,
            "all",
            len(frames_s),
            1,
            higher_is_better=True,
        ),
        Row("swap: worst frame", "ms", 1e3 * frames_s.max(), "one frame at 60 Hz", 1e3 * FRAME_S, 1),
    ]


if __name__ == "__main__":
    play(*sys.argv[1:])
