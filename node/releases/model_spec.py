"""The `[models.NAME]` tables of a project file: what each model reads, predicts and learns from.

A model with no `task` is not trained by Peerloom. Its table only sets how published versions are released.

A charter holds them twice. Devices read the section `models`, which has little more than the names and must stay as
version 0.2.0 can read it. Only the studio and its workers read `models/full`, so a new task or key breaks no game.
"""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from peerloom.datavault.schema import Field, Stream
from peerloom.datavault.settings import convert, suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Label, Message, decode, encode
from peerloom.netflow.charter import Trust
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.node.releases.live_ops_spec import DifficultySpec, check_read_fields
from peerloom.node.releases.spec import RolloutSpec
from peerloom.node.releases.task_table import TASKS, TaskEntry

NAMES_SECTION, FULL_SECTION = "models", "models/full"
MODELS_MAX = 64
BUFFERS_MAX = 4096  # Each step visits every buffer.
EXTRA_CLASSES_MAX = 4  # Such as "wait", after the places of a list, where no `points_at` names the list.
OPSET_MIN = 15  # Older ones lack CastLike and Shape's bounds, which torch's exporter relies on.
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # It also names a folder.
REFERENCE = r"^[\w.]+:\w+$"
MEMORY_TRAINING = {"learning_rate": 4e-3}  # A recurrent network learns more slowly.
OPTIMIZERS = ("adamw", "sgd", "rmsprop")

Names = Annotated[tuple[Label, ...], Meta(max_length=256)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Reference = Annotated[str, Meta(pattern=REFERENCE, max_length=256)]  # "module:name", beside the project file.


class BufferSpec(Message):
    by: Names | None = None  # None keys the buffers by the first target that is one class, if there is one.
    bins: dict[Label, tuple[float, ...]] = field(default_factory=dict)  # The boundaries for a field with no classes.
    capacity: Annotated[int, Meta(ge=10, le=10**8)] = 25_000  # Samples in each buffer.
    wait_s: Seconds = 120.0  # Training starts anyway when filling would take longer. A guess.
    memory_mb: Annotated[int, Meta(ge=1, le=2**24)] = 256  # For the buffers, and again for epochs over the dataset.


class TrainingSpec(Message):
    batch_size: Annotated[int, Meta(ge=2, le=2**16)] = 256
    learning_rate: Positive = 2e-3
    weight_decay: Annotated[float, Meta(ge=0, le=10)] | None = None  # None is 0.1 for AdamW, and 0 otherwise.
    optimizer: Annotated[str, Meta(max_length=256)] = "adamw"  # One of `OPTIMIZERS`, or a `Reference`.
    seed: Annotated[int, Meta(ge=0, lt=2**31)] | None = None  # None draws one at each start.
    width: Annotated[int, Meta(ge=4, le=8192)] = 256  # Of the default network's hidden layers.
    dropout: Fraction | None = None  # None is 0.3 where a class is predicted, and 0 otherwise.
    sparsity: Annotated[float, Meta(ge=0, le=100)] | None = None  # An L1 penalty. None is 0.5 with `memory` or lists.
    sequence_steps: Annotated[int, Meta(ge=2, le=2**14)] = 256  # With `memory`, longer episodes are cut for training.
    held_out: Annotated[float, Meta(gt=0, le=0.5)] = 0.08  # The share of episodes that is never trained on.
    distrust: bool = True  # Whether episodes that look false count for little.
    first_release_steps: Annotated[int, Meta(ge=1)] = 256  # Sooner if the data is used up.
    release_every_s: Seconds = 20.0  # The least time between candidates while training goes on.
    checkpoint_every_s: Seconds = 30.0

    @property
    def decay(self) -> float:
        """Only AdamW's weight decay is decoupled. The others add it to the gradient, which 0.1 would swamp."""
        return 0.1 * (self.optimizer == "adamw") if self.weight_decay is None else self.weight_decay


class DiffSpec(Message):
    kl_max: Positive = 0.002  # For class outputs.
    rms_max: Positive = 0.01  # For other outputs, as a share of their standard deviation.
    lossless: bool = False
    int8: bool = False


class PlaytestSpec(Message):
    games: Annotated[int, Meta(ge=2, le=10**6)] = 128  # The most that each version plays.
    seconds: Seconds = 300.0  # After this long, the games played so far decide.
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)] = 60.0  # For one game. A guess.


class ReinforcementSpec(Message):
    kl_weight: Weight = 0.05  # What a nat from the clone costs, in standard deviations of the advantage.
    entropy_weight: Weight | None = (
        None  # In the same unit. None is 0 with a clone, and else higher if rewards are rare.
    )
    actor_processes: Annotated[int, Meta(ge=1, le=256)] = 1
    practice_samples: Annotated[int, Meta(ge=1)] | None = None  # After this many, the actors stop. None is never.


