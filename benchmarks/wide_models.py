"""The registry's commands, a device's catch-up and `data compare`, at a usual size and at ten times that.

Three real edges on loopback, and no trainer. Times through the command include starting Python. The models are MLPs
whose weights move by random noise, which no codec was tuned on. One row stops an edge with SIGSTOP, so that it
accepts connections and never answers.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import psutil
import torch

from benchmarks.harness import Row
from benchmarks.support.growth import SCALE, growth, seconds
from peerloom.node import MicroNode
from peerloom.node.models import to_onnx
from peerloom.node.studio import Studio
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.trainer import publish
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.export import Exporter
from peerloom.trainer.publishing import publish_candidate, with_registry
from peerloom.trainer.registry import Terms
from peerloom.trainer.registry.admission import admit
from peerloom.trainer.registry.signer import ReleaseSigner
from tests.support import toy
from tests.support.releasing import PROJECT, linear, linear_onnx, weight
from tests.support.training import OfflineStudio

INPUTS, WIDTHS = 100, (650, 2190)  # 0.9M and 9.9M parameters.
RELEASES, MISSED, SHARDS = 50, 3, 30
FLAT = 2  # What must not grow with the history may take this many times as long.


def command(home: Path, *arguments: object) -> float:
    line = [Path(sys.executable).with_name("peerloom"), *map(str, arguments), "--home", home]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True))


def order(home: Path, verb: str, *arguments: object) -> float:
    return seconds(lambda: with_registry(home, lambda _, peer, registry: getattr(registry, verb)(peer, *arguments)))


def size_times(home: Path, width: int) -> dict[str, float]:
    torch.manual_seed(0)
    sizes, name = (INPUTS, width, width, width, 10), f"width-{width}"
    layers = [torch.nn.Linear(*sizes[place : place + 2]) for place in range(4)]
    module = torch.nn.Sequential(*(part for layer in layers for part in (torch.nn.Tanh(), layer)))
    samples = {"x": torch.randn(2000, 8) @ torch.randn(8, INPUTS)}
    example = {"x": samples["x"][:2]}
    exporter, file, held_out = Exporter(module, example, ["y"]), home.parent / "next.onnx", home.parent / "samples.npz"
    np.savez(held_out, x=samples["x"].numpy())

    def move() -> None:
        for layer in layers:
            layer.weight.data += 0.1 * layer.weight.std().item() * torch.randn_like(layer.weight)

    def by_python(**options: object) -> float:
        move()
        return seconds(lambda: publish(module, name, home=home, example=example, outputs=["y"], **options))

    def by_command(*options: object) -> float:
        move()
        file.write_bytes(to_onnx(exporter.export()))
        return command(home, "model", "publish", name, file, *options)

    by_python()  # Traces the module.
    return {
        "publish, Python, small diff": by_python(samples=samples),
        "publish, command, small diff": by_command("--samples", held_out),
        "publish, Python, lossless": by_python(),
        "publish, command, lossless": by_command(),
        "rollback, Python": order(home, "rollback", name),
        "rollback, command": command(home, "model", "rollback", name),
    }


def history_times(home: Path, releases: int) -> dict[str, float]:
    name, file = f"history-{releases}", home.parent / "next.onnx"
    with Studio(home) as studio, contextlib.closing((signer := ReleaseSigner(studio)).history):
        versions = [admit(signer, studio, name, Candidate(linear(n)), None, Terms()).version for n in range(releases)]
    order(home, "deliver")
    onnx.save(linear_onnx(weight(releases)), file)
    return {
        "log, command": command(home, "model", "log", name),
        "publish, command": command(home, "model", "publish", name, file),
        "promote, command": command(home, "model", "promote", name, "--version", versions[releases // 2]),
        "rollback, command": command(home, "model", "rollback", name),
        "promote, Python": order(home, "promote", name, versions[releases // 3]),
        "rollback, Python": order(home, "rollback", name),
    }


def catch_up_s(network: LocalNetwork, missed: int) -> float:
    """From opening a node that holds an old version of 1M parameters until it runs the newest."""

    def release(seed: int) -> str:
        return publish_candidate(
            network.studio.path, "bot", Candidate(linear(seed, 1000, changed_rows=10)), Terms()
        ).version

    def run_until(version: str) -> None:
        with MicroNode(network.network_file, home=network.network_file.with_name("game")) as node:
            model = node.model("bot")
            while model.version != version:
                assert model.wait(60, newer_than=model.version)

    run_until(release(100 * missed))
    newest = [release(100 * missed + number + 1) for number in range(missed)][-1]
    return seconds(lambda: run_until(newest))


def silent_edge_row(network: LocalNetwork) -> Row:
    home, stopped = network.studio.path, psutil.Process(network.processes[network.edges[0].path.name].pid)

    def publish_s(seed: int) -> float:
        return seconds(lambda: publish_candidate(home, "bot", Candidate(linear(seed, 1000)), Terms()))

    stopped.suspend()
    try:
        worst_s = max(map(publish_s, range(4)))
    finally:
        stopped.resume()
    return Row("wide_models: publish, Python, one edge of three silent, worst of four", "s", worst_s, "limit", 3, 1)


def compare_s(folder: Path, shards: int) -> float:
    with OfflineStudio(folder, toy.project()) as room:
        names = []
        for seed in range(2):
            room.add(toy.games(20 * shards, seed=seed), shard_rows=200)
            names.append(room.catalog.commit("More play").name)
    return command(folder / "studio", "data", "compare", *names, "--steps", 200)


def rows(folder: Path) -> Iterator[Row]:
    (folder / "peerloom.toml").write_text(PROJECT + "[models.bot]\n")
    with LocalNetwork(folder / "peerloom.toml", folder, 3, trainer=False) as network:
        home = network.studio.path
        yield growth(
            f"wide_models: catch-up, {MISSED} missed releases",
            *(catch_up_s(network, n) for n in (MISSED, SCALE * MISSED)),
        )
        usual, large = (size_times(home, width) for width in WIDTHS)
        yield from (growth(f"wide_models: {job}, 1M parameters", usual[job], large[job]) for job in usual)
        usual, large = (history_times(home, releases) for releases in (RELEASES, SCALE * RELEASES))
        yield growth(
            f"wide_models: log, command, {RELEASES} releases", usual.pop("log, command"), large["log, command"]
        )
        for job, usual_s in usual.items():
            name = f"wide_models: {job}, after {SCALE * RELEASES:,} releases"
            yield Row(name, "ms", 1e3 * large[job], f"after {RELEASES}", 1e3 * usual_s, 1 / FLAT)
        yield silent_edge_row(network)
    times = (compare_s(folder / f"compare-{shards}", shards) for shards in (SHARDS, SCALE * SHARDS))
    yield growth(f"wide_models: data compare, command, {SHARDS} shards a version", *times)


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return list(rows(Path(folder)))
