"""Small arrays in and out of HDF5, through h5py's low-level calls. An episode has an array for each field, and the
usual calls spend several times as long on one as HDF5 itself does.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5o, h5p, h5s, h5t

from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables.minari.places import Place

_SMALL_BYTES = 2**16
_CHUNK_BYTES = 2**18
_TEXT = h5py.string_dtype()

_TIMELESS = h5p.create(h5p.DATASET_CREATE)
_TIMELESS.set_obj_track_times(False)


@functools.cache
def _links(is_ascii: bool) -> Any:
    """A name in UTF-8 makes its group take more room."""
    links = h5p.create(h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5t.CSET_ASCII if is_ascii else h5t.CSET_UTF8)
    return links


@functools.cache
def _types(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """In the file, and in memory."""
    dtype = _TEXT if dtype.kind == "O" else dtype
    return h5t.py_create(dtype, logical=True), h5t.py_create(dtype)


def write(group: Any, path: str, values: Array) -> None:
    stored, held = _types(values.dtype)
    space = h5s.create_simple(values.shape)
    dataset = h5d.create(group.id, path.encode(), stored, space, _TIMELESS, _links(path.isascii()))
    dataset.write(h5s.ALL, h5s.ALL, np.ascontiguousarray(values), held)


def append(group: Any, path: str, values: Array) -> None:
    if path not in group:
        rows, shape = max(1, _CHUNK_BYTES // values[:1].nbytes), values.shape[1:]
        dtype = _TEXT if values.dtype == object else values.dtype
        group.create_dataset(path, (0, *shape), dtype, maxshape=(None, *shape), chunks=(rows, *shape))
    dataset = group[path]
    dataset.resize(len(dataset) + len(values), axis=0)
    dataset[-len(values) :] = values


def set_attribute(group: Any, name: str, value: int | str) -> None:
    values = np.array(value, object if isinstance(value, str) else np.int64)
    stored, held = _types(values.dtype)
    h5a.create(group.id, name.encode(), stored, h5s.create(h5s.SCALAR)).write(values, held)


def arrays(group_id: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every array under a group. A large one stays in the file, to be read in slices."""
    names: list[bytes] = []
    group_id.links.iterate(names.append)
    for name in names:
        item, inner = h5o.open(group_id, name), (*place, name.decode().removeprefix("_index_"))
        if isinstance(item, h5g.GroupID):
            yield from arrays(item, inner)
        elif shape := item.shape:
            dtype = item.dtype
            if dtype.kind in "biuf" and 0 < math.prod(shape) * dtype.itemsize <= _SMALL_BYTES:
                item.read(h5s.ALL, h5s.ALL, values := np.empty(shape, dtype), _types(dtype)[1])
                yield inner, values
            else:
                yield inner, h5py.Dataset(item)
