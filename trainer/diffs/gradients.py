"""Runs a version's graph so that torch can take gradients to its tensors.

torch runs the nodes that lie between those tensors and the outputs. ONNX Runtime supplies every other value, so an
operator that torch's table lacks stops a gradient and nothing more.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from peerloom.node.models import Session, Version
from peerloom.node.models.version import Array, Arrays
from peerloom.trainer.diffs.operators import FLAT, OPERATORS, Attributes
from peerloom.trainer.export.lifting import inputs_of


@dataclass(frozen=True)
class Use:
    """A node that multiplies its first input by one of the tensors."""

    operator: str
    attributes: Attributes
    input: str
    output: str
    transposed: bool  # The tensor's rows meet the input, and its columns make the output.


class TorchGraph:
    def __init__(self, version: Version, names: Collection[str]) -> None:
        model = onnx.load_model_from_string(version.graph)
        self.blocked: set[str] = set()  # Tensors with a path to the outputs that gradients cannot follow.
        self._nodes: list[tuple[Any, Attributes]] = []
        self._tensors = version.tensors
        self.leaves = {name: _to_torch(version.tensors[name]).requires_grad_() for name in names}
        sources = {name: {name} for name in names}
        for node in model.graph.node:
            upstream = {source for name in inputs_of(node) for source in sources.get(name, ())}
            if not upstream or node.op_type in FLAT or (node.op_type == "CastLike" and node.input[0] not in sources):
                continue
            if node.op_type in OPERATORS:
                self._nodes.append((node, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}))
                sources |= dict.fromkeys(node.output, upstream)
            else:
                self.blocked |= upstream
        self.uses = self._find_uses(version)
        needed = {name for node, _ in self._nodes for name in node.input if name and name not in sources}
        self._given = sorted(needed & {*version.tensors, *(port.name for port in version.signature.inputs)})
        self._supplied = sorted(needed.difference(self._given))
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name)
            for name in self._supplied
            if name not in {o.name for o in model.graph.output}
        )
        self._session = Session(dataclasses.replace(version, graph=model.SerializeToString()))

    def run(self, feed: Arrays) -> dict[str, Any]:
        """Every value that the tensors reach, by name."""
        supplied = self._session.run(self._supplied, feed, None) if self._supplied else []
        values: dict[str, Any] = dict(zip(self._supplied, map(_to_torch, supplied), strict=True))
        values |= {name: _to_torch(feed[name] if name in feed else self._tensors[name]) for name in self._given}
        values |= self.leaves
        for node, attributes in self._nodes:
            result = OPERATORS[node.op_type](attributes, *(values.get(name) for name in node.input))
            values.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=False))
        return values

    def _find_uses(self, version: Version) -> dict[str, list[Use]]:
        """For each tensor that is used for nothing but such products, those products."""
        views = {name: (name, False) for name in self.leaves}  # A value that is a tensor, or its transpose.
        uses: dict[str, list[Use]] = {}
        other = set()
        for node, a in self._nodes:
            for place, value in enumerate(node.input):
                if value not in views:
                    continue
                name, flipped = views[value]
                shape = version.tensors[name].shape
                is_matrix = len(shape) == 2 and min(shape) > 1
                if node.op_type in ("Identity", "Cast") or (is_matrix and node.op_type == "Transpose"):
                    views[node.output[0]] = (name, flipped != (node.op_type == "Transpose" and a.get("perm") != [0, 1]))
                elif place == 1 and is_matrix and node.op_type in ("MatMul", "Gemm") and not a.get("transA"):
                    transposed = flipped == bool(a.get("transB"))
                    uses.setdefault(name, []).append(Use(node.op_type, a, node.input[0], node.output[0], transposed))
                elif (
                    place == 1
                    and node.op_type == "Conv"
                    and a.get("group", 1) == 1
                    and shape[0] > 1 < shape[-1] * shape[1]
                ):
                    a = {**a, "kernel_shape": shape[2:]}
                    uses.setdefault(name, []).append(Use("Conv", a, node.input[0], node.output[0], False))
                else:
                    other.add(name)
        return {name: found for name, found in uses.items() if name not in other}


def _to_torch(array: Array) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)
