"""How good a model's answers are, sample by sample. Higher is better, and the first measure decides.

No measure depends on a model's own statistics, so any two versions can be compared on the same rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerloom.node.model_spec import ModelSpec, class_count
from peerloom.trainer.tasks.examples import RETURN, Examples
from peerloom.trainer.tasks.suspicion import guess_loss

Array = NDArray[Any]

WINSOR = 0.15  # This share at each end is left out of the statistics, so false samples cannot set the scale.
LARGEST = 1e15  # Its square fits a float32.
ERROR_MAX = 25.0  # In variances. No one sample counts for more,
PROBABILITY_MIN = 1e-6  # or for less.
WEIGHT_MAX = 20.0


def plain_moments(values: Array) -> tuple[Array, Array]:
    """The mean and spread of each column. The spread of a constant one is 0."""
    values = values.clip(-LARGEST, LARGEST)
    spread = np.where(np.ptp(values, axis=0) > 0, values.std(0, dtype=np.float64), 0)
    return values.mean(0, dtype=np.float64), spread


def robust_moments(values: Array) -> tuple[Array, Array]:
    """As `plain_moments`, but a few wild rows change little."""
    ordered, cut = np.sort(values, axis=0), int(WINSOR * len(values))
    central = ordered.clip(ordered[cut], ordered[-1 - cut])
    mean, spread = plain_moments(central)
    # A column that is mostly one value has no central spread. A typical small departure from it sets the scale.
    gaps = np.sort(np.abs(ordered.clip(-LARGEST, LARGEST) - mean), axis=0)
    departures = (ordered != central).sum(0)
    small = gaps[len(gaps) - np.maximum(departures * 3 // 4, 1), np.arange(gaps.shape[1])]
    return mean, np.where(spread > 0, 1.3 * spread, np.where(departures, small / 2, 0))  # 1.3 undoes the clip.


def probabilities_name(spec: ModelSpec, target: str) -> str:
    return "probabilities" if len(spec.targets) == 1 else f"{target}_probabilities"


def return_weights(standard_returns: Array, temperature: float) -> Array:
    return np.exp((standard_returns / temperature).clip(-10, np.log(WEIGHT_MAX)))  # type: ignore[no-any-return]


def sample_weights(spec: ModelSpec, rows: Array) -> Array:
    if spec.task != "reward":
        return np.ones(len(rows))
    mean, spread = robust_moments(rows[RETURN][:, None])
    return return_weights((rows[RETURN] - mean) / (spread[0] or 1), spec.temperature)


def measure(examples: Examples, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
    """Every measure that these outputs allow, which is none for a model of something else."""
    if examples.spec.task == "anomaly":
        error = outputs.get("error")
        return {} if error is None or error.size != len(rows) else {"reconstruction": -_bounded(error.ravel())}
    by_target = {}
    for field in examples.targets:
        truth, answer, classes = rows[field.name], outputs.get(field.name), class_count(field)
        answer = answer.reshape(truth.shape) if answer is not None and answer.size == truth.size else None
        if classes:
            probabilities = outputs.get(probabilities_name(examples.spec, field.name))
            by_target[field.name] = _class_measures(truth, classes, answer, probabilities)
        elif answer is not None:
            by_target[field.name] = {"explained": _explained(truth, answer)}
    if len(examples.targets) == 1:
        return next(iter(by_target.values()), {})
    measures = {f"{target}_{name}": value for target, found in by_target.items() for name, value in found.items()}
    firsts = [f"{field.name}_{'log_likelihood' if class_count(field) else 'explained'}" for field in examples.targets]
    return (
        {"combined": np.sum([measures[name] for name in firsts], 0)} | measures
        if set(firsts) <= set(measures)
        else measures
    )


def guess_score(examples: Examples, rows: Array) -> Array:
    """The first measure of a model that ignores its inputs."""
    total = np.zeros(len(rows))
    for field in examples.targets:
        truth = rows[field.name]
        total += -guess_loss(truth) if class_count(field) else _explained(truth, None)
    return total


def _explained(truth: Array, answer: Array | None) -> Array:
    flat = truth.reshape(len(truth), -1).astype(np.float64).clip(-LARGEST, LARGEST)
    mean, spread = robust_moments(flat)
    error = ((mean if answer is None else answer.reshape(flat.shape)) - flat) / np.where(spread > 0, spread, 1)
    return 1 - _bounded(np.square(error)).mean(1)  # type: ignore[no-any-return]


def _bounded(errors: Array) -> Array:
    return np.fmin(errors, ERROR_MAX)  # NaN is as bad as can be.


def _class_measures(truth: Array, classes: int, answer: Array | None, probabilities: Array | None) -> dict[str, Array]:
    measures = {}
    flat = truth.reshape(len(truth), -1).astype(np.int64)
    if probabilities is not None and probabilities.size == flat.size * classes:
        table = np.fmax(probabilities.reshape(*flat.shape, classes).astype(np.float64), 0).clip(max=1)
        given = np.take_along_axis(table, flat[..., None], -1)[..., 0] / np.maximum(table.sum(-1), 1)
        measures["log_likelihood"] = np.log(np.maximum(given, PROBABILITY_MIN)).mean(1)
        answer = table.argmax(-1) if answer is None else answer
    if answer is not None:
        measures["accuracy"] = (answer.reshape(flat.shape) == flat).mean(1)
    return measures
