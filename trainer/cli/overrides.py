"""`--set KEY=VALUE`: changes to one model's table of the project file."""

import contextlib
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from peerloom.datavault.schema import schema_of
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.charter import Trust
from peerloom.node.releases.model_checks import parse_models
from peerloom.node.releases.model_spec import ModelSpec, TrainingSpec, models_of

_PYTHON_WORDS = {"True": True, "False": False, "None": None, "": None}  # As sweep tools write them.


def parse_overrides(pairs: Sequence[str]) -> dict[str, Any]:
    """By dotted key. A key of the `training` table may stand alone. None stands for the default."""
    overrides = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise UsageError(f"--set takes KEY=VALUE, such as training.width=512, and got {pair!r}")
        is_short = key in TrainingSpec.__struct_fields__ and key not in ModelSpec.__struct_fields__
        overrides[f"training.{key}" if is_short else key] = _value(text)
    return overrides


def overridden(trust: Trust, name: str, overrides: Mapping[str, Any]) -> ModelSpec:
    """The model's settings with these changes, checked as a project file's are."""
    tables = msgspec.json.decode(msgspec.json.encode(models_of(trust)))
    for key, value in overrides.items():
        table, (*parents, last) = tables[name], key.split(".")
        for parent in parents:
            table[parent] = table.get(parent) or {}
            if not isinstance(table := table[parent], dict):
                raise UsageError(f"--set {key}: {parent} is not a table")
        if value is None and last in table:
            del table[last]
        else:
            table[last] = value
    for other in tables.keys() - {name}:
        tables[other]["start_from"] = None  # A model that starts from this one need not fit it.
    return parse_models(tables, schema_of(trust).streams)[name]


def _value(text: str) -> Any:
    """As TOML reads it. Text needs no quotes."""
    if text in _PYTHON_WORDS:
        return _PYTHON_WORDS[text]
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with contextlib.suppress(ValueError):
        return float(text)  # Such as .5
    return text
