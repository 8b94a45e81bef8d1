"""Turns what a game passes into what a graph takes. A value is never wrapped, cut or broadcast to make it fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from peerloom.netflow.errors import UsageError
from peerloom.node.models.version import Array, Port, Signature


def convert_sample(port: Port, inputs: Mapping[str, Any]) -> Array:
    """One sample's input, as a batch of one."""
    array = _convert(port, inputs)
    if not port.fits(array.shape):
        raise UsageError(f"input {port.name!r} has shape {array.shape}, and the model takes {port.shape}")
    return array[None]


def convert_columns(signature: Signature, columns: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs that a graph takes, from columns whose first axis counts samples. Other columns are ignored."""
    feed = {}
    for port in signature.inputs:
        if port.name in signature.state and port.name not in columns:
            continue
        array = feed[port.name] = _convert(port, columns)
        if array.shape != (0,) and (array.ndim == 0 or not port.fits(array.shape[1:])):
            raise UsageError(
                f"input {port.name!r} has shape {array.shape}, and the model takes a batch of {port.shape}"
            )
    counts = {name: len(array) for name, array in feed.items()}
    if len(set(counts.values())) > 1:
        raise UsageError(f"the inputs hold different numbers of samples: {counts}")
    return signature.zero_state(max(counts.values())) | feed


def _convert(port: Port, inputs: Mapping[str, Any]) -> Array:
    if port.name not in inputs:
        raise UsageError(f"input {port.name!r} is missing")
    try:
        given = np.asarray(inputs[port.name])
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"input {port.name!r} is not an array of numbers: {error}") from error
    if given.dtype == port.dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise UsageError(f"input {port.name!r} must hold numbers, not {inputs[port.name]!r:.60}")
    with np.errstate(all="ignore"):
        array = given.astype(port.dtype)
    # A float too large for its dtype becomes infinite, which the checks for drift and for finite outputs then see.
    if array.dtype.kind != "f" and np.count_nonzero(array != given):
        raise UsageError(f"input {port.name!r} holds {given[array != given].flat[0]}, which does not fit {port.dtype}")
    return array
