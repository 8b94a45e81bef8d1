"""Draws the samples of a field that is a grid: a picture, a map of tiles, or several planes side by side."""

import base64
import io

import numpy as np
from PIL import Image

from peerloom.datavault.schema import Field
from peerloom.datavault.schema.values import Array

_SIDE_MIN = 3
_PLANES_MAX, _PLANES_IN_ROW = 32, 8
_GAP_COLOUR = (90, 120, 170)
_CLASS_COLOURS = np.frombuffer(  # Dark for class 0, which is usually the ground, and then Tableau 10.
    bytes.fromhex("20242c 4e79a7 f28e2b e15759 76b7b2 59a14f edc948 b07aa1 ff9da7 9c755f bab0ac"), np.uint8
).reshape(-1, 3)


def is_frame(field: Field) -> bool:
    is_grid = len(field.shape) in (2, 3) and sorted(field.shape)[-2] >= _SIDE_MIN
    return is_grid and not field.is_text and not field.max_items


def frames_of(field: Field, column: Array) -> list[str]:
    """A PNG, as a data URL, for each sample."""
    if column.ndim == 3:
        column = column[..., None]
    elif column.shape[1] < column.shape[3]:  # The channels come first.
        column = np.moveaxis(column, 1, 3)
    if field.classes:
        planes = _CLASS_COLOURS[np.where(column > 0, (column - 1) % (len(_CLASS_COLOURS) - 1) + 1, 0)]
    else:
        levels = _levels(field, column)
        planes = levels[..., None, :] if column.shape[3] == 3 else np.repeat(levels[..., None], 3, axis=4)
    return [_data_url(_side_by_side(sample[:, :, :_PLANES_MAX])) for sample in planes]


def _levels(field: Field, column: Array) -> Array:
    """From black to white over the declared range, or else over the range of these samples."""
    low = min(column.min(), 0) if field.min is None else field.min
    high = column.max() if field.max is None else field.max
    if field.dtype == "uint8" and field.max is None and high > 32:  # Pixels, and not small counts or kinds of tile.
        return column
    shares = (column.astype(np.float64) / 2 - float(low) / 2) / ((float(high) / 2 - float(low) / 2) or 1)
    return np.asarray((255 * shares.clip(0, 1)).round(), np.uint8)


def _side_by_side(planes: Array) -> Array:
    """From (height, width, plane, colour) to one picture, with a line between the planes."""
    height, width, count, _ = planes.shape
    rows, columns = -(-count // _PLANES_IN_ROW), min(count, _PLANES_IN_ROW)
    picture = np.full((rows * (height + 1) - 1, columns * (width + 1) - 1, 3), _GAP_COLOUR, np.uint8)
    for number in range(count):
        top, left = number // columns * (height + 1), number % columns * (width + 1)
        picture[top : top + height, left : left + width] = planes[:, :, number]
    return picture


def _data_url(picture: Array) -> str:
    Image.fromarray(picture).save(file := io.BytesIO(), "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
