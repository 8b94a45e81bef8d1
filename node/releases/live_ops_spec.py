"""What the project file may say of the tasks `recommendation`, `segments` and `difficulty`."""

import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from peerloom.datavault.schema import Field
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Label, Message

SETTINGS_MAX = 256
SUMMARY_VALUES_MAX = 1024  # Of the numbers that summarize an episode for `segments`.
# The graph's own inputs and outputs, which no field that it reads can be named after.
_PORTS = {
    "recommendation": ("offered", "items", "scores"),
    "segments": ("segment", "confidence", "offered"),
    "difficulty": ("choice", "propensity", "win_chance", "win_chances", "offered"),
}


class DifficultySpec(Message):
    result: Label = "won"  # The field that says whether the player won the round.
    goal: Annotated[float, Meta(gt=0, lt=1)] = 0.65  # The chance of a win to aim for.
    settings: Annotated[tuple[int | float, ...], Meta(max_length=SETTINGS_MAX)] = ()  # Easiest first.
    step: Annotated[int, Meta(ge=1)] | None = None  # The most places in `settings` that one round may move.
    explore: Annotated[float, Meta(ge=0, le=0.5)] = 0.1  # The share of choices drawn among the best and its neighbours.
    propensity: Label = "propensity"  # The field that records the chance of each choice.

    def settings_of(self, target: Field) -> Sequence[int | float]:
        """By default, the target's classes in rising order."""
        return self.settings or range(target.classes or 0)

    def step_of(self, target: Field) -> int:
        return self.step or math.ceil(len(self.settings_of(target)) / 10)

    def check(self, target: Field, result: Field, propensity: Field) -> None:
        if result.dtype != "bool":
            raise UsageError(f"the result {result.name!r} must be a bool: whether the player won the round")
        if "float" not in propensity.dtype or propensity.shape or propensity.max_items or propensity == target:
            raise UsageError(f"the propensity {propensity.name!r} must be a field of its own, with one float")
        settings = self.settings_of(target)
        if not 2 <= len(settings) <= SETTINGS_MAX or len(set(settings)) != len(settings):
            raise UsageError(
                f"difficulty.settings must list 2 to {SETTINGS_MAX} different values of {target.name!r}, easiest first"
            )
        low = 0 if target.classes else -math.inf if target.min is None else target.min
        high = target.classes - 1 if target.classes else math.inf if target.max is None else target.max
        for value in settings:
            if not (math.isfinite(value) and low <= value <= high) or ("float" not in target.dtype and value % 1):
                raise UsageError(f"the field {target.name!r} cannot hold the setting {value}")


def summary_width(field: Field) -> int:
    """A class has a share for each value, a bool one share, and a number a mean and a standard deviation."""
    return math.prod(field.shape) * (field.classes or (1 if field.dtype == "bool" else 2))


def check_read_fields(task: str, fields: Sequence[Field]) -> None:
    """`fields` are the inputs of the task's graph, with the target first."""
    names = [field.name for field in fields]
    for field in fields:
        if names.count(field.name) > 1:
            raise UsageError(f"the field {field.name!r} is named twice")
        if field.name in _PORTS[task]:
            raise UsageError(f"the {task} task uses the name {field.name!r} itself; rename the field")
        if field.max_items or (field.shape and task != "segments"):
            kind = "no lists" if task == "segments" else "one number for each sample"
            raise UsageError(f"the {task} task reads {kind}, so it cannot read {field.name!r}")
    if task == "recommendation" and "int" not in fields[0].dtype:
        raise UsageError(f"the target {names[0]!r} is {fields[0].dtype}, and an item is a whole number")
    if task == "segments" and (width := sum(map(summary_width, fields))) > SUMMARY_VALUES_MAX:
        raise UsageError(f"the inputs make {width:,} numbers for each episode, and the limit is {SUMMARY_VALUES_MAX:,}")