class ModelSpec(Message):
    task: Label | None = None  # A key of `TASKS`.
    stream: Label = ""
    inputs: Names = ()
    target: Label | Names = ()  # Fields of the stream; for `prediction`, of its outcome.
    mask: Label | dict[Label, Label] | None = None  # The field that says which classes are legal; or one by target.
    points_at: Label | dict[Label, Label] | None = None  # The list whose items the target picks; or one by target.
    images: Names | None = None  # The inputs that are images. None goes by their shapes and dtypes.
    reward: Label | None = None  # For `reward` and `reinforcement`: an outcome field, or a field of each sample.
    discount: Annotated[float, Meta(ge=0, le=1)] = 0.99  # For a reward in each sample.
    temperature: Positive = 0.5  # An advantage of this many standard deviations of returns weighs e times as much.
    bots: bool | None = None  # Whether to learn from bots' play. None is yes for `reward` only.
    history: Annotated[int, Meta(ge=1, le=64)] = 1  # How many steps of each input the network sees.
    memory: bool = False  # Whether the network is recurrent, and so can remember any earlier step of the episode.
    previous_action: bool = False  # Whether each target of the step before is also an input.
    differences: Names = ()  # Inputs whose change since the last step is also given.
    features: Annotated[tuple[Reference, ...], Meta(max_length=32)] = ()
    network: Reference | None = None
    loss: Reference | None = None
    start_from: Annotated[str, Meta(min_length=1, max_length=256)] | None = None  # A model, or a file of weights.
    actors: Reference | None = None  # For `reinforcement`: practise(node, seed), with which the studio also plays.
    benchmark: Label | None = None  # A dataset version that judges candidates, and is never trained on.
    evaluate: Reference | None = None  # play(model, seed) -> a score. The gate then plays, in place of held-out data.
    split_by: Label | None = None  # A field or outcome. Episodes with an equal value of it are held out together.
    where: Annotated[str, Meta(max_length=4096)] | None = None  # SQL that picks the samples to learn from.
    opset: Annotated[int, Meta(ge=OPSET_MIN)] | None = None  # The newest ONNX opset that the game's runtime takes.
    generator: GeneratorSpec | None = None  # For `levels` and `characters`.
    weight: Label | None = None  # For `recommendation`: a field, such as hours, that says how much an item counts.
    repeats: bool = False  # For `recommendation`: whether to rank what the player has already played too.
    difficulty: DifficultySpec | None = None
    buffers: BufferSpec = field(default_factory=BufferSpec)
    training: TrainingSpec = field(default_factory=TrainingSpec)
    reinforcement: ReinforcementSpec = field(default_factory=ReinforcementSpec)
    diffs: DiffSpec = field(default_factory=DiffSpec)
    playtest: PlaytestSpec = field(default_factory=PlaytestSpec)
    rollout: RolloutSpec = field(default_factory=RolloutSpec)

    @property
    def task_entry(self) -> TaskEntry:
        """A model with no task, or with one that only a later version knows, is taken for a policy."""
        return TASKS.get(self.task or "", TaskEntry("", needs=(), is_policy=True))

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target

    @property
    def starting_model(self) -> str | None:
        """The model that `start_from` names. A file's name has a suffix, and a model's has no dot."""
        return self.start_from if self.start_from and MODEL_NAME.fullmatch(self.start_from) else None

    @property
    def window(self) -> int:
        """How many consecutive steps one prediction needs."""
        return max(self.history, 2 if self.differences else 1)

    @property
    def distrusts(self) -> bool:
        """Whether episodes that look false count for little. Only for actions: a surprising outcome is no lie."""
        return self.training.distrust and self.task_entry.is_policy

    @property
    def learns_from_bots(self) -> bool:
        return self.task_entry.learns_from_bots if self.bots is None else self.bots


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


def starting_models(name: str, models: Mapping[str, ModelSpec]) -> list[str]:
    """The model that this one starts from, the one that that starts from, and so on."""
    chain: list[str] = []
    while (source := models[name].starting_model or "") in models and source not in chain:
        chain.append(name := source)
    return chain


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


class _Listing(Message):
    generator: object = None
    stream: str = ""  # Only in the full section.


def model_sections(models: Mapping[str, ModelSpec]) -> dict[str, bytes]:
    """The charter's sections that hold `models`. A generator is marked as one by the keys that 0.2.0 requires of it."""
    names = {
        name: {"generator": {"judge": spec.generator.judge, "tiles": spec.generator.tiles or (".", "#")}}
        if spec.generator
        else {}
        for name, spec in models.items()
    }
    return {NAMES_SECTION: encode(names), FULL_SECTION: encode(models)}


