"""Turns what a game passes into what a graph takes. A value is never wrapped, cut or broadcast to make it fit."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.lists import list_ports, pad_columns
from peerloom.node.models.version import Array, Port, Signature

MISSING = object()
OFFERED = "offered"  # The items that a recommendation ranks. Left out, it is [-1], which stands for all.
_OFFERED_PORT = Port(OFFERED, "int64", (-1,))


def is_column(port: Port) -> bool:
    """Whether the input takes any number of values of one shape, such as a player's history."""
    return port.shape[:1] == (-1,) and -1 not in port.shape[1:]


def sample_converter(port: Port) -> Callable[[Any], Array]:
    """A function from one sample's input to a batch of one. Numbers and flat lists, being common, have short cuts."""
    dtype, shape = np.dtype(port.dtype), port.shape

    def from_any(value: Any) -> Array:
        array = _convert(port, dtype, [-1] if value is MISSING and port == _OFFERED_PORT else value)
        if array.shape != shape and not port.fits(array.shape):
            raise UsageError(f"input {port.name!r} has shape {array.shape}, and the model takes {shape}")
        return array[None]

    if len(shape) > 1 or -1 in shape:
        return from_any
    # struct refuses all that does not fit, but for booleans, where it takes anything as true.
    pack, batch_shape = struct.Struct(f"{shape[0] if shape else 1}{dtype.char}").pack, (1, *shape)
    can_pack, small = dtype.kind != "b", _small_numbers(dtype)

    def from_number(value: Any) -> Array:
        try:
            found = small.get(value)
            if found is not None:
                return found
            if can_pack:
                return np.ndarray(batch_shape, dtype, pack(value))
        except (TypeError, OverflowError, struct.error):
            pass
        return from_any(value)

    def from_list(value: Any) -> Array:
        if can_pack and type(value) in (list, tuple):
            try:
                return np.ndarray(batch_shape, dtype, pack(*value))
            except (TypeError, OverflowError, struct.error):
                pass
        return from_any(value)

    return from_list if shape else from_number


def convert_columns(signature: Signature, columns: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs that a graph takes, from columns whose first axis counts samples. Other columns are ignored."""
    feed: dict[str, Array] = {}
    columns = pad_columns(list_ports(signature), columns)
    for port in signature.inputs:
        if port.name in signature.state and port.name not in columns:
            continue
        if feed and port == _OFFERED_PORT and OFFERED not in columns:
            columns[OFFERED] = np.full((len(next(iter(feed.values()))), 1), -1)
        array = feed[port.name] = _convert(port, np.dtype(port.dtype), columns.get(port.name, MISSING))
        if array.shape != (0,) and (array.ndim == 0 or not port.fits(array.shape[1:])):
            raise UsageError(
                f"input {port.name!r} has shape {array.shape}, and the model takes a batch of {port.shape}"
            )
    counts = {name: len(array) for name, array in feed.items()}
    if len(set(counts.values())) > 1:
        raise UsageError(f"the inputs hold different numbers of samples: {counts}")
    return signature.zero_state(max(counts.values())) | feed


@functools.cache
def _small_numbers(dtype: np.dtype[Any]) -> dict[int, Array]:
    numbers = range(2) if dtype.kind == "b" else range(-1 if dtype.kind == "i" else 0, 128) if dtype.kind != "f" else ()
    return {number: np.array([number], dtype) for number in numbers}


def _convert(port: Port, dtype: np.dtype[Any], value: Any) -> Array:
    if value is MISSING:
        raise UsageError(f"input {port.name!r} is missing")
    try:
        given = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"input {port.name!r} is not an array of numbers: {error}") from error
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise UsageError(f"input {port.name!r} must hold numbers, not {value!r:.60}")
    if dtype.kind == "f":
        return given.astype(dtype)  # What is too large becomes infinite, which the checks for drift and outputs see.
    if given.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            array = given.astype(dtype)
    else:
        array = given.astype(dtype)
    if np.count_nonzero(array != given):
        raise UsageError(f"input {port.name!r} holds {given[array != given].flat[0]}, which does not fit {dtype}")
    return array
