"""Undoes what balanced batches would do to a model's probabilities.

Balancing on inputs needs nothing. For a class target, log(share in the batch / share in play) is added to its logits
in training only (Menon and others, "Long-tail learning via logit adjustment", 2021), so rare classes keep their
full weight. In any other case, as with `memory`, each sample is weighted by how many were thinned in its place.
"""

from dataclasses import dataclass, field

import numpy as np

from peerloom.node.releases.model_fields import class_count
from peerloom.trainer.data.examples import KEY, Array, Examples

ABSENT = -40.0  # The offset of a class that cannot be in the batch.


@dataclass(frozen=True)
class TrainingBatch:
    """One batch, and how to correct for the way it was drawn."""

    rows: Array
    offsets: dict[str, Array] = field(default_factory=dict)  # Added to a target's logits.
    weights: Array | None = None  # For each target that has no offsets.

    def split(self, count: int) -> list["TrainingBatch"]:
        """Rows are dealt in turn, so each part keeps the balance of the whole."""
        return [self.take(slice(first, None, count)) for first in range(count)]

    def take(self, part: slice | Array) -> "TrainingBatch":
        offsets = {name: each[part] for name, each in self.offsets.items()}
        return TrainingBatch(self.rows[part], offsets, None if self.weights is None else self.weights[part])


def balanced_batch(examples: Examples, rows: Array, arrived: Array, kept: Array) -> TrainingBatch:
    """`arrived` and `kept` count each key's samples, before and after thinning."""
    spec, keys = examples.spec, rows[KEY]
    hidden = [axis for axis, key in enumerate(examples.keys) if key.name not in spec.inputs]
    if not hidden and spec.targets and not spec.memory:  # With no target, the inputs' own distribution is learned.
        return TrainingBatch(rows)
    weights = (arrived[keys] + 1) / (kept[keys] + 1) * (kept.sum() + 1) / (arrived.sum() + 1)
    key = examples.keys[hidden[0]] if len(hidden) == 1 else None
    if key is None or key not in examples.targets or key.name in spec.buffers.bins or spec.loss or spec.memory:
        return TrainingBatch(rows, {}, weights.astype(np.float32))
    drawn = np.bincount(keys, minlength=len(arrived))
    with np.errstate(divide="ignore", invalid="ignore"):
        table = np.log(drawn / len(rows) * arrived.sum() / arrived).clip(ABSENT, -ABSENT)
    table[arrived == 0] = 0  # No one plays it, and the model must learn so.
    stride = int(np.prod(examples.key_shape[hidden[0] + 1 :]))
    others = keys - rows[key.name].astype(np.int64) * stride
    offsets = table[others[:, None] + np.arange(class_count(key) or 0) * stride]
    return TrainingBatch(rows, {key.name: offsets.astype(np.float32)}, weights.astype(np.float32))
