"""An example is one row that holds all that a prediction reads, what it should answer, and where it came from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from peerloom.datavault.batch import Segment
from peerloom.datavault.schema import Field, Stream, default_of
from peerloom.node.releases.model_fields import (
    input_fields,
    key_count,
    key_fields,
    mask_fields,
    previous_name,
    target_fields,
)
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.list_fields import count_fields, padded_columns, padded_field

Array = NDArray[Any]
Column = TypeVar("Column", bound=Any)  # An array or a tensor.

EPISODE, OFFSET, SOURCE, KEY, RETURN = "_episode", "_offset", "_source", "_key", "_return"
GROUP = "_group"  # Only with `split_by`.
PICKED = "_picked"  # Only with `memory`, which also sees the steps that `where` and `bots` do not pick.
STATE = "_memory"  # A recurrent network's state, in the exported graph.
STARTED, PREVIOUS, NEXT = "_started", "_previous_", "_next"
SEQUENCE_BYTES_MAX = 16 * 2**20
SAMPLES_MAX = 4096
SAMPLE_BYTES_MAX = 8 * 2**20


def source_of(cid: bytes) -> int:
    """What a row keeps of its shard's name, so that it can be erased with it."""
    return xxhash.xxh3_64_intdigest(cid) >> 1


def exact_float(field: Field) -> str:
    """A dtype that holds the field's values, and for which ONNX Runtime has every operator."""
    return "float32" if field.classes or np.can_cast(field.storage, np.float32) else "float64"


