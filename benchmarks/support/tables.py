"""Tables of several shapes, as a studio's backlog might have them, each with its project file."""

import tomllib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from benchmarks.harness import shared_data


class Shape(NamedTuple):
    rows: int  # The usual number.
    make: Callable[[int], tuple[dict[str, Any], Any]]  # The fields of the stream, and an Arrow table.


def _lists(values: Any) -> Any:
    array = pa.array(values.ravel())
    for length in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, length)
    return array


def _moves(rows: int, **labels: Any) -> tuple[dict[str, Any], Any]:
    rng = np.random.default_rng(rows)
    fields = {"state": {"dtype": "float32", "shape": [8]}, "action": {"dtype": "uint8", "classes": 6}}
    columns = {"state": _lists(rng.random((rows, 8), np.float32)), "action": rng.integers(0, 6, rows)}
    return fields | {"reward": "float32"}, pa.table(columns | {"reward": rng.random(rows), **labels})


def _hanabi(rows: int) -> tuple[dict[str, Any], Any]:
    project = tomllib.loads(shared_data("hanabi/peerloom.toml").read_text())
    return project["streams"]["moves"]["fields"], pyarrow.json.read_json(shared_data("hanabi/train.jsonl.gz"))[:rows]


def _many_fields(rows: int) -> tuple[dict[str, Any], Any]:
    rng = np.random.default_rng(rows)
    columns = {f"sensor{n}x": rng.random(rows).round(3) if n % 2 else rng.integers(-99, 99, rows) for n in range(400)}
    fields = {name: "float32" if column.dtype.kind == "f" else "int16" for name, column in columns.items()}
    return fields, pa.table(columns | {"game": np.arange(rows) // 250})


def _text(rows: int) -> tuple[dict[str, Any], Any]:
    words = np.random.default_rng(rows).choice(["go", "left", "gg", "über", '"wait"', "=1", "🎲", "no,"], (rows, 9))
    columns = {
        "say": [" ".join(line) for line in words],
        "rival": [f"rival-{row % 97}" for row in range(rows)],
        "at": [f"2024-03-{row % 28 + 1:02}T18:{row % 60:02}:00Z" for row in range(rows)],
        "action": np.arange(rows) % 3,
    }
    fields = {"say": "text", "rival": "identifier", "at": "timestamp", "action": "uint8"}
    return fields, pa.table(columns | {"game": np.arange(rows) // 200})


def _frames(rows: int) -> tuple[dict[str, Any], Any]:
    frames = np.full((rows, 210, 160, 3), 144, np.uint8)
    frames[:, 100:130] = np.random.default_rng(rows).integers(0, 256, (rows, 30, 160, 3), np.uint8)
    fields = {"screen": {"dtype": "uint8", "shape": [210, 160, 3]}, "action": "uint8"}
    return fields, pa.table({"screen": _lists(frames), "action": np.arange(rows) % 9, "game": np.arange(rows) // 50})


SHAPES = {
    "Hanabi": Shape(3_000, _hanabi),
    "one long episode": Shape(5_000, _moves),
    "tiny episodes": Shape(400, lambda rows: _moves(rows, game=np.arange(rows) // 2)),
    "mixed episodes": Shape(3_000, lambda rows: _moves(rows, game=np.arange(rows) % (rows // 100))),
    "many players": Shape(
        500, lambda rows: _moves(rows, player=[f"player-{row // 5:04}@example.org" for row in range(rows)])
    ),
    "400 fields": Shape(250, _many_fields),
    "text": Shape(2_000, _text),
    "Atari frames": Shape(10, _frames),
}
