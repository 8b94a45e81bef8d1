"""Makes a version from ONNX. The first axis of every input and output must count samples."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from peerloom.netflow.errors import UsageError
from peerloom.node.models import Port, Session, Signature, Version
from peerloom.node.models.checks import PROBES, check_weights, run_probes, with_probes
from peerloom.node.models.drift import measure_ranges
from peerloom.node.models.graph import ELEMENT_TYPES, check_graph
from peerloom.node.models.inputs import convert_columns
from peerloom.node.models.version import Ranges
from peerloom.trainer.export.lifting import split_model

_DTYPES: dict[int, Any] = {number: name for name, number in ELEMENT_TYPES.items()}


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
    try:
        version = from_model(model, state or {}, samples)
    except (ValueError, TypeError, KeyError) as error:  # How onnx reports a tensor that contradicts itself.
        raise UsageError(f"{path} is damaged: {error}") from error
    return with_probes(version)[0]


def from_model(model: onnx.ModelProto, state: Mapping[str, str], samples: Mapping[str, Any] | None = None) -> Version:
    """A version that has no probes yet. Takes `model` apart in place."""
    model, tensors = split_model(model)
    check_weights(tensors)
    inputs = tuple(map(_port, model.graph.input))
    batches = {port.name: port.type.tensor_type.shape.dim[:1] for port in model.graph.input}
    for name, axis in batches.items():
        if not axis or axis[0].dim_value > 1:
            raise UsageError(f"the first axis of input {name!r} must count samples: export it as dynamic, or as 1")
    batched = all(axis[0].dim_value != 1 for axis in batches.values())
    signature = Signature(inputs, tuple(map(_port, model.graph.output)), dict(state), batched)
    version = Version(model.SerializeToString(deterministic=True), tensors, signature)
    dataclasses.replace(version, signature=Signature(inputs, signature.outputs)).layout.check()
    check_graph(version.graph)
    ranges = ranges_of(signature, samples)
    signature = Signature(inputs, _observed_outputs(version, ranges), dict(state), batched)
    return dataclasses.replace(version, signature=signature, ranges=ranges)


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


def _observed_outputs(version: Version, ranges: Ranges) -> tuple[Port, ...]:
    """Exporters often leave an output's shape out or symbolic, so it is read off a run."""
    signature = version.signature
    outputs = run_probes(Session(version), ranges)
    free = any(-1 in port.shape for port in signature.inputs)
    ports = []
    for port in signature.outputs:
        shape = np.shape(outputs[port.name])
        if shape[:1] != (PROBES,):
            raise UsageError(f"the first axis of output {port.name!r} must count samples, but {PROBES} gave {shape}")
        declared = port.shape if port.fits(shape[1:]) else (-1,) * len(shape[1:])
        ports.append(Port(port.name, port.dtype, declared if free else shape[1:]))
    return tuple(ports)
