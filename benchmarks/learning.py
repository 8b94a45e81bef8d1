"""How well the default settings learn, on real play and on games that are written for the purpose.

It joins the rows of every module in `learning_parts/`. One whose data is absent is skipped.
"""

from benchmarks import learning_parts
from benchmarks.harness import Row, rows_of_parts


def run() -> list[Row]:
    return rows_of_parts(learning_parts)
