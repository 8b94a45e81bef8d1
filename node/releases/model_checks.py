"""Reads the `[models.NAME]` tables of a project file, and refuses settings that could not be trained or released."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any

from msgspec.structs import replace

from peerloom.datavault.schema import Stream
from peerloom.datavault.settings import convert, suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.node.releases.live_ops_spec import DifficultySpec, check_read_fields
from peerloom.node.releases.model_fields import (
    BUFFERS_MAX,
    class_count,
    find_field,
    input_fields,
    key_count,
    key_fields,
    mask_fields,
    pointed_lists,
    previous_name,
    target_fields,
)
from peerloom.node.releases.model_spec import (
    MEMORY_TRAINING,
    MODEL_NAME,
    MODELS_MAX,
    OPTIMIZERS,
    REFERENCE,
    ModelSpec,
    PlaytestSpec,
    starting_models,
)
from peerloom.node.releases.task_table import TASKS


def parse_models(tables: Any, streams: Mapping[str, Stream]) -> dict[str, ModelSpec]:
    if not isinstance(tables, dict) or len(tables) > MODELS_MAX:
        raise UsageError(f"models must be at most {MODELS_MAX} tables, each written as [models.NAME]")
    if len({name.lower() for name in tables}) != len(tables):
        raise UsageError("two models' names differ only in letter case")
    models = {}
    for name, table in tables.items():
        if not MODEL_NAME.fullmatch(name):
            raise UsageError(f"models.{name}: a name is 1 to 64 letters, digits, '_' or '-'")
        models[name] = convert(table, ModelSpec, f"models.{name}")
        try:
            _check(models[name], streams)
        except UsageError as error:
            raise UsageError(f"models.{name}: {error}") from error
    for name in models:
        _check_start(name, models)
    for name in sorted(models, key=lambda name: len(starting_models(name, models))):
        models[name] = _with_task_defaults(models[name], tables[name].get("training", {}), models)
    return models


def _with_task_defaults(spec: ModelSpec, given: Mapping[str, Any], models: Mapping[str, ModelSpec]) -> ModelSpec:
    """The task's own defaults for the `training` keys that are not given. A model is as wide as one it starts from."""
    defaults = (MEMORY_TRAINING if spec.memory and not spec.network else {}) | dict(spec.task_entry.training)
    if spec.start_from and "width" in defaults:
        defaults["width"] = models.get(spec.start_from, ModelSpec()).training.width
    unset = {key: value for key, value in defaults.items() if key not in given}
    return replace(spec, training=replace(spec.training, **unset))


def _check_start(name: str, models: Mapping[str, ModelSpec]) -> None:
    spec = models[name]
    if spec.start_from is None:
        return
    where, path = f"models.{name}: start_from = {spec.start_from!r}", PureWindowsPath(spec.start_from)
    source = models.get(spec.start_from)
    if spec.task is None:
        raise UsageError(f"{where} needs a task")
    if spec.starting_model is None:
        if path.anchor or ".." in path.parts:
            raise UsageError(f"{where} must be a file within the project file's folder")
    elif source is None:
        raise UsageError(f"{where} is no model, and a file's name needs a suffix; {suggest(spec.start_from, models)}")
    elif name in starting_models(name, models):
        raise UsageError(f"{where} makes the model start from itself")
    elif source.task:
        for key in ("inputs", "history", "differences", "previous_action"):
            if getattr(spec, key) != getattr(source, key):
                raise UsageError(f"{where} needs the same {key} as that model, in the same order")
        if spec.rollout.erase_within_days < source.rollout.erase_within_days:
            raise UsageError(f"{where} inherits what that model has learned, so its erase_within_days cannot be less")


