"""One call through `node.model`, beside bare ONNX Runtime and torch eager, on the same weights and samples.

The models are published to a real network, with input ranges, so every check of a call is on. We are given samples as
a game has them: arrays with no batch axis, and Python numbers. Both peers are given inputs that are already batched and
of the right type, and their outputs are not unpacked. ONNX Runtime gets the faster of a plain `run` and what we use:
inputs and outputs that are bound once, with each sample copied in. torch runs in inference mode on one thread, which
is its fastest for one sample. They take turns, and each figure is the median of the turns' mean times.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Row
from benchmarks.support.checkpoints import Classifier, Recipe, demo, hanabi
from benchmarks.support.publishing import network_for, publish_file
from peerloom.node import MicroNode
from peerloom.node.models import Model, Version
from peerloom.node.models.session import onnx_runtime
from peerloom.trainer.export import to_onnx, to_version

CALLS, TURNS = 310, 25
ALLOWED_US, ALLOWED_SHARE = 5.0, 0.1


def tiny() -> Recipe:
    """As for CartPole, where the cost of the call itself shows most."""

    class Network(nn.Sequential):
        def forward(self, observation: torch.Tensor) -> torch.Tensor:
            return super().forward(observation)

    network = Network(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    return Recipe(
        network, {}, {"observation": np.random.default_rng(0).standard_normal((CALLS, 4), np.float32)}, "", 0, 0
    )


RECIPES = {"tiny": tiny, "demo": demo, "hanabi": hanabi}


def mean_us(call: Callable[[dict], object], samples: list[dict]) -> float:
    started = time.thread_time()
    for sample in samples:
        call(sample)
    return (time.thread_time() - started) / len(samples) * 1e6


def compare(model: Model, module: nn.Module, version: Version, inputs: dict[str, np.ndarray]) -> list[Row]:
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session, names = runtime.InferenceSession(to_onnx(version), options), ["action", "probabilities"]
    played = [{name: c[row] if c.ndim > 1 else c[row].item() for name, c in inputs.items()} for row in range(CALLS)]
    batched = [{name: column[row : row + 1] for name, column in inputs.items()} for row in range(CALLS)]
    tensors = [{name: torch.tensor(value) for name, value in sample.items()} for sample in batched]
    bound, binding = {name: array.copy() for name, array in batched[0].items()}, session.io_binding()
    results = session.run(names, bound)
    for bind, arrays in ((binding.bind_input, bound), (binding.bind_output, dict(zip(names, results, strict=True)))):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def run_bound(sample: dict) -> None:
        for name, array in bound.items():
            array[...] = sample[name]
        session.run_with_iobinding(binding)

    contenders = [
        (lambda sample: model(**sample), played),
        (lambda sample: session.run(names, sample), batched),
        (run_bound, batched),
        (lambda sample: module(**sample), tensors),
    ]
    with torch.inference_mode():
        turns = [[mean_us(*contender) for contender in contenders] for _ in range(TURNS)]
    assert model.version == version.hash
    assert model.status()["fallback_calls"] == 0
    assert np.allclose(results[1][0], model(**played[-1])["probabilities"], atol=1e-5)
    ours, unbound, bound_us, eager = map(statistics.median, zip(*turns, strict=True))
    bare = min(unbound, bound_us)
    allowed = bare + max(ALLOWED_US, ALLOWED_SHARE * bare)
    name = f"inference: {model.name}"
    return [
        Row(name, "µs", ours, f"ONNX Runtime {runtime.__version__}", bare, bare / allowed),
        Row(name, "µs", ours, f"torch {torch.__version__} eager", eager, 2),
    ]


def run() -> list[Row]:
    torch.set_num_threads(1)
    rows = []
    with network_for(RECIPES) as (network, folder), MicroNode(network.network_file, folder / "game") as node:
        for name, make in RECIPES.items():
            recipe = make()
            inputs = {key: column for key, column in recipe.held_out.items() if key != recipe.target}
            module = Classifier(recipe.network).eval()
            version = to_version(module, inputs, ["action", "probabilities"])
            (folder / "model.onnx").write_bytes(to_onnx(version))
            np.savez(folder / "samples.npz", **inputs)
            publish_file(network, name, folder / "model.onnx", "--samples", folder / "samples.npz")
            model = node.model(name, fallback=lambda **_: None)
            assert model.wait(120)
            rows += compare(model, module, version, inputs)
    return rows
