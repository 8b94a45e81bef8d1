"""Reads each of Minari's three layouts: HDF5, Arrow and Parquet. The extra observation becomes the episode's final."""

import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pyarrow as pa
from PIL import Image

from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.tables.minari.lists import PaddedLists
from peerloom.datavault.tables.minari.places import NOTE, NOTE_FORMAT, Place, dotted, import_places
from peerloom.datavault.tables.parquet import values_of
from peerloom.datavault.tables.rows import BLOCK_ROWS_MAX, Progress, RowBlock, as_list
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import check_format

_READ_BYTES = 8 * 2**20
_SMALL_BYTES = 2**16
_ROOTS = ("observations", "actions", "infos")
_MAIN_FILE = "main_data.hdf5"


class _Episode(NamedTuple):
    arrays: dict[Place, Any]  # Each can be sliced by step.
    steps: int
    note: dict[str, Any] | None
    share: float  # Of the dataset, once this is read.


def _hdf5_arrays(group: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every array under a group. A large one stays in the file, to be read in slices."""
    for name, item in group.items():
        inner = (*place, name.removeprefix("_index_"))
        if isinstance(item, h5py.Group):
            yield from _hdf5_arrays(item, inner)
        elif item.shape:
            yield inner, item[()] if item.dtype.kind in "biuf" and item.nbytes <= _SMALL_BYTES else item


def _hdf5_episodes(data: Path) -> Iterator[_Episode]:
    with h5py.File(data / _MAIN_FILE, "r") as file:
        names = sorted((name for name in file if re.fullmatch(r"episode_\d+", name)), key=lambda name: int(name[8:]))
        for count, name in enumerate(names, start=1):
            group = file[name]
            arrays, note = dict(_hdf5_arrays(group)), group.attrs.get(NOTE)
            yield _Episode(arrays, len(arrays["rewards",]), note and json.loads(note), count / len(names))


def _arrow_arrays(array: Any, place: Place, space: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    if pa.types.is_struct(array.type):
        parts = space.get("subspaces", {})
        for key, inner in zip(array.type.names, array.flatten(), strict=True):
            subspace = parts[int(key)] if isinstance(parts, list) else parts.get(key, {})
            yield from _arrow_arrays(inner, (*place, key), subspace)
    elif isinstance(values := values_of(array), np.ndarray) and values.ndim > 1 and space:  # Minari flattens arrays.
        shape = space.get("shape", np.shape(space["nvec"]) if "nvec" in space else np.ravel(space.get("n", -1)))
        yield place, values.reshape(len(values), *shape)
    else:
        yield place, values


def _arrow_episodes(data: Path, metadata: Mapping[str, Any]) -> Iterator[_Episode]:
    import pyarrow.dataset  # Slow to load, and only these layouts need it.

    spaces = {f"{root}s": json.loads(metadata[f"{root}_space"]) for root in ("observation", "action")}
    count = metadata["total_episodes"]
    for number in range(count):
        ignored = ["_", ".", "metadata.json"]
        files = pyarrow.dataset.dataset(data / str(number), format=metadata["data_format"], ignore_prefixes=ignored)
        table = files.to_table(use_threads=False)
        arrays: dict[Place, Any] = {}
        for name in table.column_names:
            arrays.update(_arrow_arrays(table[name].combine_chunks(), (name,), spaces.get(name, {})))
        yield _Episode(arrays, len(table) - 1, None, (number + 1) / count)  # The last row pads all but observations.


def _value(field: Field, value: Any) -> Any:
    """Minari stores frames as JPEG unless told not to."""
    is_flat = isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if len(field.shape) < 2 or not is_flat or bytes(value[:3]) != b"\xff\xd8\xff":
        return value
    return np.asarray(Image.open(io.BytesIO(bytes(value)), formats=["JPEG"]))


def _column(field: Field, array: Any, start: int, stop: int) -> Any:
    if len(values := array[start:stop]) != stop - start:
        raise ValueError(f"the array for field {field.name!r} is shorter than its episode")
    is_plain = isinstance(values, np.ndarray) and values.dtype != object and values.shape[1:] == field.shape
    return values if is_plain else [_value(field, value) for value in values]


def _ending(episode: _Episode, fields: Mapping[Field, Place]) -> dict[str, Any]:
    arrays, steps, note = episode.arrays, episode.steps, episode.note
    final = {
        field.name: _value(field, arrays[place][steps])
        for field, place in fields.items()
        if place in arrays
        and len(arrays[place]) > steps
        and (field.name in note["finals"] if note else place[0] in ("observations", "infos"))
    }
    if note:
        return {"_end": None, **note["ending"], "_final": note["ending"].get("_final", {}) | final}
    outcome = {"total_reward": float(np.sum(arrays["rewards",][:steps])), "steps": steps}  # Where they are declared.
    end = "terminated" if arrays["terminations",][steps - 1] else "truncated"
    return {"_end": end, "_final": final, "_outcome": outcome}


def _blocks(
    episode: _Episode, number: int, fields: Mapping[Field, Place], size: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Up to `size` steps at a time: how many, and their columns. A change of context starts new ones."""
    fields = {field: place for field, place in fields.items() if place in episode.arrays}
    # The other arrays are named too: one may tell the player, and the rest are reported as ignored.
    unused = episode.arrays.keys() - fields.values()
    others = {
        dotted(place): values for place, values in episode.arrays.items() if place in unused and place[0] in _ROOTS
    }
    labels = {name: as_list(values[:]) for name, values in others.items() if len(getattr(values, "shape", (0,))) == 1}
    runs = dict(episode.note["runs"]) if episode.note else {0: {"_episode": number}}
    starts = sorted({*range(0, episode.steps, size), *(step for step in runs if 0 < step < episode.steps)})
    first = 0
    for start, stop in itertools.pairwise([*starts, episode.steps]):
        first = start if start in runs else first
        keys, blanks = runs.get(first, {}), [None] * (stop - start)
        columns = {name: [*labels.get(name, ())[start:stop], *blanks][: len(blanks)] for name in others}
        columns |= {field.name: _column(field, episode.arrays[place], start, stop) for field, place in fields.items()}
        columns |= {key: [value] * len(blanks) for key, value in keys.items()}
        if "_offset" in keys:
            columns["_offset"] = [keys["_offset"] + step - first for step in range(start, stop)]
        if stop == episode.steps:
            columns |= {key: [*blanks[1:], value] for key, value in _ending(episode, fields).items()}
        yield stop - start, columns


def _data_folder(path: Path) -> Path:
    for folder in (path / "data", path, path.parent) if path.is_file() else (path / "data", path):
        if (folder / _MAIN_FILE).is_file() or (folder / "metadata.json").is_file():
            return folder
    raise UsageError(f"{path} is not a Minari dataset: it has no data/metadata.json")


def read_minari(path: Path, stream: Stream, progress: Progress) -> Iterator[RowBlock]:
    """Steps are numbered through the whole dataset."""
    data, count, lists = _data_folder(path), 0, PaddedLists(stream)
    stream = lists.stream
    try:
        described = data / "metadata.json"
        metadata = json.loads(described.read_bytes()) if described.exists() else {}
        note = metadata.get(NOTE, {})
        check_format("the dataset's note", note.get("format", NOTE_FORMAT), NOTE_FORMAT)
        is_hdf5 = metadata.get("data_format", "hdf5") == "hdf5"
        fields: dict[Field, Place] = {}
        for number, episode in enumerate(_hdf5_episodes(data) if is_hdf5 else _arrow_episodes(data, metadata)):
            if not fields:
                places = import_places(stream, episode.arrays, note.get("fields", {}))
                fields = {stream.field(name): place for name, place in places.items()}
            for steps, columns in _blocks(
                episode, number, fields, max(1, min(BLOCK_ROWS_MAX, _READ_BYTES // stream.row_bytes))
            ):
                yield lists.trimmed(RowBlock(range(count + 1, count + 1 + steps), columns))
                count += steps
            progress(episode.share)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, pa.ArrowException) as error:
        raise UsageError(f"{path} is not a whole Minari dataset, after step {count}: {error!r:.300}") from None