def _check(spec: ModelSpec, streams: Mapping[str, Stream]) -> None:
    if spec.task is not None and spec.task not in TASKS:
        raise UsageError(f"there is no task {spec.task!r}; {suggest(spec.task, TASKS)}")
    for key, written in (("generator", "a [models.NAME.generator] table"), ("reward", 'reward = "FIELD"')):
        if (getattr(spec, key) is None) == (key in spec.task_entry.needs):
            tasks = " or ".join(f'"{name}"' for name, entry in TASKS.items() if key in entry.needs)
            raise UsageError(f"task = {tasks} and {written} go together")
    _check_reinforcement(spec)
    if spec.evaluate is None and spec.playtest != PlaytestSpec():
        raise UsageError('the playtest table needs evaluate = "module:function"')
    if spec.task is None and spec.where is not None:
        raise UsageError("where picks the samples to learn from, so it needs a task")
    for key in ("weight", "repeats", "difficulty"):
        if getattr(spec, key) and key not in (spec.task_entry.takes or ()):
            owner = next(name for name, entry in TASKS.items() if key in (entry.takes or ()))
            raise UsageError(f'{key} is only for task = "{owner}"')
    if spec.task is None and not (spec.stream or spec.inputs or spec.targets or spec.mask or spec.rollout.metric):
        return
    if spec.stream not in streams:
        raise UsageError(f"stream = {spec.stream!r} is not one of: {', '.join(streams)}")
    stream = streams[spec.stream]
    if spec.rollout.metric is not None:
        find_field("rollout metric, an outcome field,", spec.rollout.metric, stream.outcome, scalar=True)
    if spec.task is None and (spec.inputs or spec.targets or spec.mask):
        raise UsageError(f"inputs, target and mask need a task, one of: {', '.join(TASKS)}")
    if spec.generator is not None:
        _check_levels(spec, spec.generator, stream)
    elif spec.task is not None:
        _check_task(spec, stream)
        (_check_solved if spec.task_entry.takes else _check_buffers)(spec, stream)


def _check_reinforcement(spec: ModelSpec) -> None:
    plain = ModelSpec()
    if not spec.task_entry.learns_by_playing:
        if spec.actors or spec.reinforcement != plain.reinforcement:
            raise UsageError('actors and the reinforcement table need task = "reinforcement"')
        return
    for name in ("loss", "bots", "temperature", "benchmark", "split_by", "buffers"):
        if getattr(spec, name) != getattr(plain, name):
            raise UsageError(f"{name} has no effect on the reinforcement task")
    if spec.diffs.int8:
        raise UsageError("reinforcement reads the weights of the versions that were played, so it takes no diffs.int8")


def _check_levels(spec: ModelSpec, generator: GeneratorSpec, stream: Stream) -> None:
    plain = ModelSpec()
    read = ("task", "stream", "inputs", "target", "bots", "opset", "generator", "diffs", "rollout")
    for name in spec.__struct_fields__:
        if name not in read and getattr(spec, name) != getattr(plain, name):
            raise UsageError(f"{name} has no effect on the {spec.task} task, whose settings are its generator table")
    for name in generator.feedback:
        find_field("feedback, an outcome field,", name, stream.outcome, scalar=True)
    if spec.task == "characters":
        generator.check_slots([stream.field(name) for name in spec.targets])
    else:
        generator.check_grid(target_fields(spec, stream))
    generator.check_inputs(stream, [find_field("input", name, stream.fields) for name in spec.inputs])


def _check_solved(spec: ModelSpec, stream: Stream) -> None:
    read = {"task", "stream", "bots", "where", "split_by", "opset", "rollout", *(spec.task_entry.takes or ())}
    read |= {"buffers", "training", "memory_mb", "held_out", "release_every_s", "checkpoint_every_s"}
    for table in (spec, spec.buffers, spec.training):
        for name in table.__struct_fields__:
            if name not in read and getattr(table, name) != getattr(type(table)(), name):
                raise UsageError(f"{name} has no effect on the {spec.task} task")
    if len(spec.targets) > 1:
        raise UsageError(f"the {spec.task} task takes one target")
    fields = [*target_fields(spec, stream), *input_fields(spec, stream)]
    if spec.weight:
        fields.append(find_field("weight", spec.weight, stream.fields))
    if spec.task == "difficulty":
        rules = spec.difficulty or DifficultySpec()
        fields.append(find_field("field of difficulty.result,", rules.result, stream.fields))
        rules.check(
            fields[0], fields[-1], find_field("field of difficulty.propensity,", rules.propensity, stream.fields)
        )
    check_read_fields(spec.task or "", fields)


