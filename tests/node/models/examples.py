"""Small versions built straight from ONNX, which is far quicker than tracing a module."""

import dataclasses
import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from peerloom.netflow.base.disk import Disk
from peerloom.node.models import Assignment, VersionStore, write_assignments
from peerloom.node.models.checks import with_probes
from peerloom.trainer.export.onnx_files import from_model

FLOAT = TensorProto.FLOAT
node = helper.make_node


def onnx_model(nodes, inputs, outputs, tensors, batch="batch"):
    """`inputs` maps a name to its element type and the shape of one sample; `outputs` to its element type."""
    graph = helper.make_graph(
        nodes,
        "example",
        [helper.make_tensor_value_info(name, kind, [batch, *shape]) for name, (kind, shape) in inputs.items()],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()],
        [numpy_helper.from_array(np.asarray(tensor), name) for name, tensor in tensors.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def version_of(model, state=None, samples=None):
    return with_probes(from_model(model, state or {}, samples))[0]


def mlp_model(widths=(4, 16, 3), seed=0, batch="batch"):
    """From "x" to "action" and "probabilities"."""
    rng = np.random.default_rng(seed)
    nodes, tensors, value = [], {}, "x"
    for layer, (before, after) in enumerate(itertools.pairwise(widths)):
        tensors[f"w{layer}"] = rng.standard_normal((after, before), np.float32) * np.float32((2 / before) ** 0.5)
        tensors[f"b{layer}"] = rng.standard_normal(after, np.float32) / 10
        nodes.append(node("Gemm", [value, f"w{layer}", f"b{layer}"], [logits := f"y{layer}"], transB=1))
        if layer < len(widths) - 2:
            nodes.append(node("Relu", [logits], [value := f"h{layer}"]))
    nodes += [node("Softmax", [logits], ["probabilities"]), node("ArgMax", [logits], ["action"], axis=1, keepdims=0)]
    outputs = {"action": TensorProto.INT64, "probabilities": FLOAT}
    return onnx_model(nodes, {"x": (FLOAT, widths[:1])}, outputs, tensors, batch)


def mlp(widths=(4, 16, 3), seed=0, samples=None):
    return version_of(mlp_model(widths, seed), samples=samples)


def scaled_sum(factor, names=("x",), kind=FLOAT, shape=(), samples=None):
    """Its output "y" is `factor` times the sum of its inputs."""
    nodes = [node("Cast", [name], [f"{name}'"], to=FLOAT) for name in names]
    nodes += [node("Sum", [f"{name}'" for name in names], ["sum"]), node("Mul", ["sum", "factor"], ["y"])]
    inputs = dict.fromkeys(names, (kind, shape))
    return version_of(onnx_model(nodes, inputs, {"y": FLOAT}, {"factor": np.float32(factor)}), samples=samples)


def list_echo():
    """It takes up to three "units" of two numbers, and answers with what its graph was fed: "padded" and "count"."""
    nodes = [node("Identity", ["units"], ["padded"]), node("Identity", ["_count_units"], ["count"])]
    inputs = {"units": (TensorProto.UINT8, (3, 2)), "_count_units": (TensorProto.INT32, ())}
    return version_of(onnx_model(nodes, inputs, {"padded": TensorProto.UINT8, "count": TensorProto.INT32}, {}))


def counter(factor=1.0, width=1):
    """Its output "total" adds up `factor` times "x", through carried state."""
    nodes = [node("Mul", ["x", "factor"], ["step"]), node("Add", ["step", "before"], ["total"])]
    inputs = {"x": (FLOAT, (1,)), "before": (FLOAT, (width,))}
    return version_of(onnx_model(nodes, inputs, {"total": FLOAT}, {"factor": np.float32(factor)}), {"before": "total"})


def with_weights(version, **tensors):
    """Unchecked, and with the old probes."""
    return dataclasses.replace(version, tensors={**version.tensors, **tensors})


def nudged(version, size, seed=1):
    """As if trained on: each weight moves by `size` of its tensor's spread."""
    rng = np.random.default_rng(seed)
    floats = {name: t for name, t in version.tensors.items() if t.dtype.kind == "f" and np.isfinite(t).all()}
    moved = {n: np.asarray(t + size * t.std() * rng.standard_normal(t.shape), t.dtype) for n, t in floats.items()}
    return with_probes(with_weights(version, **moved))[0]


def assign(folder, version, *earlier, release=1, unit=b""):
    """Do what the sidecar does, for a model called "bot"."""
    for each in (version, *earlier):
        VersionStore(folder, Disk()).put(each)
    write_assignments(folder, Disk(), {"bot": Assignment(version.hash, release, unit, tuple(e.hash for e in earlier))})


def drawing_policy():
    """It draws "action" from the logits "x" as a trained policy's graph does, but with a simpler hash of the seed."""
    nodes = [
        node("Mod", ["_seed", "prime"], ["row"]),
        node("Gather", ["noise", "row"], ["gumbel"]),
        node("Unsqueeze", ["_temperature", "axis"], ["heat"]),
        node("Mul", ["gumbel", "heat"], ["scaled"]),
        node("Add", ["x", "scaled"], ["noisy"]),
        node("ArgMax", ["noisy"], ["action"], axis=1, keepdims=0),
        node("Softmax", ["x"], ["probabilities"]),
        node("Identity", ["_seed"], ["_next_seed"]),
        node("Identity", ["_temperature"], ["_next_temperature"]),
    ]
    inputs = {"x": (FLOAT, (4,)), "_seed": (TensorProto.INT32, ()), "_temperature": (FLOAT, ())}
    outputs = {"action": TensorProto.INT64, "probabilities": FLOAT}
    outputs |= {"_next_seed": TensorProto.INT32, "_next_temperature": FLOAT}
    noise = np.random.default_rng(0).gumbel(size=(20_011, 4)).astype(np.float32)
    tensors = {"prime": np.int32(len(noise)), "noise": noise, "axis": np.array([1])}
    state = {name: f"_next{name}" for name in ("_seed", "_temperature")}
    return version_of(onnx_model(nodes, inputs, outputs, tensors), state)
