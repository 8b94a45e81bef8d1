"""Makes a version from ONNX."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import BadModelError, Port, Session, Signature, Version
from peerloom.node.models.checks import PROBES, check_weights, run_probes, with_probes
from peerloom.node.models.drift import measure_ranges
from peerloom.node.models.graph import ELEMENT_TYPES, check_graph
from peerloom.node.models.inputs import convert_columns
from peerloom.node.models.version import DRAW_INPUTS, Arrays, Ranges
from peerloom.trainer.export.batch_axes import BatchAxes, Shapes
from peerloom.trainer.export.lifting import split_model

_DTYPES: dict[int, Any] = {number: name for name, number in ELEMENT_TYPES.items()}
_ML_AGENTS_MEMORY = ("recurrent_in", "recurrent_out")


def from_onnx(
    path: Path | str, *, state: Mapping[str, str] | None = None, samples: Mapping[str, Any] | None = None
) -> Version:
    """Read an ONNX file, and any weights that it keeps in a file beside it. `samples` give the inputs' ranges."""
    try:
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except DecodeError as error:
        raise UsageError(f"{path} is not an ONNX file: {error}") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise UsageError(f"cannot read the weights that {path} keeps in another file: {error}") from error
    if not model.graph.output:
        raise UsageError(f"{path} is not an ONNX file: it holds no graph with outputs")
    memory, source = _ML_AGENTS_MEMORY
    if not state and memory in _names(model.graph.input) and source in _names(model.graph.output):
        state = {memory: source}
    draws = {name: f"_next{name}" for name in DRAW_INPUTS}
    if draws.keys() <= set(_names(model.graph.input)) and set(draws.values()) <= set(_names(model.graph.output)):
        state = {**(state or {}), **draws}  # A policy that Peerloom exported. Its defaults are not weights.
        for index in reversed(range(len(model.graph.initializer))):
            if model.graph.initializer[index].name in draws:
                del model.graph.initializer[index]
    try:
        version = from_model(model, state or {}, samples)
    except (ValueError, TypeError, KeyError) as error:  # How onnx reports a tensor that contradicts itself.
        raise UsageError(f"{path} is damaged: {error}") from error
    return with_probes(version)[0]


def from_model(model: onnx.ModelProto, state: Mapping[str, str], samples: Mapping[str, Any] | None = None) -> Version:
    """A version that has no probes yet. Takes `model` apart in place."""
    model, tensors = split_model(model)
    check_weights(tensors)
    axes = BatchAxes(model, tensors, state)
    axes.arrange_inputs()
    version = _version(model, tensors)
    version.layout.check()
    check_graph(version.graph)
    ranges = ranges_of(replace(version.signature, state=dict(state)), samples)
    session = Session(version)
    one, many = _shapes(session, ranges, 1), None
    if axes.takes_batches:
        with contextlib.suppress(BadModelError):  # A trace can leave its batch of one inside the graph.
            many = _shapes(session, ranges, PROBES)
    batched = many is not None and axes.arrange_batched_outputs(one, many, PROBES)
    if not batched:
        axes.arrange_single_outputs(one)
    if (arranged := _version(model, tensors)).graph != version.graph:
        one = _shapes(Session(arranged), ranges, 1)
    signature = Signature(arranged.signature.inputs, _observed_outputs(arranged.signature, one), dict(state), batched)
    return dataclasses.replace(arranged, signature=signature, ranges=ranges)


def _names(ports: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return [port.name for port in ports]


def _version(model: onnx.ModelProto, tensors: Arrays) -> Version:
    signature = Signature(tuple(map(_port, model.graph.input)), tuple(map(_port, model.graph.output)))
    return Version(model.SerializeToString(deterministic=True), dict(tensors), signature)


def _shapes(session: Session, ranges: Ranges, count: int) -> Shapes:
    return {name: np.shape(values) for name, values in run_probes(session, ranges, count).items()}


def ranges_of(signature: Signature, samples: Mapping[str, Any] | None) -> Ranges:
    try:
        return measure_ranges(signature, convert_columns(signature, samples)) if samples else {}
    except UsageError as error:
        raise UsageError(f"the samples, which hold {', '.join(samples or ())}, do not fit: {error}") from error


def _port(value: onnx.ValueInfoProto) -> Port:
    kind = value.type.tensor_type
    if kind.elem_type not in _DTYPES:
        raise UsageError(f"{value.name!r} is not a tensor of booleans, integers, float16, float32 or float64")
    return Port(value.name, _DTYPES[kind.elem_type], tuple(max(axis.dim_value, 0) or -1 for axis in kind.shape.dim[1:]))


def _observed_outputs(signature: Signature, shapes: Shapes) -> tuple[Port, ...]:
    """Exporters often leave an output's shape out or symbolic, so it is read off a run."""
    free = any(-1 in port.shape for port in signature.inputs)
    ports = []
    for port in signature.outputs:
        shape = shapes[port.name][1:]
        declared = port.shape if port.fits(shape) else (-1,) * len(shape)
        ports.append(Port(port.name, port.dtype, declared if free else shape))
    return tuple(ports)
