"""A graph takes a list as two inputs: its items, padded with zeros, and their count. A game passes the list alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from peerloom.datavault.schema.fields import COUNT_PREFIX
from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.version import Array, Port, Signature


def list_ports(signature: Signature) -> list[Port]:
    """The inputs that are lists. The first length of each one's shape is its `max_items`."""
    names = {port.name for port in signature.required}
    return [port for port in signature.required if COUNT_PREFIX + port.name in names and min(port.shape, default=0) > 0]


def pad_sample(ports: list[Port], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """One sample's inputs, with each list padded and counted. One that comes with its count is padded already."""
    padded = dict(inputs)
    for port in ports:
        if port.name in inputs and COUNT_PREFIX + port.name not in inputs:
            items = _items(port, inputs[port.name])
            padded[port.name] = room = np.zeros(port.shape, items.dtype)
            room[: len(items)], padded[COUNT_PREFIX + port.name] = items, len(items)
    return padded


def pad_columns(ports: list[Port], columns: Mapping[str, Any]) -> dict[str, Any]:
    """As `pad_sample`, for columns that have a list for each sample."""
    padded = dict(columns)
    for port in ports:
        if port.name in columns and COUNT_PREFIX + port.name not in columns:
            try:
                lists = [_items(port, value) for value in columns[port.name]]
            except TypeError:
                raise UsageError(f"input {port.name!r} needs one list for each sample") from None
            counts, items = np.array(list(map(len, lists)), np.int32), np.concatenate([_items(port, ()), *lists])
            padded[port.name] = room = np.zeros((len(lists), *port.shape), items.dtype)
            room[np.arange(port.shape[0]) < counts[:, None]], padded[COUNT_PREFIX + port.name] = items, counts
    return padded


def _items(port: Port, value: Any) -> Array:
    most, shape = port.shape[0], port.shape[1:]
    try:
        items = np.asarray(list(value) if isinstance(value, set | frozenset) else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"input {port.name!r} is not a list of items of shape {shape}: {error}") from error
    if items.shape[:1] == (0,):
        return np.zeros((0, *shape), port.dtype)
    if not items.ndim or items.shape[1:] != shape or items.dtype.kind not in "biuf":
        raise UsageError(f"input {port.name!r} must be a list of numeric items of shape {shape}, not {value!r:.60}")
    if len(items) > most:
        raise UsageError(f"input {port.name!r} has {len(items):,} items, and the model takes up to {most}")
    return items
