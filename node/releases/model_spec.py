"""The `[models.NAME]` tables of a project file: what each model reads, predicts and learns from.

A model with no `task` is not trained by Peerloom. Its table only sets how published versions are released.

A charter holds them twice. Devices read the section `models`, which has little more than the names and must stay as
version 0.2.0 can read it. Only the studio and its workers read `models/full`, so a new task or key breaks no game.
"""

import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, field

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Label, Message, decode, encode
from peerloom.netflow.charter import Trust
from peerloom.node.models.generators.spec import GeneratorSpec
from peerloom.node.releases.live_ops_spec import DifficultySpec
from peerloom.node.releases.spec import RolloutSpec
from peerloom.node.releases.task_table import TASKS, TaskEntry

NAMES_SECTION, FULL_SECTION = "models", "models/full"
MODELS_MAX = 64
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


def starting_models(name: str, models: Mapping[str, ModelSpec]) -> list[str]:
    """The model that this one starts from, the one that that starts from, and so on."""
    chain: list[str] = []
    while (source := models[name].starting_model or "") in models and source not in chain:
        chain.append(name := source)
    return chain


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
