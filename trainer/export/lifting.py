"""Splits an ONNX model into a weightless graph and its tensors, and removes what tells of the machine that made it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.graph import ELEMENT_TYPES, INLINE_BYTES_MAX
from peerloom.node.models.version import Array

_LIST_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def split_model(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Takes `model` apart in place."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    tensors: dict[str, Array] = {}
    for number, graph in enumerate(list(graphs_in(model.graph))):
        lifted = _lift(graph)
        # Two branches may use one name for different values, and all tensors share one scope.
        names = {name: f"branch{number}/{name}" if number else name for name in lifted}
        rename(graph, names)
        for output in graph.output:
            if number and output.name in names.values():  # A branch cannot return a value of the outer graph as it is.
                graph.node.append(onnx.helper.make_node("Identity", [output.name], [f"{output.name}/returned"]))
                output.name += "/returned"
        tensors |= {names[name]: tensor for name, tensor in lifted.items()}
        _keep(graph.input, [port for port in graph.input if number or port.name not in lifted])
        _strip(graph)
    used = {name for graph in graphs_in(model.graph) for node in graph.node for name in node.input}
    used |= {port.name for port in model.graph.output}
    domains = {node.domain for graph in graphs_in(model.graph) for node in graph.node} | {"", "ai.onnx"}
    bare = onnx.ModelProto(
        ir_version=max(model.ir_version, 4),  # Before 4, every initializer had to be an input too.
        opset_import=[opset for opset in model.opset_import if opset.domain in domains],
        graph=model.graph,
    )
    return bare, {name: tensor for name, tensor in tensors.items() if name in used}


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs_in(inner)


def inputs_of(node: onnx.NodeProto) -> list[str]:
    """With those that its branches or loop body take from outside."""
    return [name for graph in graphs_in(onnx.GraphProto(node=[node])) for inner in graph.node for name in inner.input]


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for inner in graphs_in(graph):
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        values: list[Any] = [*inner.input, *inner.output, *inner.initializer]
        for value in values:
            value.name = names.get(value.name, value.name)


def _lift(graph: onnx.GraphProto) -> dict[str, Array]:
    if graph.sparse_initializer:
        raise UsageError("the model has sparse weights; export it with dense ones")
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    del graph.initializer[:]
    for node in graph.node:
        value = _constant(node)
        # Shapes, axes and single numbers stay: they are part of the architecture, and may rightly be infinite.
        if value is not None and (
            value.nbytes > INLINE_BYTES_MAX or (value.dtype.kind == "f" and (value.size > 1 or np.isnan(value).any()))
        ):
            tensors[node.output[0]] = value
    for index in reversed(range(len(graph.node))):
        if graph.node[index].op_type == "Constant" and graph.node[index].output[0] in tensors:
            del graph.node[index]
    for name, tensor in tensors.items():
        if tensor.dtype.name not in ELEMENT_TYPES:
            raise UsageError(f"the weights {name!r} are {tensor.dtype}; convert the model to float32 or float16")
    return tensors


def _constant(node: onnx.NodeProto) -> Array | None:
    if node.op_type != "Constant" or len(node.attribute) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return numpy_helper.to_array(attribute.t)
    if attribute.name in _LIST_DTYPES:
        return np.array(onnx.helper.get_attribute_value(attribute), _LIST_DTYPES[attribute.name])
    return None


def _strip(graph: onnx.GraphProto) -> None:
    """Exporters record source paths and stack traces in names, documentation and metadata."""
    graph.name = "model"
    del graph.value_info[:]
    parts: list[Any] = [graph, *graph.node, *graph.input, *graph.output]
    for node in graph.node:
        node.ClearField("name")
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
            parts += [attribute.t] if attribute.HasField("t") else []
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")


def _keep(repeated: Any, kept: list[Any]) -> None:
    del repeated[:]
    repeated.extend(kept)
