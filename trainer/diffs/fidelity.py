"""The gate: how far the outputs of what nodes will hold may lie from those of the trainer's own weights.

Class outputs are judged by mean KL divergence, other floats by RMS error as a share of their standard deviation, and
integers by the share of samples that differ. An integer that is just the likeliest class of a class output is covered
by that. State that the model carries from step to step counts through the outputs that it later changes.
"""

import copy
import dataclasses
import os
from dataclasses import dataclass
from typing import Literal

import numpy as np

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Session, Version
from peerloom.node.models.version import MODES, Array, Arrays
from peerloom.trainer.diffs.runs import carried_state, play

_GLANCE = 8  # One part in this many of the samples is enough to refuse a version that is far outside the gate.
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
class FidelityResult:
    errors: dict[str, float]  # By output, in the gate's units.
    load: float  # The worst mean loss plus three standard errors, where 1 is the gate.


class FidelityCheck:
    """Compares versions with a target, on one set of inputs."""

    def __init__(self, target: Version, inputs: Arrays, gate: Fidelity) -> None:
        self.gate = gate
        self._target = target
        self._session = _session(target)
        self.inputs = inputs
        self.carried = carried_state(target.signature, inputs)
        self._expected = play(self._session, inputs, self.carried)
        self.kinds = _kinds(self._expected)
        self.deviations = {
            name: _deviations(self._expected[name]) for name, kind in self.kinds.items() if kind == "values"
        }

    def on(self, inputs: Arrays) -> "FidelityCheck":
        """The same measures on other inputs. The target runs on them only when a verdict is wanted."""
        judge = copy.copy(self)
        judge.inputs, judge._expected = inputs, {}
        return judge

    def verdict(self, version: Version) -> FidelityResult:
        return self._verdict(play(_session(version), self.inputs, self.carried))

    def verdict_on(self, tensors: Arrays) -> FidelityResult:
        """On the target with some of its tensors replaced."""
        return self.verdict(dataclasses.replace(self._target, tensors={**self._target.tensors, **tensors}))

    def passed(self, version: Version) -> FidelityResult | None:
        """The verdict, if it is inside the gate. No loss is negative, so the first samples alone may rule that out."""
        session = _session(version)
        if not self.carried:
            first = {name: column[: len(column) // _GLANCE + 1] for name, column in self.inputs.items()}
            if self._verdict(play(session, first, {}), errors_added=0).load > _GLANCE:
                return None
        verdict = self._verdict(play(session, self.inputs, self.carried))
        return verdict if verdict.load <= 1 else None

    def _verdict(self, outputs: Arrays, errors_added: int = 3) -> FidelityResult:
        self._expected = self._expected or play(self._session, self.inputs, self.carried)
        errors, load = {}, 0.0
        for name, kind in self.kinds.items():
            losses = self._losses(name, outputs[name])
            power = 2 if kind == "values" else 1
            errors[name] = float(losses.mean()) ** (1 / power)
            upper = float(losses.mean()) + errors_added * _standard_error(losses)
            load = max(load, upper / self.gate.limit(kind) ** power)
        return FidelityResult(errors, load)

    def _losses(self, name: str, found: Array) -> Array:
        """One for each sample."""
        kind, expected = self.kinds[name], self._expected[name][: len(found)].astype(np.float64)
        with np.errstate(all="ignore"):
            if kind == "flags":
                expected, found = np.stack([expected, 1 - expected], -1), np.stack([found, 1 - found], -1)
            if kind in ("classes", "flags"):
                # The last two terms of the loss sum to nothing, but for rounding, which they cancel.
                ratios = (expected + _TINY) / (found + np.float64(_TINY))
                losses = (expected * np.log(ratios) - expected + found).sum(-1)
            elif kind == "values":
                same = (found == expected) | np.isnan(expected)
                losses = np.where(same, 0, ((found - expected) / self.deviations[name]) ** 2)
            else:
                losses = (found != expected).astype(np.float64)
        losses = np.nan_to_num(losses, nan=1e30, posinf=1e30).clip(0, 1e30)
        return losses.reshape(len(losses), -1).mean(axis=1)  # type: ignore[no-any-return]


def _standard_error(losses: Array) -> float:
    """Neighbouring samples are alike, so it is that of the means of a hundred runs of them."""
    runs = np.array([run.mean() for run in np.array_split(losses, min(len(losses), 100))])
    return float(runs.std() / np.sqrt(len(runs)))


def _session(version: Version) -> Session:
    """With the threads that the process allows its other arithmetic."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return Session(version, int(allowed) if allowed.isdecimal() else min(os.cpu_count() or 1, 8))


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
    # A mixture's action leaps from mode to mode at a tie, and the mixture's parameters say all that there is of it.
    drawn = {name.removeprefix(MODES).rpartition("_")[0] for name in outputs if name.startswith(MODES)}
    return {name: kind for name, kind in kinds.items() if name not in drawn}


def _deviations(values: Array) -> Array:
    """The standard deviation of each of an output's values, so that a small one is not lost beside a large one."""
    masked = np.ma.masked_invalid(values.astype(np.float64))
    std = masked.std(axis=0).filled(0) if values.ndim > 1 else np.asarray(np.ma.filled(masked.std(), 0))
    # One that hardly varies, such as an idle unit of carried state, must not set the precision of all the others.
    return np.maximum(std, max(0.1 * float(np.sqrt(np.mean(std**2))), _TINY))  # type: ignore[no-any-return]