def model_names(trust: Trust, *, generators_only: bool = False) -> list[str]:
    """The declared models, for a device. It works whatever version of Peerloom wrote the charter."""
    section = trust.charter.sections.get(NAMES_SECTION)
    listed = {} if section is None else decode(section, dict[str, _Listing])
    return [name for name, listing in listed.items() if listing.generator is not None or not generators_only]


def model_streams(trust: Trust) -> dict[str, str]:
    """The stream that each model plays, or "" if it names none. As `model_names`, it works on any charter."""
    sections = trust.charter.sections
    section = sections.get(FULL_SECTION, sections.get(NAMES_SECTION))
    return {name: each.stream for name, each in (decode(section, dict[str, _Listing]) if section else {}).items()}


def models_of(trust: Trust) -> dict[str, ModelSpec]:
    """Every model's settings, for the studio and its workers. It raises on a key that only a later version knows."""
    sections = trust.charter.sections
    section = sections.get(FULL_SECTION, sections.get(NAMES_SECTION))
    return {} if section is None else decode(section, dict[str, ModelSpec])


def trained_model(trust: Trust, name: str | None) -> tuple[str, ModelSpec]:
    """The model of this name that has a task, or with no name the only one. Only the trainer trains a generator."""
    models = {each: spec for each, spec in models_of(trust).items() if spec.task}
    if name in models and models[name].generator:
        raise UsageError(f"{name!r} is a generator, which this command cannot train")
    models = {each: spec for each, spec in models.items() if not spec.generator}
    if name is None and len(models) != 1:
        raise UsageError(f"name a model to train with --model; {suggest('', models)}")
    name = next(iter(models)) if name is None else name
    if name not in models:
        raise UsageError(f"the project trains no model {name!r}; {suggest(name, models)}")
    return name, models[name]


def class_count(field: Field) -> int | None:
    """How many classes a field has. A bool has two."""
    return 2 if field.dtype == "bool" else field.classes


def previous_name(target: str) -> str:
    """With `previous_action`, the name of the input that holds a target's value at the step before."""
    return f"previous_{target}"


def input_fields(spec: ModelSpec, stream: Stream) -> list[Field]:
    return [_find("input", name, stream.fields, lists=True) for name in spec.inputs]


def target_fields(spec: ModelSpec, stream: Stream) -> list[Field]:
    fields = stream.outcome if spec.task_entry.target == "outcome" else stream.fields
    return [_find("target", name, fields) for name in spec.targets]


def mask_fields(spec: ModelSpec, stream: Stream) -> dict[str, Field]:
    """The mask of each target that has one. A mask that is given with no target belongs to the one that it fits."""
    if not spec.mask:
        return {}
    targets = tuple(target_fields(spec, stream))
    if isinstance(spec.mask, dict):
        pairs = [
            (_find("masked target", key, targets), _find("mask", spec.mask[key], stream.fields, lists=True))
            for key in spec.mask
        ]
    else:
        mask = _find("mask", spec.mask, stream.fields, lists=True)
        pairs = [(target, mask) for target in targets if len(targets) == 1 or mask.padded_shape in _mask_shapes(target)]
        if len(pairs) != 1:
            raise UsageError(f'the mask fits {len(pairs)} of the targets; write mask = {{ TARGET = "{mask.name}" }}')
    for target, mask in pairs:
        if not (shapes := _mask_shapes(target)):
            raise UsageError(f"the target {target.name!r} has no classes, so it can have no mask")
        if mask.padded_shape not in shapes or "float" in mask.dtype or mask in targets:
            raise UsageError(
                f"the mask of {target.name!r} must be another field, of bools with shape {list(shapes[0])}, "
                f"and {mask.name!r} is {mask.dtype} with shape {list(mask.padded_shape)}"
            )
    return {target.name: mask for target, mask in pairs}


def _mask_shapes(target: Field) -> list[tuple[int, ...]]:
    """A flag for each class, of each element or of all alike. For bools, a flag for each that may be true."""
    if target.dtype == "bool":
        return [target.shape, (*target.shape, 2)]
    return [(*target.shape, target.classes), (target.classes,)] if target.classes else []


