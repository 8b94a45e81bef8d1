"""Opens the checkpoints of version 0.2.0, whose networks gave each target by itself and each number as a point."""

from collections.abc import Mapping

import numpy as np

from peerloom.trainer.data.examples import Array
from peerloom.trainer.tasks.schedules import Progress


def with_heads(saved: Mapping[str, Array], fresh: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
    """Every weight is kept. Where the model is now a mixture, what that adds begins afresh, and is trained at once."""
    if "live.scales.0.mean" not in saved:
        return dict(saved)
    arrays = dict(saved)
    added = {}
    for name, new in fresh.items():
        if ".heads.scales." in name and (old_name := name.replace(".heads.", ".", 1)) in arrays:
            arrays[name] = arrays.pop(old_name)
        elif (old := arrays.get(name)) is None:
            added[name] = new
        elif new.ndim and old.shape[1:] == new.shape[1:] and len(old) < len(new):  # The last layer has more outputs.
            added[name] = np.concatenate([old, new[len(old) :]])
    if not any(".heads." in name for name in added):
        return arrays
    progress.epoch_samples = 0
    return {name: array for name, array in arrays.items() if not name.startswith("adam")} | added
