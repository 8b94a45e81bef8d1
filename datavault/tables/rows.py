"""What the formats share: a sample as one row, with a key for each field and some keys about its episode.

The latter start with "_", as no field does.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from peerloom.datavault.schema.values import Array
from peerloom.netflow.base.errors import UsageError

Row = tuple[int, dict[str, Any]]  # Its line or row number, from 1, and its values by column.
Progress = Callable[[float], None]  # Told what share of a file has been read.

CONTEXT_KEYS = ("_schema", "_build", "_bot", "_versions", "_assigned", "_fallback", "_units")
ENDING_KEYS = ("_end", "_outcome", "_final")
JSON_KEYS = ("_versions", "_assigned", "_fallback", "_units", "_outcome", "_final")  # JSON text in CSV and Parquet.

BLOCK_ROWS_MAX = 16384

# What D4RL, LeRobot, Minari and RLlib call the three parts of a step.
_SYNONYMS = {"observations": "observation", "obs": "observation", "actions": "action", "rewards": "reward",
             "next.reward": "reward"}  # fmt: skip
_SYNONYM = re.compile(rf"^({'|'.join(map(re.escape, _SYNONYMS))})(?=$|[./\[]|_?\d+$)")


@dataclass(frozen=True, slots=True)
class CodedColumn:
    """A column as its distinct values and each row's place among them, so that work on a value is done once."""

    values: list[Any]
    codes: Array

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Array) -> "CodedColumn":
        return CodedColumn(self.values, self.codes[rows])

    def tolist(self) -> list[Any]:
        return list(np.fromiter(self.values, object, len(self.values))[self.codes].tolist())


class RowBlock(NamedTuple):
    """Consecutive rows that have the same keys. A column is a list, an array or a `CodedColumn`."""

    numbers: Sequence[int]
    columns: dict[str, Any]

    def slice(self, start: int, stop: int) -> "RowBlock":
        return RowBlock(self.numbers[start:stop], {key: column[start:stop] for key, column in self.columns.items()})

    def rows(self) -> Iterator[Row]:
        columns = [as_list(column) if getattr(column, "ndim", 1) == 1 else column for column in self.columns.values()]
        for number, *values in zip(self.numbers, *columns, strict=True):
            yield number, dict(zip(self.columns, values, strict=True))


def as_list(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column.tolist()


def each_row(parts: Iterable[Row | RowBlock]) -> Iterator[Row]:
    for part in parts:
        yield from part.rows() if isinstance(part, RowBlock) else [part]


@dataclass(frozen=True)
class Dialect:
    """The options for reading a text file that its content does not settle."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None  # "." or ",". None reads whichever the file shows unambiguously.


class RowError(UsageError):
    """A file is wrong at the line or row with this number."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


def plain_name(name: str) -> str:
    """A column's name, without the differences that people do not mean: case, spaces and punctuation."""
    return re.sub(r"[\s._/()-]+", "_", name.strip().casefold().removesuffix(")"))


@functools.lru_cache(maxsize=4096)
def standard_name(name: str) -> str:
    """The plain name, with other tools' words made ours: `obs.hp` is `observation_hp`, and `rewards` is `reward`."""
    return plain_name(_SYNONYM.sub(lambda found: _SYNONYMS[found[1]], name.strip().casefold()))
