"""Runs a version's graph so that torch can take gradients to its tensors.

torch runs the nodes that lie between those tensors and the outputs. ONNX Runtime supplies every other value, so an
operator that torch's table lacks stops a gradient and nothing more.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx
import torch
from torch import Tensor

from peerloom.node.models import Session, Version
from peerloom.node.models.version import Array, Arrays
from peerloom.trainer.diffs.operators import FLAT, OPERATORS, Attributes
from peerloom.trainer.diffs.products import REARRANGING, PositionTracker, Product, is_matrix, weight_places
from peerloom.trainer.diffs.recurrent import RECURRENT, run_recurrent
from peerloom.trainer.diffs.runs import Chunk
from peerloom.trainer.export.lifting import inputs_of


class TorchGraph:
    """`carried` is the state that gradients follow from one step to the next."""

    def __init__(self, version: Version, names: Collection[str], carried: Mapping[str, str]) -> None:
        model = onnx.load_model_from_string(version.graph)
        self.blocked: set[str] = set()  # Tensors with a path to the outputs that gradients cannot follow.
        self._nodes: list[tuple[Any, Attributes]] = []
        self._tensors, self._carried = version.tensors, carried
        self.leaves = {name: _to_torch(version.tensors[name]).requires_grad_() for name in names}
        sources = self._find_nodes(model, {})
        if learned := {name: sources[source] for name, source in carried.items() if source in sources}:
            sources = self._find_nodes(model, learned)
        self._views: set[str] = set()  # Values that are rearranged from tensors.
        self._multiplied: set[str] = set()  # The outputs of nodes that multiply by one of those.
        self.layers = self._find_layers()  # Tensors that are used for nothing but products.
        self._positions = PositionTracker({n: version.tensors[n] for n in names if n in self._views})
        needed = {name for node, _ in self._nodes for name in node.input if name and name not in sources}
        self._given = sorted(needed & version.tensors.keys())
        self._ports = sorted((needed & {port.name for port in version.signature.inputs}).union(learned))
        self._supplied = sorted(needed.difference(self._given, self._ports).union(carried.values()) - sources.keys())
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name)
            for name in self._supplied
            if name not in {o.name for o in model.graph.output}
        )
        self._session = Session(dataclasses.replace(version, graph=model.SerializeToString()))

    def run(self, chunk: Chunk) -> Iterator[tuple[dict[str, Any], list[Product]]]:
        """For each step, every value that the tensors reach, by name; and the tensors' products."""
        fixed = {name: _to_torch(self._tensors[name]) for name in self._given} | self.leaves
        state: dict[str, Tensor] = {}
        for feed in chunk:
            feed = feed | {name: value.numpy(force=True).astype(feed[name].dtype) for name, value in state.items()}
            values, products = self._step(feed, fixed | state)
            state = {name: values[source] for name, source in self._carried.items()}
            yield values, products

    def _step(self, feed: Arrays, known: Mapping[str, Tensor]) -> tuple[dict[str, Any], list[Product]]:
        supplied = self._session.run(self._supplied, feed, None) if self._supplied else []
        values: dict[str, Any] = dict(zip(self._supplied, map(_to_torch, supplied), strict=True))
        values |= {name: _to_torch(feed[name]) for name in self._ports} | dict(known)
        products: list[Product] = []

        def multiply(node: Any, x: Tensor, place: int, index: tuple[int, slice]) -> Tensor:
            output: Tensor = x @ values[node.input[place]][index].T
            if block := self._positions.block(node.input[place], index):
                products.append(Product(block, x, output))
            return output

        for node, a in self._nodes:
            inputs = [values.get(name) for name in node.input]
            if node.op_type in RECURRENT:
                result = run_recurrent(node.op_type, a, functools.partial(multiply, node), inputs)
            else:
                result = OPERATORS[node.op_type](a, *inputs)
            values.update(zip(node.output, result if isinstance(result, tuple) else [result], strict=False))
            values.pop("", None)  # The name of an output that is not wanted, and of an input that is not given.
            if node.output[0] in self._views:
                self._positions.follow(node, a, values)
            elif node.output[0] in self._multiplied and (product := self._positions.product(node, a, values)):
                products.append(product)
        return values, [product for product in products if product.block.name in self.layers]

    def _find_nodes(self, model: onnx.ModelProto, state: Mapping[str, set[str]]) -> dict[str, set[str]]:
        """Keep the nodes that torch must run. Returns, for each value, the tensors that it depends on."""
        sources = {name: {name} for name in self.leaves} | dict(state)
        self._nodes = []
        for node in model.graph.node:
            upstream = {source for name in inputs_of(node) for source in sources.get(name, ())}
            if not upstream or node.op_type in FLAT or (node.op_type == "CastLike" and node.input[0] not in sources):
                continue
            if node.op_type in OPERATORS or node.op_type in RECURRENT:
                self._nodes.append((node, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}))
                sources |= dict.fromkeys(filter(None, node.output), upstream)
            else:
                self.blocked |= upstream
        return sources

    def _find_layers(self) -> set[str]:
        views = {name: {name} for name in self.leaves if is_matrix(self._tensors[name].shape)}
        layers: set[str] = set()
        others: set[str] = set()
        for node, a in self._nodes:
            moved = node.input if node.op_type == "Concat" else node.input[:1]
            if node.op_type in REARRANGING and all(value in views for value in moved):
                views |= {output: {name for value in moved for name in views[value]} for output in node.output}
                continue
            for place, value in enumerate(node.input[:1] if node.op_type == "CastLike" else node.input):
                for name in views.get(value, ()):
                    is_product = place in weight_places(node.op_type, a, self._tensors[name].shape)
                    (layers if is_product else others).add(name)
                    if is_product and node.op_type not in RECURRENT:
                        self._multiplied.add(node.output[0])
        self._views = set(views)
        return layers - others


def _to_torch(array: Array) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)
