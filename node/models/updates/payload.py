"""The payload of a snapshot or a diff. A snapshot is a diff against nothing, which brings its own layout."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
import zstandard

from peerloom.netflow.base import wire
from peerloom.netflow.base.errors import MalformedError
from peerloom.node.models.updates.deltas import Delta, Dot, add_delta, all_levels
from peerloom.node.models.updates.exact import decode_exact, decompress, encode_exact, same_bits
from peerloom.node.models.updates.rans import Coded, decode_numbers, encode_numbers
from peerloom.node.models.version import GRAPH_BYTES_MAX, TENSORS_MAX, Array, Arrays, TensorLayout, Version

UPDATE_FORMAT = 1
_HEAD_BYTES_MAX = 2 * GRAPH_BYTES_MAX
_BASE_BYTES = 4  # Enough to name a wrong base in an error. The hash of the result is the check.
_PARAMETERS_PER_STEP = 1000  # Gives the entropy decoder about a third of the time that a node may take.
_STEPS_MIN = 32
UNCHANGED: Literal[0] = 0
EXACT: Literal[1] = 1

Change = tuple[Delta, Sequence[Array]]  # With its factors.


class _Head(wire.Message, array_like=True):
    base: bytes
    layout: TensorLayout | None
    probes: tuple[bytes | None, ...]  # In the order of the outputs.
    ranges: tuple[tuple[float, float] | None, ...]  # In the order of the inputs.
    codecs: Annotated[tuple[Literal[0, 1] | Delta, ...], msgspec.Meta(max_length=TENSORS_MAX)]
    tables: tuple[bytes, ...] = ()


class _Body(wire.Message, array_like=True):
    version: wire.Bytes32
    head: bytes
    exact: bytes
    numbers: Coded | None = None


def encode_snapshot(version: Version) -> bytes:
    return encode_update(None, version)


def encode_update(base: Version | None, version: Version, changes: Mapping[str, Change] | None = None) -> bytes:
    """The payload that rebuilds `version` from `base`, which must have the same layout.

    `changes` says how some tensors were derived from the base's. The others are sent exactly, if they differ.
    """
    assert base is None or base.layout == version.layout
    old, changes = base.tensors if base else {}, changes or {}
    codecs: dict[str, Literal[0, 1] | Delta] = {
        name: changes[name][0] if name in changes else UNCHANGED if base and same_bits(old[name], tensor) else EXACT
        for name, tensor in version.tensors.items()
    }
    tables: tuple[bytes, ...] = ()
    coded = None
    if changes:
        numbers = _join([factor for name in codecs if name in changes for factor in changes[name][1]])
        levels = _join(
            [part for name in codecs if name in changes for part in all_levels(changes[name][0], old[name].shape)]
        )
        tables, coded = encode_numbers(numbers, levels, max(version.parameters // _PARAMETERS_PER_STEP, _STEPS_MIN))
    head = _Head(
        bytes.fromhex(base.hash)[:_BASE_BYTES] if base else b"",
        None if base else version.layout,
        tuple(version.probes.get(port.name) for port in version.signature.outputs),
        tuple(version.ranges.get(port.name) for port in version.signature.inputs),
        tuple(codecs.values()),
        tables,
    )
    exact = encode_exact([(old.get(name), version.tensors[name]) for name, codec in codecs.items() if codec == EXACT])
    body = _Body(bytes.fromhex(version.hash), zstandard.compress(wire.encode(head), 12), exact, coded)
    return bytes([UPDATE_FORMAT]) + wire.encode(body)


def apply_update(base: Version | None, payload: bytes, dot: Dot = np.matmul) -> Version:
    """Rebuild a version bit for bit, or raise MalformedError. A snapshot ignores `base`."""
    wire.check_format("the update", payload[0] if payload else 0, UPDATE_FORMAT)
    body = wire.decode(memoryview(payload)[1:], _Body)
    head = wire.decode(decompress(body.head, _HEAD_BYTES_MAX), _Head)
    if head.layout:
        head.layout.check()
        layout, old = head.layout, {}
    elif base and bytes.fromhex(base.hash)[:_BASE_BYTES] == head.base:
        layout, old = base.layout, dict(base.tensors)
    else:
        held = f"version {base.hash[:8]}" if base else "nothing"
        raise MalformedError(f"the diff applies to version {head.base[:_BASE_BYTES].hex()}, not to {held}")
    signature = layout.signature
    counts = (len(head.codecs), len(head.probes), len(head.ranges))
    if counts != (len(layout.tensors), len(signature.outputs), len(signature.inputs)):
        raise MalformedError("the update does not fit the model's layout")
    if head.layout and any(codec != EXACT for codec in head.codecs):
        raise MalformedError("a snapshot must hold every tensor exactly")

    exact = [
        (old.get(spec.name), spec) for spec, codec in zip(layout.tensors, head.codecs, strict=True) if codec == EXACT
    ]
    tensors = old | {spec.name: new for new, (_, spec) in zip(decode_exact(body.exact, exact), exact, strict=True)}
    deltas = {spec.name: c for spec, c in zip(layout.tensors, head.codecs, strict=True) if isinstance(c, Delta)}
    if deltas:
        tensors |= _apply_deltas(old, deltas, head, body, dot)
    probes = {port.name: known for port, known in zip(signature.outputs, head.probes, strict=True) if known is not None}
    ranges = {port.name: bounds for port, bounds in zip(signature.inputs, head.ranges, strict=True) if bounds}
    version = Version(layout.graph, tensors, signature, probes, ranges)
    if version.hash != body.version.hex():
        raise MalformedError(f"the rebuilt weights do not match the hash of version {body.version.hex()[:12]}")
    return version


def _apply_deltas(old: Arrays, deltas: Mapping[str, Delta], head: _Head, body: _Body, dot: Dot) -> dict[str, Array]:
    if body.numbers is None:
        raise MalformedError("the diff has changes, but no numbers for them")
    levels = {name: all_levels(delta, old[name].shape) for name, delta in deltas.items()}
    numbers = decode_numbers(head.tables, body.numbers, _join([part for parts in levels.values() for part in parts]))
    tensors = {}
    for name, delta in deltas.items():
        factors = []
        for part in levels[name]:
            factors.append(numbers[: part.size].reshape(part.shape))
            numbers = numbers[part.size :]
        tensors[name] = add_delta(old[name], delta, factors, dot)
    return tensors


def _join(matrices: Sequence[Array]) -> Array:
    return np.concatenate(matrices, axis=None)
