"""Where levels and characters differ. A result's *content* is a level's rows, or a character's record."""

import dataclasses
import io
from typing import Any

import numpy as np

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.drawing import as_picture
from peerloom.node.models.generators.results import Character, Level
from peerloom.node.models.generators.sampling import GROUND, HIDDEN, OPEN, Array
from peerloom.node.models.generators.slots import grid_of_record, record_of
from peerloom.node.releases.model_spec import ModelSpec

Result = Level | Character
Content = list[str] | dict[str, str | int]


def grid_of(made: Result) -> Array:
    return made.grid if isinstance(made, Level) else grid_of_record(made.legend.slots, made.record)


def picture_of(made: Result) -> bytes | None:
    """A PNG file. Characters have none if the project has no pictures of parts."""
    if isinstance(made, Character):
        return None if made.sprite is None else made.png()
    as_picture(made).save(picture := io.BytesIO(), "PNG")
    return picture.getvalue()


def targets_of(made: Result, spec: ModelSpec) -> dict[str, Any]:
    """The values of the stream's fields that the generator makes."""
    return {spec.targets[0]: made.grid.tolist()} if isinstance(made, Level) else made.record


def with_content(made: Result, content: Any) -> Result:
    legend = made.legend
    cells = grid_of_record(legend.slots, content) if legend.slots else legend.start(content)
    if (cells == HIDDEN).any():
        raise UsageError("only a whole level or character can be opened; then mark the parts to fill")
    if isinstance(made, Character):
        return dataclasses.replace(made, record=record_of(legend.slots, cells))
    grid = np.where(cells == OPEN, GROUND, cells).astype(np.uint8)
    return dataclasses.replace(made, grid=grid, rows=tuple(legend.rows(grid)))
