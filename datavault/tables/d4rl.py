"""D4RL's layout: one HDF5 file, in which each array has a value for every step. Groups give dotted names."""

import math
from collections.abc import Iterator
from pathlib import Path

import h5py

from peerloom.datavault.tables.rows import BLOCK_ROWS_MAX, Progress, RowBlock
from peerloom.netflow.base.errors import UsageError

_READ_BYTES = 8 * 2**20


def read_d4rl(path: Path, progress: Progress) -> Iterator[RowBlock]:
    try:
        with h5py.File(path, "r") as file:
            names: list[str] = []
            file.visit(names.append)
            arrays = {
                name.replace("/", "."): array
                for name in names
                if name.split("/")[0] != "metadata" and isinstance(array := file[name], h5py.Dataset) and array.shape
            }
            if "actions" not in arrays:
                raise UsageError(f"{path} is not a D4RL dataset: it has no array named 'actions'")
            steps = len(arrays["actions"])
            for name, array in arrays.items():
                if len(array) != steps:
                    raise UsageError(f"{path} has {steps:,} actions, and {len(array):,} values in {name!r}")
            width = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
            size = max(1, min(BLOCK_ROWS_MAX, _READ_BYTES // max(width, 1)))
            for start in range(0, steps, size):
                stop = min(start + size, steps)
                columns = {name: array[start:stop] for name, array in arrays.items()}
                for name in columns.keys() & {"rewards", "terminals", "timeouts"}:
                    if columns[name].shape[1:] == (1,):
                        columns[name] = columns[name][:, 0]
                yield RowBlock(range(start + 1, stop + 1), columns)
                progress(stop / steps)
    except (OSError, KeyError, TypeError, RuntimeError) as error:
        raise UsageError(f"{path} is not a whole HDF5 file: {error}") from None
