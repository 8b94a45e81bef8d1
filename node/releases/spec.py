"""The `[models.NAME.rollout]` table of a project file."""

from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta

from peerloom.netflow.base.wire import Label, Message

Percent = Annotated[float, Meta(gt=0, le=100)]


class RolloutSpec(Message):
    """With no metric there is nothing to judge in play, so what passes the offline gate goes to everyone."""

    metric: Label | None = None  # A scalar outcome field of the model's stream.
    direction: Literal["higher", "lower"] = "higher"  # Which way is better.
    stages: Annotated[tuple[Percent, ...], Meta(min_length=1, max_length=8)] = (5.0, 25.0, 50.0, 100.0)
    # The loss that a stage must rule out to end early, in the metric's units.
    # None is a tenth of its standard deviation.
    tolerance: Annotated[float, Meta(ge=0, le=1e300)] | None = None
    alpha: Annotated[float, Meta(ge=1e-9, lt=0.5)] = 0.05  # The chance that any interval of one rollout is wrong.
    stage_seconds: Annotated[float, Meta(gt=0, le=1e9)] = 6 * 3600.0  # When a stage that cannot decide ends. A guess.
    # A model that has learned from erased samples is replaced by one trained afresh within this time.
    erase_within_days: Annotated[float, Meta(gt=0, le=1e6)] = 30.0

    def __post_init__(self) -> None:
        if self.stages[-1] != 100 or any(later <= earlier for earlier, later in pairwise(self.stages)):
            raise ValueError("stages are percentages of players that rise and end at 100, such as [5, 25, 100]")
