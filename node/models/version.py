"""A version: a weightless ONNX graph, its signature and its ordered tensors, named by the hash of all three.

Its probes and input ranges travel with it but are outside the hash, so the same weights always have the same name.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from peerloom.netflow.base import wire
from peerloom.netflow.base.errors import MalformedError, PeerloomError

Array = NDArray[Any]
Arrays = Mapping[str, Array]
Ranges = Mapping[str, tuple[float, float]]

WEIGHT_BYTES_MAX = 2**30  # 268M float32 parameters, far more than a game runs on one thread.
GRAPH_BYTES_MAX = 16 * 2**20
TENSORS_MAX = 16384
SAMPLE_VALUES_MAX = 2**24  # In the inputs of one sample. A 1080p colour frame has 6M.
_LEGEND = ("legend", "uint8")  # It marks a generator, whose outputs only Peerloom reads. Their shapes may change.
# A graph that draws its actions takes these two as carried state. A caller that knows nothing of them feeds zeros, and
# a temperature of 0 gives the likeliest action.
DRAW_INPUTS = SEED, TEMPERATURE = "_seed", "_temperature"
MODES = "_modes_"  # Begins the names of a mixture's parameters, which are outputs for the gate and not for a game.

Dtype = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class BadModelError(MalformedError):
    """A model fails a check, or ONNX Runtime cannot load or run it."""


class NoModelError(PeerloomError):
    """A model was called with no version that could answer, and no fallback."""


class Port(wire.Message):
    """An input or an output. `shape` is that of one sample; -1 stands for any length."""

    name: Name
    dtype: Dtype
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=-1, le=2**31)], ...], msgspec.Meta(max_length=16)]

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape or (
            len(shape) == len(self.shape) and all(ours in (-1, n) for ours, n in zip(self.shape, shape, strict=True))
        )


class Signature(wire.Message):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    state: dict[str, str] = msgspec.field(default_factory=dict)  # An input, and the last call's output that feeds it.
    batched: bool = True  # False where the graph's first axis is fixed at one sample.

    @property
    def required(self) -> tuple[Port, ...]:
        """The inputs that a game must give: all but carried state."""
        return tuple(port for port in self.inputs if port.name not in self.state)

    @property
    def draws(self) -> bool:
        """Whether the graph draws its own actions, from a seed and a temperature."""
        return SEED in self.state and TEMPERATURE in self.state

    @property
    def episode_state(self) -> dict[str, str]:
        """The carried state that remembers an episode: all but the seed and the temperature."""
        return {n: source for n, source in self.state.items() if not (self.draws and n in DRAW_INPUTS)}

    @property
    def answer_outputs(self) -> tuple[Port, ...]:
        """The outputs that a call returns: all but those that only serve drawing."""
        unseen = (self.state[SEED], self.state[TEMPERATURE]) if self.draws else ()
        return tuple(p for p in self.outputs if p.name not in unseen and not p.name.startswith(MODES))

    @property
    def game_outputs(self) -> tuple[Port, ...]:
        """The outputs that a game may rely on: all but those that Peerloom reads for it, such as carried state."""
        if any((port.name, port.dtype) == _LEGEND for port in self.outputs):
            return ()
        return tuple(port for port in self.answer_outputs if port.name not in self.state.values())

    def lacks_output(self, name: str, shape: tuple[int, ...] | None = None, dtype: str | None = None) -> str | None:
        """Why code that reads such an output would fail with this signature, if it would."""
        port = next((port for port in self.outputs if port.name == name), None)
        if port is None:
            return f"there is no output {name!r}"
        if shape is not None and not Port(name, port.dtype, shape).fits(port.shape):
            return f"output {name!r} has shape {list(port.shape)}, not {list(shape)}"
        if dtype is not None and ("float" in dtype) != ("float" in port.dtype):
            return f"output {name!r} is {port.dtype}, not {dtype}"
        return None

    def lacks_outputs(self, ports: Iterable[Port]) -> str | None:
        return next(filter(None, (self.lacks_output(port.name, port.shape, port.dtype) for port in ports)), None)

    def replaces(self, old: "Signature") -> bool:
        """Whether it takes the same inputs as `old` and gives all its outputs, so that no build needs `old`."""
        return self.required == old.required and not self.lacks_outputs(old.game_outputs)

    def zero_state(self, count: int) -> dict[str, Array]:
        return {p.name: np.zeros((count, *p.shape), p.dtype) for p in self.inputs if p.name in self.state}


class TensorSpec(wire.Message, array_like=True):
    name: Name
    dtype: Dtype
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=2**31)], ...], msgspec.Meta(max_length=16)]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class TensorLayout(wire.Message):
    """All that the hash covers, but for the tensors' values. A diff joins two versions of one layout."""

    graph: Annotated[bytes, msgspec.Meta(max_length=GRAPH_BYTES_MAX)]
    signature: Signature
    tensors: Annotated[tuple[TensorSpec, ...], msgspec.Meta(max_length=TENSORS_MAX)]

    def check(self) -> None:
        """Refuse a layout that is past a limit or contradicts itself, before memory is set aside for it."""
        sizes = [math.prod(n or 1 for n in t.shape) * np.dtype(t.dtype).itemsize for t in self.tensors]
        if sum(sizes) > WEIGHT_BYTES_MAX:
            raise BadModelError(f"the weights take {sum(sizes)} bytes, and the limit is {WEIGHT_BYTES_MAX}")
        if len(self.graph) > GRAPH_BYTES_MAX or len(self.tensors) > TENSORS_MAX:
            raise BadModelError(f"a graph may have {GRAPH_BYTES_MAX} bytes and {TENSORS_MAX} tensors at most")
        signature = self.signature
        names = [port.name for port in signature.inputs] + [tensor.name for tensor in self.tensors]
        if len(set(names)) != len(names):
            raise BadModelError("two inputs or tensors have the same name")
        if not signature.required or not signature.outputs:
            raise BadModelError("a model needs at least one input that is not carried state, and one output")
        if sum(math.prod(abs(n) or 1 for n in port.shape) for port in signature.inputs) > SAMPLE_VALUES_MAX:
            raise BadModelError(f"the inputs of one sample may have {SAMPLE_VALUES_MAX} values at most")
        inputs, outputs = (
            {p.name: (p.dtype, p.shape) for p in ports} for ports in (signature.inputs, signature.outputs)
        )
        for name, source in signature.state.items():
            if name not in inputs or inputs[name] != outputs.get(source) or -1 in inputs[name][1]:
                raise BadModelError(
                    f"carried state needs an input {name!r} and an output {source!r} of one dtype and one fixed shape; "
                    f"the inputs are {inputs} and the outputs {outputs}"
                )


@dataclass(frozen=True, eq=False)
class Version:
    """Nobody writes to its tensors: versions share those that did not change."""

    graph: bytes = field(repr=False)
    tensors: Arrays = field(repr=False)
    signature: Signature
    probes: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # Known answers, by output.
    ranges: Ranges = field(default_factory=dict)  # The least and greatest value of each input in training.

    @cached_property
    def layout(self) -> TensorLayout:
        specs = (TensorSpec(name, t.dtype.name, t.shape) for name, t in self.tensors.items())  # type: ignore[arg-type]
        return TensorLayout(self.graph, self.signature, tuple(specs))

    @cached_property
    def hash(self) -> str:
        digest = hashlib.sha256(b"peerloom version 1\0" + wire.encode(self.layout))
        for tensor in self.tensors.values():
            digest.update(raw_bytes(tensor))
        return digest.hexdigest()

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def raw_bytes(tensor: Array) -> memoryview:
    """A tensor's values in row order, with no copy where they already lie so. Every supported CPU is little-endian."""
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