def _check_task(spec: ModelSpec, stream: Stream) -> None:
    inputs = input_fields(spec, stream)
    target_fields(spec, stream)
    if not inputs and "inputs" in spec.task_entry.needs:
        raise UsageError("inputs must name at least one field")
    if missing := [key for key in spec.task_entry.needs if not getattr(spec, key)]:
        raise UsageError(f"the {spec.task} task needs {missing[0]}")
    if bool(spec.targets) == (spec.task_entry.target is None):
        raise UsageError(f"the {spec.task} task {'takes no' if spec.targets else 'needs a'} target")
    named = [*spec.inputs, *spec.targets]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise UsageError(f"{repeated[0]!r} appears twice among the inputs and targets")
    if spec.mask and not spec.task_entry.is_policy:
        raise UsageError(f"the {spec.task} task chooses no actions, so it takes no mask")
    mask_fields(spec, stream)
    pointed_lists(spec, stream)
    for name in spec.images or ():
        if len((image := find_field("image", name, tuple(inputs), lists=True)).shape) < 2 or image.max_items:
            raise UsageError(f"the image {name!r} needs a fixed shape of two axes or more, and is {image.describe()}")
    if spec.reward is not None:
        find_field("reward", spec.reward, (*stream.outcome, *stream.fields), scalar=True)
    if (optimizer := spec.training.optimizer) not in OPTIMIZERS and not re.search(REFERENCE, optimizer):
        raise UsageError(f'the optimizer {optimizer!r} is not "module:name"; {suggest(optimizer, OPTIMIZERS)}')
    _check_memory(spec)
    for name in spec.differences:
        if class_count(find_field("difference", name, tuple(inputs))):
            raise UsageError(f"{name!r} holds classes, which have no difference; use history instead")
    splits = [each.name for each in (*stream.fields, *stream.outcome) if not each.max_items]
    if spec.split_by is not None and spec.split_by not in splits:
        raise UsageError(
            f"split_by = {spec.split_by!r} is not a field or an outcome of fixed size; {suggest(spec.split_by, splits)}"
        )


def _check_memory(spec: ModelSpec) -> None:
    if spec.memory and spec.network and spec.history > 1:
        raise UsageError("with memory = true your own network's time axis is the episode, so it takes no history")
    if spec.previous_action and not spec.task_entry.is_policy:
        raise UsageError(f"previous_action is for a model that acts, and the {spec.task} task does not")
    for name in map(previous_name, spec.targets if spec.previous_action else ()):
        if name in (*spec.inputs, *spec.targets):
            raise UsageError(f"previous_action adds an input {name!r}, and the model has a field of that name")


def _check_buffers(spec: ModelSpec, stream: Stream) -> None:
    keys = key_fields(spec, stream)
    for name, bins in spec.buffers.bins.items():
        find_field("binned buffer key", name, tuple(keys))
        if not bins or not all(map(math.isfinite, bins)) or any(later <= earlier for earlier, later in pairwise(bins)):
            raise UsageError(f"buffers.bins.{name} must be a list of rising numbers")
    for key in keys:
        find_field("buffer key", key.name, (key,), scalar=True)
        if not key_count(spec, key):
            raise UsageError(f"the buffer key {key.name!r} has no classes, so it needs buffers.bins.{key.name} = [...]")
    if (count := math.prod(key_count(spec, key) for key in keys)) > BUFFERS_MAX:
        raise UsageError(f"buffers.by makes {count} buffers, and the limit is {BUFFERS_MAX}")
