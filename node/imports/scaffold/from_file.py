"""A draft from the first rows of a file, which are read as an import reads them."""

import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from peerloom.datavault.schema import Field, FieldError, Stream
from peerloom.datavault.tables import Dialect, Row, RowError, read_rows
from peerloom.datavault.tables.formats import PLACES, format_of
from peerloom.datavault.tables.nesting import Items
from peerloom.datavault.tables.rows import each_row, plain_name, standard_name
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports.columns import ColumnLayout, Roles
from peerloom.node.imports.metadata import label_of
from peerloom.node.imports.scaffold.draft import Draft
from peerloom.node.imports.scaffold.guessing import guess_field, words_of
from peerloom.node.imports.scaffold.inputs import is_named_as_result, is_of_episode, why_no_input

_ROWS_MAX = 2000
_VALUES_MAX = 2**22  # In arrays. As lists, 2,000 frames would take gigabytes.
_TARGETS = ("action", "move", "choice", "label", "target")
_NO_FIELDS = Stream("sample", (Field("none", "bool"),))


def _field_name(column: str) -> str:
    dotted = column.strip().replace("/", ".")
    return dotted if re.fullmatch(r"[\w.-]+", dotted) else plain_name(column)


def _stem(name: str) -> str:
    """`observation` for `obs` and `observation.hp`, and also for `obs_3`, which is one value of an array."""
    return re.sub(r"(?<=observation)_?\[?\d+\]?$|(?<=action)_?\[?\d+\]?$", "", standard_name(name.split(".")[0]))


def _nothing(field: Field) -> object:
    return () if field.max_items else "" if field.is_text else 0


def _count(value: Any) -> int:
    """About how many single values this is."""
    count = 1
    while isinstance(value, list) and value:
        count, value = count * len(value), value[0]
    return count * int(getattr(value, "size", 1))


def _first_rows(path: Path, dialect: Dialect) -> list[Row]:
    rows, values = [], 0
    for row in itertools.islice(each_row(read_rows(path, format_of(path), None, dialect, lambda _: None)), _ROWS_MAX):
        rows.append(row)
        values += sum(_count(value) for value in row[1].values() if type(value) in (list, np.ndarray))
        if values > _VALUES_MAX:
            break
    return rows


def _fill_empty_lists(rows: list[Row]) -> None:
    """An empty list of objects shows none of their keys, so it becomes an empty list for each that other rows show."""
    keys = {key: None for _, row in rows for key, value in row.items() if isinstance(value, Items)}
    for _, row in rows if keys else ():
        for stem in [key for key, value in row.items() if type(value) is list and not value]:
            if inner := [key for key in keys if key.startswith(f"{stem}.")]:
                del row[stem]
                row.update(dict.fromkeys(inner, Items()))


def _places_needed(target: str, lists: dict[str, Field], rows: list[Row]) -> int:
    """The `max_items` of a list whose places the target's values range over and never pass, or else 0."""
    for column, field in lists.items():
        both = [row for _, row in rows if isinstance(row.get(target), int | float) and row.get(column) is not None]
        places, lengths = np.array([row[target] for row in both]), np.array([len(row[column]) for row in both])
        if both and (places < lengths.clip(1)).all() and 2 * places.max() >= lengths.max():
            return field.max_items or 0
    return 0


def _episodes(rows: list[Row], layout: ColumnLayout) -> list[list[dict[str, Any]]]:
    ended, running = [], defaultdict(list)
    for number, row in rows:
        labels = {key: row.get(key) for key in layout.labels}
        running[key := (label_of(labels, layout.player), layout.episode_of(labels))].append(row)
        try:
            if layout.ending(labels):
                ended.append(running.pop(key))
        except FieldError as error:
            raise RowError(number, str(error)) from None
    return [*ended, *running.values()]


def file_draft(path: Path, stream_name: str, dialect: Dialect) -> Draft:
    try:
        rows = _first_rows(path, dialect)
        _fill_empty_lists(rows)
        keys = list(dict.fromkeys(key for _, row in rows for key in row))
        layout = ColumnLayout(keys, _NO_FIELDS, Roles())
        episodes = _episodes(rows, layout)
    except RowError as error:
        raise UsageError(f"{path}, {PLACES[format_of(path)]} {error.number}: {error}") from None
    columns = [key for key in keys if not key.startswith("_")]
    roles = {layout.episode: "it tells the episode", layout.agent: "it tells the episode"}
    roles[layout.player] = "it names the player"
    roles.update((key, "it ends the episode") for key in layout.endings)
    target = next((stem for stem in _TARGETS for column in columns if _stem(column) == stem), None)
    fields: dict[str, Field] = {}
    outcome: dict[str, Field] = {}
    column_of: dict[str, str] = {}
    inputs, seen, targets, notes, left_out = [], [], [], {}, {}
    for column in columns:
        name, is_target = _field_name(column), _stem(column) == target and not column.endswith("mask")
        values = [row[column] for _, row in rows if row.get(column) is not None]
        try:
            if column in roles or not values:
                raise ValueError(roles.get(column, "it is empty"))
            if re.match(r"(next|new)_obs(ervations?)?(_|\d*$)", words_of(column)):
                raise ValueError("the next row holds it")
            field = guess_field(name, values, is_target, is_csv=format_of(path) == "csv")
        except ValueError as error:
            left_out[column] = f"{error}."
            continue
        is_number = field.dtype not in ("timestamp", "identifier")
        is_reward = standard_name(column) == "reward"
        if (is_reward or plain_name(column) == "score") and not field.shape and field.dtype == "int32":
            field = replace(field, dtype="float32")
        by_episode = [[row.get(column) for row in episode] for episode in episodes]
        is_result = is_named_as_result(name) and not is_reward and _stem(column) != "observation"
        if is_number and is_result and is_of_episode(name, by_episode):
            outcome[name] = field  # A game could not record it with each sample.
            continue
        if len(values) < len(rows):
            field, notes[name] = replace(field, default=_nothing(field)), "Some rows lack it."
        elif field.max_items:
            notes[name] = "Raise max_items if the file's first rows do not show its longest list."
        fields[name], column_of[name] = field, column
        if is_number and is_target and not field.max_items:
            targets.append(name)
            if field.classes:
                notes[name] = "Raise classes if the file's first rows do not show them all."
        elif is_target:
            continue
        elif is_number and _stem(column) == "observation":
            seen.append(name)
        elif is_number and (why := why_no_input(name, by_episode)):
            notes[name] = why
        elif is_number:
            inputs.append(name)
    if not fields:
        raise UsageError(f"{path} has no column of numbers to make a stream from")
    lists = {column_of[name]: fields[name] for name in seen or inputs if fields[name].max_items}
    for name in targets:
        if (classes := fields[name].classes) and (places := _places_needed(column_of[name], lists, rows)) > classes:
            fields[name], notes[name] = replace(fields[name], classes=places), "It seems to point at an item of a list."
    # A file that names its observation has said what the player saw.
    stream = Stream(stream_name, tuple(fields.values()), tuple(outcome.values()))
    return Draft(stream, seen or inputs, targets, notes, left_out)
