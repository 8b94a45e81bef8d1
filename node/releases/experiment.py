"""How a release states an experiment, and the plain values that games read.

An experiment over a model's versions is part of that model's release. All values, with their experiments, share the
one release that is named `VALUES_RELEASE`. Games of 0.2.0 take that for a model which has no version.
"""

from typing import Annotated, Literal

from msgspec import Meta

from peerloom.netflow.base.wire import Bytes16, Label, Message
from peerloom.node.releases.spec import Percent

VALUES_RELEASE = "peerloom-values"
VALUES_MAX = 128
VALUE_BYTES_MAX = 1000  # As JSON.
ARMS_MAX = 8
GUARDRAILS_MAX = 8
GAME_DEFAULT = "null"  # In place of a value: the game uses its own.

Choice = Annotated[str, Meta(max_length=VALUE_BYTES_MAX)]  # A version's hash, or a value as JSON.
Amount = Annotated[float, Meta(ge=0, le=1e100)]  # In a metric's units.


class Arm(Message):
    """One group of players, and what it gets."""

    choice: Choice
    percent: Percent


class OutcomeMetric(Message):
    name: Label  # A scalar outcome field.
    direction: Literal["higher", "lower"] = "higher"  # Which way is better.
    tolerance: Amount = 0.0  # For a guardrail: the loss that is acceptable.


class Experiment(Message):
    """Devices read `id` and `arms`. The rest is signed too, so that nobody picks the test after seeing the results."""

    id: Bytes16
    arms: Annotated[tuple[Arm, ...], Meta(min_length=2, max_length=ARMS_MAX)]  # The first is the control.
    started: float
    stream: Label
    metric: OutcomeMetric
    guardrails: Annotated[tuple[OutcomeMetric, ...], Meta(max_length=GUARDRAILS_MAX)] = ()
    alpha: Annotated[float, Meta(ge=1e-9, lt=0.5)] = 0.05
    effect: Amount | None = None  # The smallest gain that matters. None is a tenth of the metric's standard deviation.


class ReleasedValue(Message):
    name: Label
    json: Choice = GAME_DEFAULT  # For the devices that are in no arm.
    experiment: Experiment | None = None
