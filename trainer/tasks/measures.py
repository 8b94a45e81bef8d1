"""How good a model's answers are, sample by sample. Higher is better, and the first measure decides.

No measure depends on a model's own statistics, so any two versions can be compared on the same rows.
"""

from collections.abc import Mapping

import numpy as np

from peerloom.datavault.schema import Field
from peerloom.node.models.version import MODES
from peerloom.node.releases.model_fields import class_count
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.data.examples import EPISODE, RETURN, Array, Examples
from peerloom.trainer.tasks.suspicion import guess_loss

WINSOR = 0.15  # This share at each end is left out of the statistics, so false samples cannot set the scale.
LARGEST = 1e15  # Its square fits a float32.
CLIP_DEVIATIONS = 10.0  # `clipped_explained` brings numbers this near to their centre, so that no false one decides.
PROBABILITY_MIN = 1e-6
WEIGHT_MAX = 20.0
WEIGHTED = "weighted_"  # Before the name of a measure that is weighted by return.
JOINT = "joint_log_likelihood"
MODE_WEIGHTS = f"{MODES}probabilities"  # The output that holds the weights of a mixture's components.
NEAR = 0.005  # In robust standard deviations. A number's likelihood is the probability of drawing one this near.
FEW_RETURNS = 128  # With this many independent returns, their differences in an episode count by half. A guess.


def plain_moments(values: Array) -> tuple[Array, Array]:
    """The mean and standard deviation of each column. A constant one has exactly 0."""
    values = values.clip(-LARGEST, LARGEST)
    scale = np.where(np.ptp(values, axis=0) > 0, values.std(0, dtype=np.float64), 0)
    return values.mean(0, dtype=np.float64), scale


