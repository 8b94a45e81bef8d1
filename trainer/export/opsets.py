"""Rewrites a version for an older ONNX opset, which engines' own runtimes need. The weights stay as they are.

onnx's own converter has no way down for most operators. Here an operator that the older opset lacks is replaced by the
function that defines it, and a few others are rewritten. The result must pass onnx's checker and give the same outputs.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.inliner
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import BadModelError, Session, Version, check_version
from peerloom.node.models.checks import run_probes
from peerloom.node.models.version import Array, Arrays
from peerloom.trainer.export.lifting import graphs_in, inputs_of
from peerloom.trainer.export.modules import mismatch

_STANDARD = ("", "ai.onnx")
_ONNX_ERRORS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError


class _NoOlderFormError(Exception):
    pass


def at_opset(version: Version, opset: int) -> Version:
    """The same model at this opset or an older one, with an IR version to match. Raises UsageError if it cannot be."""
    model = onnx.load_model_from_string(version.graph)
    source = max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)
    target = helper.make_opsetid("", min(opset, defs.onnx_opset_version()))
    ir_version = min(model.ir_version, helper.find_min_ir_version_for([target]))
    if source <= opset and ir_version == model.ir_version:
        return version
    try:
        model = _lowered(model, version.tensors, source, opset) if source > opset else model
        model.ir_version = ir_version
        used = {name for node in model.graph.node for name in inputs_of(node)} | {p.name for p in model.graph.output}
        tensors = {name: tensor for name, tensor in version.tensors.items() if name in used}
        onnx.checker.check_model(_with_tensors_as_inputs(model, tensors), full_check=source > opset)
        older = dataclasses.replace(version, graph=model.SerializeToString(deterministic=True), tensors=tensors)
        check_version(older)
        _compare(version, older)
    except (_NoOlderFormError, BadModelError, *_ONNX_ERRORS) as error:
        raise UsageError(
            f"the project asks for opset {opset}, and this model cannot be converted from opset {source}: "
            f"{error!s:.400}. Export it at opset {opset}, or raise `opset` in the project file"
        ) from error
    return older


def _with_tensors_as_inputs(model: onnx.ModelProto, tensors: Arrays) -> onnx.ModelProto:
    """A copy that onnx can check and infer types in. It has no outputs, whose shapes exporters often leave out."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for name, tensor in tensors.items():
        kind = helper.np_dtype_to_tensor_dtype(tensor.dtype)
        copy.graph.input.append(helper.make_tensor_value_info(name, kind, tensor.shape))
    del copy.graph.output[:]
    return copy


def _lowered(model: onnx.ModelProto, tensors: Arrays, source: int, opset: int) -> onnx.ModelProto:
    typed = onnx.shape_inference.infer_shapes(_with_tensors_as_inputs(model, tensors), data_prop=True)
    if lacking := {node.op_type for node in _nodes(typed) if not defs.has(node.op_type, opset)}:
        functions = [("", name) for name in sorted(lacking)]
        typed = onnx.inliner.inline_selected_functions(typed, functions, inline_schema_functions=True)
    rewriter = _Rewriter(typed, tensors, source, opset)
    for graph in reversed(list(graphs_in(typed.graph))):  # Inner ones first, since replacing a node copies them.
        nodes = [older for node in graph.node for older in rewriter.older_form(node)]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
    needed, kept = {port.name for port in model.graph.output}, []
    for node in reversed(typed.graph.node):  # What only computed an operator's axes is of no use now.
        if needed.intersection(node.output):
            needed.update(inputs_of(node))
            kept.append(node)
    del model.graph.node[:]
    model.graph.node.extend(reversed(kept))
    for each in model.opset_import:
        each.version = opset if each.domain in _STANDARD else each.version
    return model


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for graph in graphs_in(model.graph) for node in graph.node if node.domain in _STANDARD)


class _Rewriter:
    def __init__(self, typed: onnx.ModelProto, tensors: Arrays, source: int, opset: int) -> None:
        self._tensors, self._source, self._opset = tensors, source, opset
        self._makers = {name: _copy(node) for node in _nodes(typed) for name in node.output}
        self._shapes = {
            value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            for graph in graphs_in(typed.graph)
            for value in (*graph.input, *graph.value_info)
        }

    def older_form(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        node = _copy(node)
        if node.domain not in _STANDARD:
            yield node
            return
        if not defs.has(node.op_type, self._opset):
            raise _NoOlderFormError(f"opset {self._opset} has no operator {node.op_type}")
        older, newer = (defs.get_schema(node.op_type, opset) for opset in (self._opset, self._source))
        values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        for attribute in [each for each in node.attribute if each.name not in older.attributes]:
            value, default = values[attribute.name], newer.attributes[attribute.name].default_value
            if attribute.name == "num_outputs":
                yield self._split_sizes(node, values.get("axis", 0))
            elif not (
                attribute.name == "noop_with_empty_axes"
                or (attribute.name == "dilations" and set(value) == {1})
                or (default.type and value == helper.get_attribute_value(default))
            ):
                raise _NoOlderFormError(f"there {node.op_type} has no attribute {attribute.name!r}")
            node.attribute.remove(attribute)
        if node.op_type.startswith("Reduce") and "axes" in older.attributes and "axes" not in newer.attributes:
            axes = self._constant(node.input[1], node).ravel().tolist() if any(node.input[1:]) else []
            del node.input[1:]
            if axes:
                node.attribute.append(helper.make_attribute("axes", axes))
            elif values.get("noop_with_empty_axes"):
                node = helper.make_node("Identity", node.input, node.output)
        while len(node.input) > older.max_input and not node.input[-1]:
            del node.input[-1]
        yield node

    def _split_sizes(self, node: onnx.NodeProto, axis: int) -> onnx.NodeProto:
        """Gives a Split the sizes of its parts as an input, and returns the node that holds them."""
        shape, count = self._shapes.get(node.input[0]), len(node.output)
        if not shape or not shape[axis]:
            raise _NoOlderFormError("there Split needs the sizes of its parts, which are not fixed")
        part = -(-shape[axis] // count)
        sizes = np.array([*[part] * (count - 1), shape[axis] - part * (count - 1)], np.int64)
        node.input[1:] = [f"{node.output[0]}/sizes"]
        return helper.make_node("Constant", [], node.input[1:], value=numpy_helper.from_array(sizes))

    def _constant(self, name: str, user: onnx.NodeProto) -> Array:
        if name in self._tensors:
            return self._tensors[name]
        if (maker := self._makers.get(name)) is None:
            raise _NoOlderFormError(f"there {user.op_type} needs fixed axes, and these depend on {name!r}")
        feed = {each: self._constant(each, user) for each in maker.input if each}
        [value] = ReferenceEvaluator(maker, opsets={"": self._source}).run([name], feed)
        return np.asarray(value)


def _copy(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.ClearField("name")
    return copy


def _compare(version: Version, older: Version) -> None:
    expected, found = (run_probes(Session(each), version.ranges) for each in (version, older))
    is_half = any(tensor.dtype == np.float16 for tensor in version.tensors.values())
    has_floats = any(values.dtype.kind == "f" for values in expected.values())
    for name in version.probes:  # An output that is drawn at random is not among them.
        if problem := mismatch(found[name], expected[name], is_half, has_floats):
            raise _NoOlderFormError(f"its output {name!r} then {problem}")