def joined(parts: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """As np.concatenate, which copies structured rows field by field."""
    if len(parts) == 1:
        return parts[0]
    whole = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([np.empty(0, whole), *(part.view(whole) for part in parts)]).view(dtype)


def _group_hashes(field: Field, values: Array, episodes: Array) -> Array:
    """A hash of each value. One that is blank or the field's default names no group, so the episode stands alone."""
    flat = values.reshape(len(values), -1)
    starts = np.flatnonzero(np.append(True, (flat[1:] != flat[:-1]).any(1)))
    hashes = np.array([xxhash.xxh3_64_intdigest(repr(value).encode()) for value in flat[starts].tolist()], np.uint64)
    groups = hashes.repeat(np.diff(starts, append=len(flat)))
    if field.default is None and not field.is_text:
        return groups
    nothing = b"" if field.default is None else default_of(field).ravel()
    return np.where((flat == nothing).all(1), episodes, groups)


class Examples:
    """The layout of one model's examples."""

    def __init__(self, spec: ModelSpec, stream: Stream) -> None:
        self.spec, self.stream = spec, stream
        inputs, masks = input_fields(spec, stream), mask_fields(spec, stream)
        self.inputs, self.targets = [*map(padded_field, inputs), *count_fields(inputs)], target_fields(spec, stream)
        # With `previous_action`, more inputs: each holds the target of the step before, and 0 at an episode's start.
        fed_back = {replace(each, name=previous_name(each.name)): each for each in self.targets if spec.previous_action}
        self.fed_back = {field.name: target.name for field, target in fed_back.items()}
        self.inputs += fed_back
        self.lookback = spec.window - 1 + spec.previous_action  # How many steps before its own an example needs.
        self.masks = {target: padded_field(mask) for target, mask in masks.items()}
        # The masks that are not among the inputs. A game passes them too, but the network does not see them.
        given = dict.fromkeys([*self.masks.values(), *count_fields(masks.values())])
        self.other_masks = [field for field in given if field not in self.inputs]
        self.keys = key_fields(spec, stream)
        self.key_shape = tuple(key_count(spec, field) for field in self.keys)
        self._split_by = next((each for each in (*stream.fields, *stream.outcome) if each.name == spec.split_by), None)
        steps = (spec.window,) if spec.window > 1 else ()
        self.dtype = np.dtype(
            [
                *((EPISODE, "<u8"), (OFFSET, "<i8"), (SOURCE, "<i8"), (RETURN, "<f4"), (KEY, "<u2")),
                *([(GROUP, "<u8")] if self._split_by else []),
                *([(PICKED, "?")] if spec.memory else []),
                *((field.name, field.storage, (*steps, *field.shape)) for field in self.inputs),
                *((field.name, field.storage, field.shape) for field in (*self.targets, *self.other_masks)),
            ]
        )
        fitting = max(2, SEQUENCE_BYTES_MAX // self.dtype.itemsize)
        self.sequence_length = min(spec.training.sequence_steps, fitting) if spec.memory else 0

    @property
    def revision(self) -> int | None:
        """Changes when a release reads other examples from the same shards, so that saved buffers are filled again."""
        return 1 if self.spec.task_entry.target == "outcome" or self.spec.reward or self.spec.window > 1 else None

    @property
    def state_names(self) -> dict[str, str]:
        """The exported model's carried state: each input, and the output that feeds it. All start at zero."""
        names = [STARTED, *(PREVIOUS + field.name for field in self.inputs)] if self.spec.window > 1 else []
        return {name: f"{NEXT}_{name.lstrip('_')}" for name in (*names, *self.fed_back, *[STATE] * self.spec.memory)}

    def model_inputs(self, rows: Array) -> dict[str, Array]:
        """The inputs of the exported model, with the state but for `STATE` that it would have at each row."""
        given = (*self.inputs, *self.other_masks)
        feed = {field.name: np.ascontiguousarray(self.latest(field, rows[field.name])) for field in given}
        if self.spec.window == 1:
            return feed
        for field in self.inputs:
            feed[PREVIOUS + field.name] = rows[field.name][:, :-1].astype(exact_float(field))
        return feed | {STARTED: np.ones(len(rows), np.float32)}

    def latest(self, field: Field, column: Column) -> Column:
        """A field's values at the step that each example is of, without those of the steps before."""
        return column[:, -1] if self.spec.window > 1 and field in self.inputs else column  # type: ignore[no-any-return]

    def allowed(self, rows: Array) -> Array | None:
        """Whether the masks allow each row's recorded action. None if they allow them all."""
        allowed = None
        for target in self.targets:
            if mask := self.masks.get(target.name):
                legal, chosen = self.latest(mask, rows[mask.name]) != 0, rows[target.name]
                if target.dtype == "bool" and mask.shape == target.shape:
                    fits = legal | ~chosen
                else:
                    places = chosen.astype(np.int64).reshape(
                        *legal.shape[:-1], math.prod(chosen.shape[legal.ndim - 1 :])
                    )
                    fits = np.take_along_axis(legal, places, -1)
                fits = fits.all(tuple(range(1, fits.ndim)))
                allowed = fits if allowed is None else allowed & fits
        return None if allowed is None or allowed.all() else allowed

    def counted(self, rows: Array) -> Array | None:
        """Whether each row counts in the loss and the scores. None if all do."""
        allowed = self.allowed(rows)
        if not self.spec.memory or rows[PICKED].all():
            return allowed
        return rows[PICKED].copy() if allowed is None else allowed & rows[PICKED]

    def thinned(self, rows: Array, count: int) -> Array:
        """At most `count` of the rows: evenly spread or, since memory needs consecutive steps, the first."""
        return rows[:count] if self.spec.memory else rows[:: len(rows) // count + 1]

    def samples(self, rows: Array) -> dict[str, Array]:
        """Enough inputs for measuring a diff's fidelity and each input's range."""
        return self.model_inputs(rows[: min(SAMPLES_MAX, max(64, SAMPLE_BYTES_MAX // rows.itemsize))])

    def key_name(self, key: int) -> str:
        names = []
        for field, index in zip(self.keys, np.unravel_index(key, self.key_shape or 1), strict=False):
            bins = self.spec.buffers.bins.get(field.name)
            edges = (-math.inf, *(bins or ()), math.inf)
            names.append(f"{edges[index]:g}<={field.name}<{edges[index + 1]:g}" if bins else f"{field.name}={index}")
        return ", ".join(names) or "all"

    def groups(self, rows: Array) -> Array:
        """A hash that is equal for rows that are held out together: of the `split_by` value, or of the episode's id."""
        return rows[GROUP if self._split_by else EPISODE]

    def is_held_out(self, rows: Array) -> Array:
        """By the group alone, so an episode is on one side for good."""
        return self.groups(rows) < np.uint64(self.spec.training.held_out * 2**64)

    def fill(self, rows: Array, source: int, segments: Sequence[Segment], values: Mapping[str, Array]) -> Array:
        """Write the rows of `segments`, from `values` by field name."""
        values = padded_columns(values)
        counts = np.array([segment.rows for segment in segments], np.int64)
        episodes = np.array([xxhash.xxh3_64_intdigest(segment.episode) for segment in segments], np.uint64)
        offsets = np.array([segment.offset for segment in segments], np.int64) - counts.cumsum() + counts
        rows[EPISODE], rows[OFFSET] = episodes.repeat(counts), offsets.repeat(counts) + np.arange(len(rows))
        rows[SOURCE], rows[RETURN] = source, values.get(RETURN, 0)
        if self.spec.memory:
            rows[PICKED] = values[PICKED]
        if self._split_by and len(rows):
            rows[GROUP] = _group_hashes(self._split_by, values[self._split_by.name], rows[EPISODE])
        for field in (*self.targets, *self.other_masks, *(() if self.spec.window > 1 else self.inputs)):
            rows[field.name] = values[field.name]
        key = np.zeros(len(rows), np.int64)
        for field, count in zip(self.keys, self.key_shape, strict=True):
            bins, value = self.spec.buffers.bins.get(field.name), values[field.name]
            key = key * count + (np.digitize(value, bins) if bins else value.astype(np.int64))
        rows[KEY] = key
        return rows