def robust_moments(values: Array) -> tuple[Array, Array]:
    """As `plain_moments`, but a few wild rows change little."""
    ordered, cut = np.sort(values, axis=0), int(WINSOR * len(values))
    central = ordered.clip(ordered[cut], ordered[-1 - cut])
    mean, scale = plain_moments(central)
    # A column that is mostly one value has no central variation. A typical small departure from it sets the scale.
    gaps = np.sort(np.abs(ordered.clip(-LARGEST, LARGEST) - mean), axis=0)
    departures = (ordered != central).sum(0)
    small = gaps[len(gaps) - np.maximum(departures * 3 // 4, 1), np.arange(gaps.shape[1])]
    return mean, np.where(scale > 0, 1.3 * scale, np.where(departures, small / 2, 0))  # 1.3 undoes the clip.


def probabilities_name(spec: ModelSpec, target: str) -> str:
    return "probabilities" if len(spec.targets) == 1 else f"{target}_probabilities"


def return_weights(standard_returns: Array, temperature: float) -> Array:
    return np.exp((standard_returns / temperature).clip(-10, np.log(WEIGHT_MAX)))  # type: ignore[no-any-return]


def weighted_by_return(spec: ModelSpec, measures: Mapping[str, Array], rows: Array) -> dict[str, Array]:
    """The measures with more say for samples that went well. The weights are of the rows, and of no model's critic.

    Nearby samples share their later rewards, so few returns within an episode are independent, and the highest are
    mostly luck. Each is therefore shrunk toward its episode's mean, the more so the fewer they are.
    """
    returns = rows[RETURN].astype(np.float64)
    _, index, counts = np.unique(rows[EPISODE], return_inverse=True, return_counts=True)
    usual, independent = (np.bincount(index, returns) / counts)[index], len(rows) * (1 - spec.discount)
    shrunk = usual + (returns - usual) * independent / (independent + FEW_RETURNS)
    mean, scale = robust_moments(returns[:, None])
    weights = return_weights((shrunk - mean) / (scale[0] or 1), spec.temperature)
    return {WEIGHTED + name: values * weights / weights.mean() for name, values in measures.items()}


def measure(examples: Examples, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
    """Every measure that these outputs allow, which is none for a model of something else."""
    joint = _joint_log_likelihood(examples, outputs, rows)
    measures = _marginal_measures(examples, outputs, rows)
    return measures if joint is None else {JOINT: joint} | measures


def _marginal_measures(examples: Examples, outputs: Mapping[str, Array], rows: Array) -> dict[str, Array]:
    by_target = {}
    for field in examples.targets:
        truth, answer, classes = rows[field.name], outputs.get(field.name), class_count(field)
        answer = answer.reshape(truth.shape) if answer is not None and answer.size == truth.size else None
        if classes:
            probabilities = outputs.get(probabilities_name(examples.spec, field.name))
            by_target[field.name] = _class_measures(truth, classes, answer, probabilities)
        elif answer is not None:
            if (centres := _components(outputs, field, "centres")) is not None:  # R² is of the mean, not of a mode.
                answer = (centres.clip(*_bounds(field)) * outputs[MODE_WEIGHTS][..., None]).sum(1)
            by_target[field.name] = {
                "clipped_explained": _explained(truth, answer, clip=True),
                "explained": _explained(truth, answer, clip=False),
            }
    if len(examples.targets) == 1:
        return next(iter(by_target.values()), {})
    measures = {f"{target}_{name}": value for target, found in by_target.items() for name, value in found.items()}
    firsts = [
        f"{field.name}_{'log_likelihood' if class_count(field) else 'clipped_explained'}" for field in examples.targets
    ]
    if set(firsts) <= set(measures):
        return {"combined": np.sum([measures[name] for name in firsts], 0)} | measures
    return measures


def _bounds(field: Field) -> tuple[float, float]:
    return -np.inf if field.min is None else field.min, np.inf if field.max is None else field.max


def _components(outputs: Mapping[str, Array], field: Field, kind: str) -> Array | None:
    """One kind of a mixture's parameters for this field, as (rows, components, values), if the outputs have it."""
    weights, values = outputs.get(MODE_WEIGHTS), outputs.get(f"{MODES}{field.name}_{kind}")
    classes = class_count(field)
    if weights is None or values is None or values.shape != (*weights.shape, *field.shape, *[classes] * bool(classes)):
        return None
    return values.reshape(*weights.shape, -1)


def _joint_log_likelihood(examples: Examples, outputs: Mapping[str, Array], rows: Array) -> Array | None:
    """Of all the targets together, under the mixture that a model draws from. None if it is no mixture of these."""
    if MODE_WEIGHTS not in outputs:
        return None
    logs = np.log(np.fmax(outputs[MODE_WEIGHTS], 1e-30), dtype=np.float64)
    for field in examples.targets:
        truth = rows[field.name].reshape(len(rows), 1, -1)
        if classes := class_count(field):
            if (table := _components(outputs, field, "probabilities")) is None:
                return None
            given = np.take_along_axis(table, truth.astype(np.int64) + classes * np.arange(truth.shape[2]), 2)
        else:
            centres, scales = (_components(outputs, field, kind) for kind in ("centres", "scales"))
            if centres is None or scales is None:
                return None
            truth, (low, high), spread = truth.astype(np.float64), _bounds(field), robust_moments(truth[:, 0])[1]
            reach = NEAR * np.where(spread > 0, spread, 1)
            edges = np.where(truth <= low, -np.inf, truth - reach), np.where(truth >= high, np.inf, truth + reach)
            below, up_to = (np.tanh((edge - centres) / scales / 2) / 2 for edge in edges)  # The logistic CDF, less ½.
            given = up_to - below
        logs += np.log(np.fmax(given, PROBABILITY_MIN)).sum(2)
    return np.logaddexp.reduce(logs, axis=1)  # type: ignore[no-any-return]


def guess_score(examples: Examples, rows: Array) -> Array:
    """The first measure of a model that ignores its inputs."""
    total = np.zeros(len(rows))
    for field in examples.targets:
        truth = rows[field.name]
        total += -guess_loss(truth) if class_count(field) else _explained(truth, None, clip=True)
    return total


def _explained(truth: Array, answer: Array | None, *, clip: bool) -> Array:
    """Values whose mean is R², averaged over the columns that vary. If none does, it is minus the squared error.

    With no answer, the mean is given.
    """
    flat = truth.reshape(len(truth), -1).astype(np.float64).clip(-LARGEST, LARGEST)
    low, high = np.array([[-LARGEST], [LARGEST]])
    if clip:
        centre, scale = robust_moments(flat)
        reach = np.where(scale > 0, CLIP_DEVIATIONS * scale, LARGEST)
        low, high = centre - reach, centre + reach
    flat = flat.clip(low, high)
    mean, scale = plain_moments(flat)
    given = mean if answer is None else np.nan_to_num(answer.reshape(flat.shape).astype(np.float64), nan=LARGEST)
    errors, varies = np.square(given.clip(low, high) - flat), scale > 0
    if not varies.any():
        return -errors.mean(1)  # type: ignore[no-any-return]
    return 1 - (errors[:, varies] / scale[varies] ** 2).mean(1)  # type: ignore[no-any-return]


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
