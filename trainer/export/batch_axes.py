"""Rewrites the edges of an ONNX graph so that the first axis of each input and output counts samples.

Other tools write other layouts. PyTorch's recurrent layers, and so Stable-Baselines3, keep the batch on the second axis
of their state, and Unity ML-Agents has outputs that are constants. The rewriting is done by operators in the graph, so
every runtime, and every game that has shipped, runs the result. A graph that is in order is left as it is.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.version import Array
from peerloom.trainer.export.lifting import inputs_of, rename

Shapes = Mapping[str, tuple[int, ...]]
_Dims = list[int | str | None]  # As ONNX declares axes: a length, the name of a free length, or nothing.


class BatchAxes:
    """Changes `model` and `tensors` in place. `state` names the inputs that are carried state."""

    def __init__(self, model: onnx.ModelProto, tensors: dict[str, Array], state: Collection[str]) -> None:
        self._graph, self._tensors = model.graph, tensors
        self._opset = next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0)
        inputs = {port.name: _dims(port) for port in self._graph.input}
        batch_names = {dims[0] for dims in inputs.values() if dims and isinstance(dims[0], str)}
        self._axes = {name: _batch_axis(dims, batch_names, name in state) for name, dims in inputs.items()}
        self.takes_batches = None not in self._axes.values()
        firsts = {dims[0] if len(dims) > 1 else None for dims in inputs.values()}
        if set(self._axes.values()) == {None} and len(firsts) == 1 and firsts.isdisjoint((None, 1)):
            name = next(iter(inputs))
            raise UsageError(f"the first axis of input {name!r} must count samples: export it as dynamic, or as 1")

    def arrange_inputs(self) -> None:
        for port in self._graph.input:
            dims, axis = _dims(port), self._axes[port.name]
            if axis and self.takes_batches:
                order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims))]
                self._before(port, _moved_first(dims, axis), "Transpose", perm=order)
            elif axis != 0:
                if axis:
                    dims[axis] = 1
                    _declare(port, dims)
                if dims[:1] != [1]:
                    self._before(port, [1, *dims], "Squeeze", axes=[0])

    def arrange_batched_outputs(self, one: Shapes, many: Shapes, count: int) -> bool:
        """From the outputs' shapes for one sample and for `count`. False, and no change, if one mixes samples."""
        varying = {port.name for port in self._graph.input}
        for node in self._graph.node:
            if not varying.isdisjoint(inputs_of(node)):
                varying.update(node.output)
        axes = {name: _grown_axis(one[name], many[name], count) for name in one}
        if any(axis is None and name in varying for name, axis in axes.items()):
            return False
        for port in self._graph.output:
            shape, axis = one[port.name], axes[port.name]
            if axis is None:
                self._repeat(port, shape[1:] if shape[:1] == (1,) else shape)
            elif axis:
                dims = _moved_first(_dims_like(port, shape), axis)
                self._after(port, ["batch", *dims[1:]], "Transpose", perm=_moved_first(range(len(shape)), axis))
        return True

    def arrange_single_outputs(self, one: Shapes) -> None:
        """For a graph that is given one sample at a time."""
        for port in self._graph.output:
            if one[port.name][:1] != (1,):
                self._after(port, [1, *_dims_like(port, one[port.name])], "Unsqueeze", axes=[0])

    def _repeat(self, port: onnx.ValueInfoProto, shape: tuple[int, ...]) -> None:
        """Give each sample a copy of a constant."""
        sizes, count, wanted = (f"{port.name}/{part}" for part in ("sizes", "count", "shape"))
        self._graph.node.append(helper.make_node("Shape", [self._graph.input[0].name], [sizes]))
        self._graph.node.append(helper.make_node("Gather", [sizes, self._integers(f"{count}/at", [0])], [count]))
        parts = [count, self._integers(f"{wanted}/rest", shape)] if shape else [count]
        self._graph.node.append(helper.make_node("Concat", parts, [wanted], axis=0))
        self._after(port, ["batch", *shape], "Expand", wanted)

    def _before(self, port: onnx.ValueInfoProto, dims: _Dims, operator: str, **attributes: Any) -> None:
        outer, inner = self._detach(port, dims)
        count = len(self._graph.node)
        node = self._node(operator, [outer], inner, attributes)
        self._graph.node.insert(len(self._graph.node) - count, node)  # After any constant that it has just added.

    def _after(self, port: onnx.ValueInfoProto, dims: _Dims, operator: str, *others: str, **attributes: Any) -> None:
        outer, inner = self._detach(port, dims)
        self._graph.node.append(self._node(operator, [inner, *others], outer, attributes))

    def _detach(self, port: onnx.ValueInfoProto, dims: _Dims) -> tuple[str, str]:
        """Give the value behind a port a name of its own. Returns the port's name and the value's."""
        outer, inner = port.name, f"{port.name}/as_exported"
        rename(self._graph, {outer: inner})
        if outer in self._tensors:
            self._tensors[inner] = self._tensors.pop(outer)
        port.name = outer
        _declare(port, dims)
        return outer, inner

    def _node(self, operator: str, inputs: list[str], output: str, attributes: dict[str, Any]) -> onnx.NodeProto:
        if "axes" in attributes and self._opset >= 13:  # There they became an input.
            return helper.make_node(operator, [*inputs, self._integers(f"{output}/axes", attributes["axes"])], [output])
        return helper.make_node(operator, inputs, [output], **attributes)

    def _integers(self, name: str, values: Sequence[int]) -> str:
        value = numpy_helper.from_array(np.array(values, np.int64))
        self._graph.node.insert(0, helper.make_node("Constant", [], [name], value=value))
        return name


def _batch_axis(dims: _Dims, batch_names: Collection[object], is_state: bool) -> int | None:
    """The free axis that counts an input's samples. Behind a first axis of 1, a free axis may just be a length."""
    for axis, length in enumerate(dims):
        if not isinstance(length, int) and (dims[0] != 1 or is_state or length in batch_names):
            return axis
    return None


def _grown_axis(one: tuple[int, ...], many: tuple[int, ...], count: int) -> int | None:
    pairs = list(zip(one, many, strict=False)) if len(one) == len(many) else []
    return pairs.index((1, count)) if (1, count) in pairs else None


def _moved_first(items: Sequence[Any], axis: int) -> list[Any]:
    return [items[axis], *items[:axis], *items[axis + 1 :]]


def _dims(port: onnx.ValueInfoProto) -> _Dims:
    return [
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or None for axis in port.type.tensor_type.shape.dim
    ]


def _dims_like(port: onnx.ValueInfoProto, shape: tuple[int, ...]) -> _Dims:
    """The declared axes, or free ones where the exporter left them out."""
    dims = _dims(port)
    return dims if len(dims) == len(shape) else [None] * len(shape)


def _declare(port: onnx.ValueInfoProto, dims: _Dims) -> None:
    port.type.CopyFrom(helper.make_tensor_type_proto(port.type.tensor_type.elem_type, dims))
