"""A variant whose large matrix products run on 8-bit weights. Each output has a scale; inputs are scaled on the fly.

Weights are unsigned around 128, since x86 CPUs without VNNI saturate in products of unsigned by signed bytes.
"""

import dataclasses
from collections.abc import Collection

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

from peerloom.node.models import Version
from peerloom.node.models.version import Array
from peerloom.trainer.diffs.fidelity import FidelityCheck, FidelityResult
from peerloom.trainer.export.lifting import inputs_of

_WEIGHTS_MIN = 4096  # A smaller layer runs no faster for it.
_OPSET_MIN = 11  # DynamicQuantizeLinear


def int8_variant(version: Version, judge: FidelityCheck) -> tuple[Version, FidelityResult] | None:
    """With as many layers in int8 as the gate allows, or None if it allows none. The variant has no probes yet."""
    layers = list(_layers(onnx.load_model_from_string(version.graph), version))
    ranked = False
    while layers:
        variant = _quantize(version, layers)
        verdict = judge.verdict(variant)
        if verdict.load <= 1:
            return variant, verdict
        if not ranked:
            layers.sort(key=lambda layer: judge.verdict(_quantize(version, [layer])).load)
            ranked = True
        layers.pop()
    return None


def _layers(model: onnx.ModelProto, version: Version) -> dict[int, Array]:
    """By the index of its node, each product's weights as inputs by outputs."""
    if any(opset.version < _OPSET_MIN for opset in model.opset_import if opset.domain in ("", "ai.onnx")):
        return {}
    matrices = {
        n: t for n, t in version.tensors.items() if t.ndim == 2 and t.dtype == np.float32 and t.size >= _WEIGHTS_MIN
    }
    layers = {}
    for index, node in enumerate(model.graph.node):
        a = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Transpose" and node.input[0] in matrices:
            matrices[node.output[0]] = matrices[node.input[0]].transpose(a.get("perm"))
        plain = not a.get("transA") and a.get("alpha", 1) == a.get("beta", 1) == 1
        if node.op_type in ("MatMul", "Gemm") and plain and node.input[1] in matrices:
            layers[index] = matrices[node.input[1]].T if a.get("transB") else matrices[node.input[1]]
    return layers


def _quantize(version: Version, chosen: Collection[int]) -> Version:
    model = onnx.load_model_from_string(version.graph)
    layers, tensors, nodes = _layers(model, version), dict(version.tensors), []
    for index, node in enumerate(model.graph.node):
        if index not in chosen:
            nodes.append(node)
            continue
        parts = ("weights", "scales", "zero", "x", "x_scale", "x_zero", "sums", "floats", "scale", "product")
        weights, scales, zero, x, x_scale, x_zero, sums, floats, scale, product = (f"int8/{index}/{p}" for p in parts)
        tensors[scales] = np.maximum(np.abs(layers[index]).max(axis=0) / 127, np.float32(1e-20))
        tensors[weights] = np.ascontiguousarray(np.rint(layers[index] / tensors[scales]) + 128, np.uint8)
        tensors[zero] = np.array(128, np.uint8)
        bias = [name for name in node.input[2:] if name]
        nodes += [
            make_node("DynamicQuantizeLinear", node.input[:1], [x, x_scale, x_zero]),
            make_node("MatMulInteger", [x, weights, x_zero, zero], [sums]),
            make_node("Cast", [sums], [floats], to=onnx.TensorProto.FLOAT),
            make_node("Mul", [x_scale, scales], [scale]),
            make_node("Mul", [floats, scale], [product]),
            make_node("Add" if bias else "Identity", [product, *bias], node.output),
        ]
    used, kept = {port.name for port in model.graph.output}, []
    for node in reversed(nodes):  # Leaves out the float weights, and their transposes.
        if used.intersection(node.output):
            used.update(inputs_of(node))
            kept.append(node)
    graph = onnx.helper.make_graph(kept[::-1], model.graph.name, model.graph.input, model.graph.output)
    model.graph.CopyFrom(graph)
    tensors = {name: tensor for name, tensor in tensors.items() if name in used}
    return dataclasses.replace(version, graph=model.SerializeToString(deterministic=True), tensors=tensors, probes={})
