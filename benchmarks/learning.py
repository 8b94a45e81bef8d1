"""How well the default settings learn, on real play and on games that are written for the purpose.

It joins the rows of every module in `learning_parts/`. One whose data is absent is skipped.
"""

import pkgutil
import sys

from benchmarks import learning_parts
from benchmarks.harness import Row, SkippedError, rows_of


def run() -> list[Row]:
    rows = []
    for part in pkgutil.iter_modules(learning_parts.__path__):
        try:
            rows += rows_of(f"learning_parts.{part.name}")
        except SkippedError as reason:
            print(f"skipped {part.name}: {reason}", file=sys.stderr)
    return rows
