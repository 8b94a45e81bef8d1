"""Arrays as engines have them: flat, or as bytes. What is not recognized is passed on, to be refused by name."""

import base64
import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from peerloom.datavault.schema import Field
from peerloom.node.models import Signature
from peerloom.node.models.lists import list_ports

Shapes = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]


def field_shapes(fields: Iterable[Field]) -> Shapes:
    numeric = (field for field in fields if field.storage.kind in "biuf")
    return {field.name: (field.storage, (-1, *field.shape) if field.max_items else field.shape) for field in numeric}


def input_shapes(signature: Signature) -> Shapes:
    shapes = {port.name: (np.dtype(port.dtype), port.shape) for port in signature.inputs}
    return shapes | {port.name: (np.dtype(port.dtype), (-1, *port.shape[1:])) for port in list_ports(signature)}


def shaped_sample(values: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    return {name: _shaped(value, *shapes[name]) if name in shapes else value for name, value in values.items()}


def shaped_columns(columns: Mapping[str, Any], shapes: Shapes) -> dict[str, Any]:
    return {name: _column(value, *shapes[name]) if name in shapes else value for name, value in columns.items()}


def _column(values: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if not shape or not isinstance(values, list) or not values or isinstance(values[0], int | float):
        return _shaped(values, dtype, (-1, *shape))
    return unpadded([_shaped(value, dtype, shape) for value in values])


def _holds_text(values: list[Any]) -> bool:
    lists = [values]
    while lists:
        kinds = set(map(type, current := lists.pop()))
        if str in kinds or bytes in kinds:
            return True
        if list in kinds:
            lists += [value for value in current if type(value) is list]
    return False


def unpadded(value: Any) -> Any:
    """NumPy would pad each value of a list to the size of the longest text in it, which can take gigabytes."""
    if isinstance(value, list) and _holds_text(value):
        with contextlib.suppress(ValueError):
            return np.array(value, dtype=object)
    return value


def _shaped(value: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if shape:
        with contextlib.suppress(ValueError):
            if isinstance(value, str | bytes):
                data = base64.b64decode(value, validate=True) if isinstance(value, str) else value
                return np.frombuffer(data, dtype).reshape(shape)
            if len(shape) > 1 and isinstance(value, list) and value and not isinstance(value[0], list):
                exact = dtype.kind in "iu" and dtype.itemsize == 8  # NumPy may round a list of large integers.
                if -1 in shape or len(value) == math.prod(shape):
                    return np.array(value, dtype=object if exact or _holds_text(value) else None).reshape(shape)
    return unpadded(value)
