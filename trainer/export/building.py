"""Writes an ONNX graph operator by operator, for models that are a formula and not a torch module.

graph = GraphBuilder()
values = graph.input("values", "float32", (-1,))
version = graph.version(total=graph.ReduceSum(values * 2.0, [1], keepdims=0))
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from peerloom.node.models import Version
from peerloom.node.models.checks import with_probes
from peerloom.node.releases.model_spec import OPSET_MIN
from peerloom.trainer.export.onnx_files import from_model

END = 2**62  # As the end of a slice.


def _operator(name: str, *, swapped: bool = False) -> Callable[["GraphValue", Any], "GraphValue"]:
    return lambda self, other: self.graph.node(name, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class GraphValue:
    graph: "GraphBuilder"
    name: str

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __and__, __or__, __lt__, __gt__ = map(_operator, ("And", "Or", "Less", "Greater"))
    __rsub__ = _operator("Sub", swapped=True)

    def __invert__(self) -> "GraphValue":
        return self.graph.node("Not", self)

    def cast(self, dtype: str = "float32") -> "GraphValue":
        return self.graph.node("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def unsqueeze(self, *axes: int) -> "GraphValue":
        return self.graph.node("Unsqueeze", self, axes)

    def sum(self, axis: int, *, keep: bool = False) -> "GraphValue":
        return self.graph.node("ReduceSum", self, [axis], keepdims=int(keep))


class GraphBuilder:
    """Each ONNX operator is a method. Python's ints become int64 constants, and its floats float32."""

    def __init__(self, opset: int = OPSET_MIN) -> None:
        self._opset, self._numbers = opset, itertools.count()
        self._graph = onnx.GraphProto(name="model")

    def __getattr__(self, operator: str) -> Callable[..., GraphValue]:
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def input(self, name: str, dtype: str, shape: tuple[int, ...]) -> GraphValue:
        """`shape` is that of one sample, where -1 is any length. The batch axis comes before it."""
        axes: list[int | str] = ["batch", *(f"{name}_length" if length < 0 else length for length in shape)]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, kind, axes))
        return GraphValue(self, name)

    def tensor(self, name: str, values: Any) -> GraphValue:
        """Weights, which the version holds as `tensors["/" + name]`. No field's name has a slash."""
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), f"/{name}"))
        return GraphValue(self, f"/{name}")

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> GraphValue:
        return self.nodes(operator, 1, *inputs, **attributes)[0]

    def nodes(self, operator: str, outputs: int, *inputs: Any, **attributes: Any) -> list[GraphValue]:
        """For an operator with several outputs."""
        given = [self._value(each).name for each in inputs]
        names = [f"/{next(self._numbers)}" for _ in range(outputs)]
        self._graph.node.append(helper.make_node(operator, given, names, **attributes))
        return [GraphValue(self, name) for name in names]

    def version(self, **outputs: GraphValue) -> Version:
        """The checked version with these outputs, whose types and shapes are inferred."""
        for name, value in outputs.items():
            self._graph.node.append(helper.make_node("Identity", [value.name], [name]))
            self._graph.output.add(name=name)
        opsets = [helper.make_opsetid("", self._opset)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
        return with_probes(from_model(onnx.shape_inference.infer_shapes(model, strict_mode=True), {}))[0]

    def _value(self, value: Any) -> GraphValue:
        if isinstance(value, GraphValue):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.node("Constant", value=numpy_helper.from_array(array))
