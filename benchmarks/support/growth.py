"""How a feature's time grows with its job."""

import time
from collections.abc import Callable

from benchmarks.harness import Row

SCALE = 10
SLACK = 1.5  # Caches and noise. Growth with the square of the job would be ten times over.


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def growth(name: str, usual_s: float, large_s: float) -> Row:
    """`large_s` is for a job `SCALE` times the usual one. `name` gives the feature, interface and usual size."""
    return Row(f"{name}, times {SCALE}", "ms", 1e3 * large_s, f"{SCALE} usual jobs", 1e3 * SCALE * usual_s, 1 / SLACK)
