"""Chooses how a version travels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from peerloom.node.models import Version
from peerloom.node.models.checks import check_weights
from peerloom.node.models.updates.payload import encode_update
from peerloom.trainer.diffs.fidelity import Fidelity


@dataclass(frozen=True)
class Diff:
    payload: bytes = field(repr=False)
    version: Version  # What nodes will hold.
    is_snapshot: bool
    fidelity: dict[str, float] = field(default_factory=dict)  # Each output's measured error. Empty when lossless.


def make_diff(
    base: Version | None,
    target: Version,
    samples: Mapping[str, Any] | None = None,
    gate: Fidelity = Fidelity(),  # noqa: B008
    *,
    int8: bool = False,
) -> Diff:
    check_weights(target.tensors)
    if base and base.layout != target.layout:
        base = None
    return Diff(encode_update(base, target), target, base is None)
