"""The gate: how far the outputs of what nodes will hold may lie from those of the trainer's own weights.

Class outputs are judged by mean KL divergence, other floats by RMS error as a share of their spread, and integers by
the share of samples that differ. An integer that is just the likeliest class of a class output is covered by that.
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from peerloom.netflow.errors import UsageError
from peerloom.node.models import Session, Version
from peerloom.node.models.version import Array, Arrays

_ROLLED_CALLS = 8  # Calls over which carried state, and its error, build up before the outputs are compared.
_CHUNK_VALUES = 2**19  # Input values in one run, which bounds the memory of a convolution's activations.
_TINY = 1e-12

Kind = Literal["classes", "flags", "values", "labels"]


@dataclass(frozen=True)
class Fidelity:
    kl_max: float = 0.002
    rms_max: float = 0.01  # Also the share of samples on which an integer output may differ.

    def __post_init__(self) -> None:
        if not (self.kl_max > 0 and self.rms_max > 0):
            raise UsageError("kl_max and rms_max must be above 0; give no samples for a lossless diff")

    def limit(self, kind: Kind) -> float:
        return self.kl_max if kind in ("classes", "flags") else self.rms_max


@dataclass(frozen=True)
class Verdict:
    errors: dict[str, float]  # By output, in the gate's units.
    load: float  # The worst mean loss plus three standard errors, where 1 is the gate.


class Judge:
    """Compares versions with a target, on one set of inputs."""

    def __init__(self, target: Version, inputs: Arrays, gate: Fidelity) -> None:
        self.gate = gate
        self._target = target
        self._first_inputs = inputs
        self.inputs, self._expected = _play(target, inputs)
        self.kinds = _kinds(self._expected)
        self.spreads = {name: _spread(self._expected[name]) for name, kind in self.kinds.items() if kind == "values"}

    def verdict(self, version: Version) -> Verdict:
        outputs = _play(version, self._first_inputs)[1]
        errors, load = {}, 0.0
        for name, kind in self.kinds.items():
            losses = self._losses(name, outputs[name])
            power = 2 if kind == "values" else 1
            errors[name] = float(losses.mean()) ** (1 / power)
            load = max(load, _upper_mean(losses) / self.gate.limit(kind) ** power)
        return Verdict(errors, load)

    def verdict_on(self, tensors: Arrays) -> Verdict:
        """On the target with some of its tensors replaced."""
        return self.verdict(dataclasses.replace(self._target, tensors={**self._target.tensors, **tensors}))

    def _losses(self, name: str, found: Array) -> Array:
        """One for each sample."""
        kind, expected = self.kinds[name], self._expected[name].astype(np.float64)
        with np.errstate(all="ignore"):
            if kind == "flags":
                expected, found = np.stack([expected, 1 - expected], -1), np.stack([found, 1 - found], -1)
            if kind in ("classes", "flags"):
                # The last two terms sum to nothing, but for rounding, which they cancel.
                losses = (expected * np.log((expected + _TINY) / (found + np.float64(_TINY))) - expected + found).sum(
                    -1
                )
            elif kind == "values":
                same = (found == expected) | np.isnan(expected)
                losses = np.where(same, 0, ((found - expected) / self.spreads[name]) ** 2)
            else:
                losses = (found != expected).astype(np.float64)
        losses = np.nan_to_num(losses, nan=1e30, posinf=1e30).clip(0, 1e30)
        return losses.reshape(len(losses), -1).mean(axis=1)  # type: ignore[no-any-return]


def chunks(inputs: Arrays, rows_max: int = 512) -> list[dict[str, Array]]:
    count = len(next(iter(inputs.values())))
    rows = min(max(_CHUNK_VALUES * count // max(sum(column.size for column in inputs.values()), 1), 1), rows_max)
    return [{name: column[at : at + rows] for name, column in inputs.items()} for at in range(0, count, rows)]


def _upper_mean(losses: Array) -> float:
    """Neighbouring samples are alike, so the standard error is that of the means of a hundred runs of them."""
    runs = np.array([run.mean() for run in np.array_split(losses, min(len(losses), 100))])
    return float(losses.mean() + 3 * runs.std() / np.sqrt(len(runs)))


def _play(version: Version, inputs: Arrays) -> tuple[Arrays, dict[str, Array]]:
    """The outputs, and the inputs that gave them. With carried state, each sample is followed by the next few."""
    session, state = Session(version), version.signature.state
    for call in range(_ROLLED_CALLS if state else 1):
        parts = [session.run_feed(chunk) for chunk in chunks(inputs)]
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if state and call < _ROLLED_CALLS - 1:
            inputs = {n: outputs[state[n]] if n in state else np.roll(column, -1, 0) for n, column in inputs.items()}
    return inputs, outputs


def _kinds(outputs: Arrays) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    for name, values in outputs.items():
        if values.dtype.kind != "f" or not values.size:
            continue
        kinds[name] = "values"
        if (name == "probabilities" or name.endswith("_probabilities")) and values.min() >= 0 and values.max() <= 1.001:
            kinds[name] = "classes" if values.ndim > 1 and np.allclose(values.sum(-1), 1, atol=0.01) else "flags"
    likeliest = [outputs[name].argmax(-1) for name, kind in kinds.items() if kind == "classes"]
    likeliest += [outputs[name] > 0.5 for name, kind in kinds.items() if kind == "flags"]
    for name, values in outputs.items():
        # Rounding can tie two probabilities whose logits differ.
        covered = any(best.shape == values.shape and (best == values).mean() > 0.98 for best in likeliest if best.size)
        if values.dtype.kind != "f" and values.size and not covered:
            kinds[name] = "labels"
    return kinds


def _spread(values: Array) -> Array:
    """The standard deviation of each of an output's values, so that a small one is not lost beside a large one."""
    masked = np.ma.masked_invalid(values.astype(np.float64))
    spread = masked.std(axis=0).filled(0) if values.ndim > 1 else np.asarray(np.ma.filled(masked.std(), 0))
    # One that hardly varies, such as an idle unit of carried state, must not set the precision of all the others.
    return np.maximum(spread, max(0.1 * float(np.sqrt(np.mean(spread**2))), _TINY))  # type: ignore[no-any-return]
