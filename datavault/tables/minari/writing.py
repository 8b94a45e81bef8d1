"""Writes Minari's HDF5 layout, losslessly: frames are not turned into JPEG.

Minari wants one more observation than there are steps. Where an episode has no final observation, its last one is
repeated, and the episode's note says which values are real. The note also holds all that Minari has no place for.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from peerloom.datavault.batch import Batch
from peerloom.datavault.datasets.episodes import readable_values
from peerloom.datavault.schema import Field, RowCodec, Stream, readable
from peerloom.datavault.schema.values import Array
from peerloom.datavault.tables.exporting import EpisodeKeys, json_text, with_endings_on_rows
from peerloom.datavault.tables.minari.lists import PaddedLists
from peerloom.datavault.tables.minari.places import (
    NOTE,
    NOTE_FORMAT,
    Place,
    Seen,
    discrete_range,
    export_places,
    is_tuple,
    space_of,
)

_MINARI_VERSION = "0.5.3"  # Minari loads only the versions that it knows, and each release knows the earlier ones.
_WRITE_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**18
_LONG_ROOTS = ("observations", "infos")


def _hdf5_paths(places: dict[str, Place]) -> dict[str, str]:
    keys: dict[Place, set[str]] = defaultdict(set)
    for place in places.values():
        for depth in range(1, len(place)):
            keys[place[:depth]].add(place[depth])
    tuples = {parent for parent, inner in keys.items() if is_tuple(inner)}
    return {
        name: "/".join(f"_index_{key}" if place[:depth] in tuples else key for depth, key in enumerate(place))
        for name, place in places.items()
    }


def _append(group: Any, path: str, values: Array, is_whole: bool, compression: str | None) -> None:
    """Add rows to an array. Unless they are the whole of it, it is stored in chunks, so that it can grow."""
    options = {"dtype": h5py.string_dtype() if values.dtype == object else values.dtype, "compression": compression}
    if is_whole:
        group.create_dataset(path, data=values, **options)
    elif path not in group:
        rows, shape = max(1, _CHUNK_BYTES // values[:1].nbytes), values.shape[1:]
        group.create_dataset(path, data=values, maxshape=(None, *shape), chunks=(rows, *shape), **options)
    else:
        dataset = group[path]
        dataset.resize(len(dataset) + len(values), axis=0)
        dataset[-len(values) :] = values


class _Writer:
    def __init__(self, lists: PaddedLists, actions: Sequence[str]) -> None:
        stream, self._padded = lists.stream, lists.count_names.keys()
        self.places = export_places(stream, actions)
        self.letters: dict[str, set[str]] = defaultdict(set)
        self.extremes: dict[str, tuple[int, int]] = {}
        self._stream, self._keys, self._codec = stream, EpisodeKeys(stream), RowCodec(stream.fields)
        self._paths = _hdf5_paths(self.places)
        self._long = {name for name, place in self.places.items() if place[0] in _LONG_ROOTS}

    def episode(self, group: Any, parts: Iterator[Batch]) -> int:
        """Write one episode from its segments, and return its length."""
        steps, expected = 0, None
        runs: list[tuple[int, dict[str, Any]]] = []
        held: list[Batch] = []
        held_rows, is_whole = 0, True
        for part in parts:
            if held_rows * self._stream.row_bytes >= _WRITE_BYTES:
                self._write(group, held, None, is_whole=False)
                held, held_rows, is_whole = [], 0, False
            segment = part.segments[0]
            context = self._keys.context(segment, part.schema_version)
            if (segment.offset, context) != expected:
                runs.append((steps, {"_episode": segment.episode.hex(), "_offset": segment.offset, **context}))
            expected = segment.offset + segment.rows, context
            held.append(part)
            held_rows += segment.rows
            steps += segment.rows
        real = {name: data for name, data in segment.final.items() if name in self._long}
        self._write(group, held, readable_values(self._codec, real), is_whole)
        zeros = {"observations": np.zeros(steps + 1, np.int64), "actions": np.zeros(steps, np.int64)}
        for root, values in (*zeros.items(), ("rewards", np.zeros(steps))):
            if all(place[0] != root for place in self.places.values()):
                group[root] = values
        is_last = np.arange(steps) == steps - 1
        group["terminations"] = is_last & (segment.end == "terminated")
        group["truncations"] = is_last & (segment.end != "terminated")
        others = {name: data for name, data in segment.final.items() if name not in real}
        ending = self._keys.ending(msgspec.structs.replace(segment, final=others))
        group.attrs[NOTE] = json_text({"runs": runs, "ending": ending, "finals": list(real)})
        group.attrs["total_steps"] = steps
        return steps

    def _write(self, group: Any, parts: list[Batch], final: dict[str, Array] | None, is_whole: bool) -> None:
        for field in self._stream.fields:
            columns = [readable(field, part.columns[field.name]) for part in parts]
            if final is not None and field.name in self._long:
                columns.append(final[field.name][None] if field.name in final else columns[-1][-1:])
            values = np.concatenate(columns)
            if field.is_text:
                self.letters[field.name].update(*values.ravel())
            elif discrete_range(field):
                ends = (int(values.min()), int(values.max()), *self.extremes.get(field.name, ()))
                self.extremes[field.name] = min(ends), max(ends)
                if not field.shape:
                    values = values.astype(np.int64)  # Older Gymnasium has no other dtype for Discrete.
            _append(group, self._paths[field.name], values, is_whole, "gzip" if field.name in self._padded else None)

    def space(self, root: str) -> str:
        leaves: dict[Place, Field] = {
            place[1:]: self._stream.field(name) for name, place in self.places.items() if place[0] == root
        }
        return json.dumps(space_of(leaves, Seen(self.letters, self.extremes)))


def _segments(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in with_endings_on_rows(batches):
        for part in batch.split(max(1, _WRITE_BYTES // batch.stream.row_bytes)):
            yield from part.each_segment()


def write_minari(folder: Path, name: str, stream: Stream, batches: Iterable[Batch], actions: Sequence[str]) -> None:
    data = folder / "data"
    data.mkdir(parents=True)
    lists = PaddedLists(stream)
    writer, episodes, steps = _Writer(lists, actions), 0, 0
    with h5py.File(data / "main_data.hdf5", "w") as file:
        for _, parts in itertools.groupby(_segments(map(lists.padded, batches)), lambda part: part.segments[0].episode):
            group = file.create_group(f"episode_{episodes}")
            group.attrs["id"] = episodes
            steps += writer.episode(group, parts)
            episodes += 1
    name = re.sub(r"[^\w-]", "_", name.removesuffix(".minari"))
    metadata = {
        "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
        "minari_version": _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": episodes,
        "total_steps": steps,
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        "observation_space": writer.space("observations"),
        "action_space": writer.space("actions"),
        NOTE: {"format": NOTE_FORMAT, "fields": writer.places},
    }
    (data / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")
