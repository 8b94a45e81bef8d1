"""The device's plain values as items of the pipe, in a form that C reads with no JSON parser."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

from peerloom.node.daemon.native.pipe import Item
from peerloom.node.models.values import read_values

_DEFAULT, _NUMBER, _TEXT = 0, 1, 2


def value_items(models_folder: Path) -> Iterator[Item]:
    values = read_values(models_folder)
    yield len(values)
    for name, assigned in values.items():
        value = json.loads(assigned.json)
        if isinstance(value, int | float):
            yield from (name, _NUMBER, int.from_bytes(struct.pack("<d", value), "little"), "")
        else:
            yield from (name, _DEFAULT if value is None else _TEXT, 0, value if type(value) is str else assigned.json)
        yield assigned.unit
