"""Arranges samples so that a model with carried state sees them as a game would give them: one after another.

The samples are cut into runs of consecutive steps, and many runs go through the model side by side. State that the
samples record, such as the previous action, is taken from them at every step. State that they leave at zero, such as a
recurrent layer's, starts each run at zero and is carried by the model. With no such state, every run is one step long.
"""

from collections.abc import Mapping

import numpy as np

from peerloom.node.models import Session
from peerloom.node.models.version import Array, Arrays, Signature

RUN_STEPS = 32  # Over which carried state, and its error, build up.
_CHUNK_VALUES = 2**19  # Input values in one chunk, which bounds the memory of a convolution's activations.

Chunk = list[dict[str, Array]]  # For each step, the inputs of several runs.


def carried_state(signature: Signature, inputs: Arrays) -> dict[str, str]:
    """The part of `signature.episode_state` that these samples do not record."""
    return {name: source for name, source in signature.episode_state.items() if not inputs[name].any()}


def chunks(inputs: Arrays, carried: Mapping[str, str], runs_max: int = 512) -> list[Chunk]:
    """Samples after the last whole run are left out."""
    count = len(next(iter(inputs.values())))
    steps = min(RUN_STEPS, count) if carried else 1
    runs = min(max(_CHUNK_VALUES * count // max(sum(column.size for column in inputs.values()), 1), 1), runs_max)
    end = count // steps * steps
    return [
        [
            {name: column[at + step : min(at + runs * steps, end) : steps] for name, column in inputs.items()}
            for step in range(steps)
        ]
        for at in range(0, end, runs * steps)
    ]


def play(session: Session, inputs: Arrays, carried: Mapping[str, str]) -> Arrays:
    """The outputs for each sample, in the samples' order, without those that are only carried to the next step."""
    found: dict[str, list[Array]] = {name: [] for name in session.output_names if name not in carried.values()}
    for chunk in chunks(inputs, carried):
        steps: list[Arrays] = []
        for feed in chunk:
            state = {name: steps[-1][source] for name, source in carried.items()} if steps else {}
            steps.append(session.run_feed(feed | state))
        for name, parts in found.items():
            stacked = np.stack([outputs[name] for outputs in steps], 1)
            parts.append(stacked.reshape(len(stacked) * len(steps), *stacked.shape[2:]))
    return {name: np.concatenate(parts) for name, parts in found.items()}
