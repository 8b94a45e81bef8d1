"""The little of ONNX's protobuf that a node needs, since it runs without the onnx package.

A version's graph uses its tensors by name and does not declare them. They are added here, when it is loaded or saved.
Field numbers are those of onnx.proto.
"""

import dataclasses
from collections.abc import Iterator

from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.protobuf import fields, nested, varint
from peerloom.node.models.version import DRAW_INPUTS, Array, BadModelError, Version, raw_bytes

INLINE_BYTES_MAX = 1024  # Shape inference reads small tensors, such as axes, and can only do so inside the graph.
NESTING_MAX = 48
ELEMENT_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6,
    "int64": 7, "bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13,
}  # fmt: skip
_STANDARD_DOMAINS = (b"", b"ai.onnx", b"ai.onnx.ml")  # Others have operators that open files, such as EPContext.

# For each message that can lead to a tensor or a node: its fields that do.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}


def check_graph(graph: bytes) -> None:
    """Refuse a graph that names a file, uses an operator outside the standard, or holds weights of its own."""
    _check_message("model", memoryview(graph), 0)


def _check_message(kind: str, message: memoryview, depth: int) -> None:
    if depth > NESTING_MAX:
        raise BadModelError("the graph is nested too deeply")
    if kind == "tensor" and len(message) > 4 * INLINE_BYTES_MAX:
        raise BadModelError("the graph holds weights of its own, where no check sees them")
    for number, value, _ in _fields(message):
        if kind == "tensor" and (number == 13 or (number == 14 and value != 0)):
            raise BadModelError("the graph names a file outside itself")
        if isinstance(value, int):
            continue
        if kind == "node" and number == 7 and value not in _STANDARD_DOMAINS:
            raise BadModelError(f"the graph uses an operator of {bytes(value[:80])!r}, which is not standard ONNX")
        if number in _CHILDREN[kind]:
            _check_message(_CHILDREN[kind][number], value, depth + 1)


def to_onnx(version: Version, *, seed_required: bool = False) -> bytes:
    """A plain ONNX file with the weights inside. Carried state and input ranges are not part of it.

    The seed and the temperature of a graph that draws default to 0, which gives the likeliest action. Some runtimes
    take an input with a default for a constant, and for those there is `seed_required`.
    """
    if version.signature.draws and not seed_required:
        zeros = version.signature.zero_state(1)
        version = dataclasses.replace(version, tensors={**version.tensors, **{n: zeros[n] for n in DRAW_INPUTS}})
    return with_tensors(version, inline_bytes_max=version.size_bytes)


def with_tensors(version: Version, inline_bytes_max: int) -> bytes:
    """The graph with every tensor declared. Those over the given size are external, and the loader must supply them."""
    model: list[bytes | memoryview] = []
    graph: list[bytes | memoryview] = []
    for number, value, whole in _fields(memoryview(version.graph)):
        if number == 7 and not isinstance(value, int):
            graph.append(value)
        else:
            model.append(whole)
    for name, tensor in version.tensors.items():
        graph += nested(5, _tensor(name, tensor, inline=tensor.nbytes <= inline_bytes_max))
    return b"".join(model + nested(7, graph))


def _tensor(name: str, tensor: Array, inline: bool) -> list[bytes | memoryview]:
    parts: list[bytes | memoryview] = [varint(1 << 3) + varint(length) for length in tensor.shape]
    parts += [varint(2 << 3), varint(ELEMENT_TYPES[tensor.dtype.name]), *nested(8, [name.encode()])]
    if inline:
        return parts + nested(9, [raw_bytes(tensor)])
    location = nested(1, [b"location"]) + nested(2, [b"supplied"])
    return [*parts, *nested(13, location), varint(14 << 3), varint(1)]


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview, memoryview]]:
    try:
        yield from fields(message)
    except MalformedError as error:
        raise BadModelError(f"the graph is not valid ONNX: {error}") from None