def pointed_lists(spec: ModelSpec, stream: Stream) -> dict[str, list[Field]]:
    """For each target that may pick an item, the list that `points_at` names, or else those that its classes fit."""
    lists = tuple(each for each in input_fields(spec, stream) if each.max_items)
    targets, named = tuple(target_fields(spec, stream)), spec.points_at
    pointed = {}
    for target in targets if named is None and spec.task_entry.is_policy and not spec.network else ():
        extras = {each: (target.classes or 0) - each.padded_shape[0] for each in lists}
        if fitting := [each for each, extra in extras.items() if 0 <= extra <= EXTRA_CLASSES_MAX]:
            pointed[target.name] = fitting
    if isinstance(named, str) and len(targets) != 1:
        raise UsageError(f'there are {len(targets)} targets; write points_at = {{ TARGET = "{named}" }}')
    for key, name in ({targets[0].name: named} if isinstance(named, str) else named or {}).items():
        target, items = _find("pointing target", key, targets), _find("input list", name, lists, lists=True)
        if spec.network:
            raise UsageError("points_at is for the default network; your own gives a logit for each place itself")
        if (target.classes or 0) < items.padded_shape[0]:
            raise UsageError(f"to point at {name!r}, the target {key!r} needs classes = {items.max_items} or more")
        pointed[key] = [items]
    return pointed


def key_fields(spec: ModelSpec, stream: Stream) -> list[Field]:
    """The fields whose classes or bins pick a sample's buffer."""
    targets = target_fields(spec, stream)
    if spec.buffers.by is None and not spec.buffers.bins:
        pointing = pointed_lists(spec, stream)  # A place in a list is no kind of move, so there is nothing to balance.
        targets = [each for each in targets if each.name not in pointing]
        return [each for each in targets if not each.shape and 0 < (class_count(each) or 0) <= BUFFERS_MAX][:1]
    return [_find("buffer key", name, (*targets, *stream.fields)) for name in spec.buffers.by or spec.buffers.bins]


def key_count(spec: ModelSpec, field: Field) -> int:
    bins = spec.buffers.bins.get(field.name)
    return class_count(field) or 0 if bins is None else len(bins) + 1


def _find(role: str, name: str, fields: tuple[Field, ...], *, scalar: bool = False, lists: bool = False) -> Field:
    found = next((each for each in fields if each.name == name), None)
    if found is None:
        raise UsageError(
            f"the {role} {name!r} is not one of: {', '.join(each.name for each in fields) or '(none declared)'}"
        )
    if not found.dtype.startswith(("bool", "int", "uint", "float")):
        raise UsageError(f"the {role} {name!r} is {found.dtype}, and a model needs numbers")
    if found.max_items and not lists:
        raise UsageError(f"the {role} {name!r} is a list, which only an input or a mask can be")
    if scalar and found.shape:
        raise UsageError(f"the {role} {name!r} must be one number, and has shape {list(found.shape)}")
    return found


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
        _find("rollout metric, an outcome field,", spec.rollout.metric, stream.outcome, scalar=True)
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
        _find("feedback, an outcome field,", name, stream.outcome, scalar=True)
    if spec.task == "characters":
        generator.check_slots([stream.field(name) for name in spec.targets])
    else:
        generator.check_grid(target_fields(spec, stream))
    generator.check_inputs(stream, [_find("input", name, stream.fields) for name in spec.inputs])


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
        fields.append(_find("weight", spec.weight, stream.fields))
    if spec.task == "difficulty":
        rules = spec.difficulty or DifficultySpec()
        fields.append(_find("field of difficulty.result,", rules.result, stream.fields))
        rules.check(fields[0], fields[-1], _find("field of difficulty.propensity,", rules.propensity, stream.fields))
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
        if len((image := _find("image", name, tuple(inputs), lists=True)).shape) < 2 or image.max_items:
            raise UsageError(f"the image {name!r} needs a fixed shape of two axes or more, and is {image.describe()}")
    if spec.reward is not None:
        _find("reward", spec.reward, (*stream.outcome, *stream.fields), scalar=True)
    if (optimizer := spec.training.optimizer) not in OPTIMIZERS and not re.search(REFERENCE, optimizer):
        raise UsageError(f'the optimizer {optimizer!r} is not "module:name"; {suggest(optimizer, OPTIMIZERS)}')
    _check_memory(spec)
    for name in spec.differences:
        if class_count(_find("difference", name, tuple(inputs))):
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
        _find("binned buffer key", name, tuple(keys))
        if not bins or not all(map(math.isfinite, bins)) or any(later <= earlier for earlier, later in pairwise(bins)):
            raise UsageError(f"buffers.bins.{name} must be a list of rising numbers")
    for key in keys:
        _find("buffer key", key.name, (key,), scalar=True)
        if not key_count(spec, key):
            raise UsageError(f"the buffer key {key.name!r} has no classes, so it needs buffers.bins.{key.name} = [...]")
    if (count := math.prod(key_count(spec, key) for key in keys)) > BUFFERS_MAX:
        raise UsageError(f"buffers.by makes {count} buffers, and the limit is {BUFFERS_MAX}")
