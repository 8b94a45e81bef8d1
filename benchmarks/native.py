"""A C game with the C library, a real sidecar and a real edge, all on this machine.

The game runs at 60 Hz. In each frame it asks ONNX Runtime for the actions of 50 characters, in one batch, and records a
sample of 64 floats for each, in an episode of its own. The policy has two hidden layers of 128. New versions are
published meanwhile, and every frame from the first version to a second after the last swap counts. A frame is missed
when its work ends after the next was due.

Recording is also timed alone, with no pause, beside MCAP's Python writer on the same rows: 16 floats, and frames of
Ms. Pac-Man. Each figure is the median of five runs' means. MCAP gets ready bytes, and the best of no compression, LZ4
and zstd. It checks nothing, and a crash loses the chunk that it holds in memory. We check each value, and hand each
sample to the system before the call returns. A run fails if a sample is dropped, or is not acknowledged.
"""

import importlib.util
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import ROOT, Row, SkippedError, run_script
from benchmarks.support.publishing import publish_file
from peerloom.netflow.home import Home
from peerloom.node.studio.local_network import LocalNetwork
from tests.support.environments import peer_python

PEERLOOM = Path(sys.executable).with_name("peerloom")
MCAP = "MCAP 1.7"
FRAME_MS, BUDGET_MS = 1000 / 60, 0.5
SWAPS, RUNS = 3, 5
WIDTHS = (64, 128, 128, 16)
PROJECT = """
name = "native"
[streams.play.fields]
seen = { dtype = "float32", shape = [64] }
action = { dtype = "uint8", classes = 16 }
[streams.vectors.fields]
x = { dtype = "float32", shape = [16] }
[streams.frames.fields]
x = { dtype = "uint8", shape = [210, 160, 3] }
[models.bot]
"""


def build_game(folder: Path) -> Path:
    runtime = next(Path(importlib.util.find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so.*"), None)
    if runtime is None or shutil.which("cc") is None:
        raise SkippedError("it needs Linux and a C compiler")
    (folder / "libonnxruntime.so.1").symlink_to(runtime)  # The name that the library gives itself.
    subprocess.run([PEERLOOM, "codegen", folder / "peerloom.toml", "--output", folder / "streams.h"], check=True)
    library = ROOT / "clients" / "c"
    sources = [ROOT / "benchmarks" / "support" / "native_game.c", library / "peerloom.c", runtime]
    options = ["-std=c99", "-O2", "-pthread", f"-I{library}", f"-I{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", *options, *sources, "-o", folder / "game"], check=True)
    return folder / "game"


def save_policy(path: Path, seed: int) -> None:
    rng, nodes, weights, last = np.random.default_rng(seed), [], [], "seen"
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(WIDTHS)):
        for name, shape in ((f"w{layer}", (inputs, outputs)), (f"b{layer}", outputs)):
            weights.append(numpy_helper.from_array(rng.normal(0, inputs**-0.5, shape).astype(np.float32), name))
        if layer:
            nodes.append(helper.make_node("Relu", [last], [last := f"h{layer}"]))
        nodes.append(helper.make_node("Gemm", [last, f"w{layer}", f"b{layer}"], [last := f"y{layer}"]))
    nodes.append(helper.make_node("ArgMax", [last], ["action"], axis=1, keepdims=0))
    seen = helper.make_tensor_value_info("seen", TensorProto.FLOAT, ["batch", WIDTHS[0]])
    action = helper.make_tensor_value_info("action", TensorProto.INT64, ["batch"])
    graph = helper.make_graph(nodes, "bot", [seen], [action], weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)


def play(network: LocalNetwork, game: Path) -> list[Row]:
    command = [game, network.network_file, game.with_name("player"), PEERLOOM, "play", str(SWAPS)]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        for seed in range(SWAPS + 1):
            save_policy(game.with_name("bot.onnx"), seed)
            publish_file(network, "bot", game.with_name("bot.onnx"))
            assert len(process.stdout.readline().strip()) == 64
        work_ms, done_ms = np.loadtxt(process.stdout).T / 1e6
    assert process.returncode == 0
    on_time = (done_ms <= FRAME_MS).sum()
    return [
        Row("native: mean frame, 50 characters", "ms", work_ms.mean(), "limit", BUDGET_MS, 1),
        Row("native: 99th percentile frame", "ms", np.percentile(work_ms, 99), "limit", BUDGET_MS, 1),
        Row(f"native: frames on time over {SWAPS} swaps", "frames", on_time, "all", len(done_ms), 1, True),
    ]


def atari_frames(count: int) -> np.ndarray:
    with gymnasium.make("ale_py:ALE/MsPacman-v5") as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        return np.stack([env.step(env.action_space.sample())[0] for _ in range(count)])


def record(network: LocalNetwork, game: Path, stream: str, rows: np.ndarray, count: int) -> Row:
    rows.tofile(file := game.with_name("rows"))
    arguments, ours, peer = [str(file), str(rows[0].nbytes), str(count)], [], []
    for run in range(RUNS):
        home = Home(game.with_name(f"{stream}-{run}"))
        ours.append(
            float(subprocess.check_output([game, network.network_file, home.path, PEERLOOM, stream, *arguments]))
        )
        assert home.read_status()["counters"]["samples_sealed"] == count
        peer.append(run_script(peer_python(["mcap==1.7.*"]), "mcap_rows.py", *arguments))
    return Row(f"native: mean record, {stream}", "µs", statistics.median(ours), MCAP, statistics.median(peer), 2)


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "peerloom.toml").write_text(PROJECT)
        game, vectors = build_game(folder), np.random.default_rng(0).normal(size=(20_000, 16)).astype(np.float32)
        with LocalNetwork(folder / "peerloom.toml", folder / "dev", edges=1, trainer=False) as network:
            return [
                *play(network, game),
                record(network, game, "vectors", vectors, 200_000),
                record(network, game, "frames", atari_frames(300), 1000),
            ]
