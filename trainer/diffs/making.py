"""Chooses how a version travels: as a snapshot, as a lossless diff, or as the smallest diff found inside the gate.

A diff is taken against what nodes hold, so what one leaves out the next can send, and errors do not add up.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from peerloom.node.models import Version
from peerloom.node.models.checks import check_weights, with_probes
from peerloom.node.models.drift import finite_rows
from peerloom.node.models.inputs import convert_columns
from peerloom.node.models.updates.payload import apply_update, encode_update
from peerloom.node.models.version import Arrays
from peerloom.trainer.diffs.fidelity import Fidelity, FidelityCheck
from peerloom.trainer.diffs.int8 import int8_variant

SAMPLES_MIN = 100  # With fewer, a mean over the checked part says too little, and the diff is lossless.
SAMPLES_MAX = 6000
_FITTED_SHARE = 0.6  # The other samples check the result, and the codec never sees them.
_DEFAULT_GATE = Fidelity()


@dataclass(frozen=True)
class Diff:
    payload: bytes = field(repr=False)
    version: Version  # What nodes will hold. It is the base itself where that is already inside the gate.
    is_snapshot: bool
    fidelity: dict[str, float] = field(default_factory=dict)  # Each output's measured error. Empty when lossless.
    hint: float = 1.0  # Where the search for this model's next diff should start.


def make_diff(
    base: Version | None,
    target: Version,
    samples: Mapping[str, Any] | None = None,
    gate: Fidelity = _DEFAULT_GATE,
    *,
    int8: bool = False,
    hint: float = 1.0,
) -> Diff:
    """`samples` are held-out inputs in the order of play, a few thousand at best. Without them the diff is lossless.

    With `int8`, as many layers as the gate allows run on 8-bit weights, and those weights travel exactly.
    `hint` is that of the last diff, and usually saves all tries but one.
    """
    check_weights(target.tensors)
    inputs = _usable(target, samples) if samples else None
    if inputs is None:
        return _lossless(base, target)
    if int8 and (variant := int8_variant(target, FidelityCheck(target, inputs, gate))):
        return dataclasses.replace(_lossless(base, with_probes(variant[0])[0]), fidelity=variant[1].errors)
    if base is None or base.layout != target.layout or base.hash == target.hash:
        return _lossless(base, target)

    split = int(len(next(iter(inputs.values()))) * _FITTED_SHARE)
    fitted, checked = ({name: column[rows] for name, column in inputs.items()} for rows in np.s_[:split, split:])
    judge = FidelityCheck(target, checked, gate)
    if set(judge.kinds.values()) <= {"labels"}:  # Nothing shows how close a changed answer came.
        return _lossless(base, target)
    if verdict := judge.passed(base):
        return Diff(encode_update(base, base), base, False, verdict.errors, hint)

    from peerloom.trainer.diffs.algebra import dot, side_by_side  # Imports torch.
    from peerloom.trainer.diffs.search import search

    with side_by_side() as each:
        if (found := search(base, target, fitted, judge, hint, each)) is None:
            return _lossless(base, target)
        version = with_probes(found.version)[0]
        payload = encode_update(base, version, found.changes)
        rebuilt = apply_update(base, payload, dot)  # Proves that nodes can.
    diff = Diff(payload, rebuilt, False, found.verdict.errors, found.hint)
    if 8 * len(diff.payload) < target.size_bytes:
        return diff
    return min(_lossless(base, target), diff, key=lambda option: len(option.payload))


def _lossless(base: Version | None, target: Version) -> Diff:
    if base and base.layout != target.layout:
        base = None
    return Diff(encode_update(base, target), target, base is None)


def _usable(target: Version, samples: Mapping[str, Any]) -> Arrays | None:
    inputs = convert_columns(target.signature, samples)
    rows = np.flatnonzero(np.logical_and.reduce([finite_rows(column) for column in inputs.values()]))
    if len(rows) < SAMPLES_MIN:
        return None
    rows = rows[:SAMPLES_MAX] if target.signature.episode_state else rows[:: -(-len(rows) // SAMPLES_MAX)]
    return {name: column[rows] for name, column in inputs.items()}
