"""The codecs' heavy arithmetic, and the threads that share it.

Each product runs on one thread, in torch, and whole tasks run side by side. The pools inside torch and NumPy spin while
they wait: with one core busy, their factorizations were measured to take twenty times as long as one thread's.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from peerloom.node.models.version import Array

DIRECTIONS_MAX = 512  # A longer axis gets only its strongest directions.


Map = Callable[..., Iterator[Any]]  # As `map`.
_ONE_AT_A_TIME = threading.Lock()  # The number of threads is the whole process's, and must be put back as it was.


@contextlib.contextmanager
def side_by_side() -> Iterator[Map]:
    """A `map` over as many threads as torch was allowed. No result depends on how many that is."""

    def prepare() -> None:
        torch.set_num_threads(1)
        np.seterr(all="ignore")

    with _ONE_AT_A_TIME, np.errstate(all="ignore"):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with ThreadPoolExecutor(threads, initializer=prepare) as pool:
                yield pool.map if threads > 1 else map
        finally:
            torch.set_num_threads(threads)


def dot(left: Array, right: Array) -> Array:
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()


def solve(matrix: Array, columns: Array) -> Array:
    inverse: Array = torch.linalg.inv(torch.from_numpy(matrix.astype(np.float64))).numpy()
    return dot(inverse, columns.astype(np.float64)).astype(np.float32)


def eigen(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix's values and its vectors as columns, strongest first."""
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrix))
    return values.flip(0).numpy(), vectors.flip(1).numpy()


def cholesky(matrix: Array) -> Array | None:
    factor, failed = torch.linalg.cholesky_ex(torch.from_numpy(matrix))
    return None if failed else factor.numpy()


def strongest_directions(rows: Array, count: int) -> Array:
    """The right singular vectors as columns, strongest first. Long rows get only the first `count`, roughly."""
    if rows.shape[1] <= DIRECTIONS_MAX:
        return eigen(dot(rows.T, rows))[1]
    # Halko, Martinsson and Tropp, 2011. Scaling the thin factors keeps their products inside float32.
    sketch = np.random.default_rng(0).standard_normal((rows.shape[1], count), np.float32)
    for factor in (rows, rows.T):
        sketch = dot(factor, sketch)
        sketch /= np.abs(sketch).max() + np.float32(1e-30)
    basis = torch.linalg.qr(torch.from_numpy(sketch))[0].numpy()
    return dot(basis, strongest_directions(dot(rows, basis), count))
