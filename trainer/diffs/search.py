"""Finds the highest price of a bit, and so the smallest diff, whose measured error is inside the gate."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from peerloom.node.models import Version
from peerloom.node.models.updates.deltas import add_delta, matrix_shape
from peerloom.node.models.updates.exact import same_bits
from peerloom.node.models.updates.payload import Change
from peerloom.node.models.version import Array
from peerloom.trainer.diffs.codecs import TensorCoder
from peerloom.trainer.diffs.fidelity import Judge, Verdict
from peerloom.trainer.diffs.sensitivity import measure

log = logging.getLogger(__name__)

_CLOSE_LOAD, _AIMED_LOAD = 0.85, 0.93  # Between the first and the gate, another try would save under a tenth.
_TRIES, _TRIES_MAX = 4, 8  # The second holds while no try has passed.
_FIRST_COST = 0.35  # Measured: real coders err about three times as much as water-filling says.
_SLOPE = 0.7  # Measured: the load grows about as this power of the price.
_EXACT_BITS = 28  # For each float32 that is sent exactly.


@dataclass(frozen=True)
class Trial:
    version: Version
    changes: dict[str, Change]
    bits: float
    verdict: Verdict


def search(base: Version, target: Version, fitted: Judge, checked: Judge) -> Trial | None:
    """Codecs learn from `fitted` alone. `checked` only says how far each try is from the gate."""
    differences = {}
    for name, new in target.tensors.items():
        if new.dtype.kind == "f" and not same_bits(base.tensors[name], new):
            with np.errstate(all="ignore"):
                difference = np.subtract(new, base.tensors[name], dtype=np.result_type(new, np.float32))
            if 1e-15 < np.abs(difference).max() < 1e15:  # Others are masks, or would overflow float32 when squared.
                differences[name] = np.reshape(difference, matrix_shape(new.shape)).astype(np.float32, copy=False)
    if not differences:
        return None
    try:
        with np.errstate(all="ignore"):
            sensitivities = measure(target, differences, fitted)
            coders = {name: TensorCoder(difference, sensitivities[name]) for name, difference in differences.items()}
            return _best_trial(base, target, coders, checked)
    except (ArithmeticError, ValueError, torch.linalg.LinAlgError) as error:  # type: ignore[attr-defined]
        log.warning("this model's numbers are beyond the lossy codecs, so its diff is lossless: %r", error)
        return None


def _best_trial(base: Version, target: Version, coders: Mapping[str, TensorCoder], checked: Judge) -> Trial | None:
    price, best = _first_price(coders), None
    passed, failed = 0.0, math.inf  # The prices nearest the gate, on each side.
    for attempt in range(1, _TRIES_MAX + 1):
        trial = _try(base, target, coders, price, checked)
        load = trial.verdict.load
        if load <= 1 and (best is None or trial.bits < best.bits):
            best = trial
        if best and (best.verdict.load >= _CLOSE_LOAD or attempt >= _TRIES):
            break
        passed, failed = (price, failed) if load <= 1 else (passed, price)
        price *= min(max((_AIMED_LOAD / max(load, 1e-9)) ** (1 / _SLOPE), 0.02), 20)
        if not passed < price < failed:
            price = math.sqrt(passed * failed)
        elif best is None and attempt >= 2:
            price *= 0.8 ** (attempt - 1)  # The load falls more slowly than was thought, or by fits.
    return best


def _try(base: Version, target: Version, coders: Mapping[str, TensorCoder], price: float, judge: Judge) -> Trial:
    tensors, changes, bits = dict(target.tensors), {}, 0.0
    for name, coder in coders.items():
        option = coder.best(price)
        old = base.tensors[name]
        new = add_delta(old, *option.change) if option.change else old
        exact_bits = _EXACT_BITS * old.nbytes / 4
        if option.total(price) >= 2 * math.log(2) * price * exact_bits or _strays(new, target.tensors[name]):
            bits += exact_bits
            continue
        tensors[name] = new
        bits += option.bits
        if option.change:
            changes[name] = option.change
    version = dataclasses.replace(target, tensors=tensors)
    return Trial(version, changes, bits, judge.verdict(version))


def _strays(new: Array, wanted: Array) -> bool:
    """A tensor that is positive throughout may be a variance or a divisor, which must not come near zero."""
    return not np.isfinite(new).all() or bool(wanted.min() > 0 and (new < wanted / 2).any())


def _first_price(coders: Mapping[str, TensorCoder]) -> float:
    """Reverse water-filling: each coordinate leaves an error of the price, or its whole cost if that is less."""
    costs = np.concatenate([coder.spectrum.costs for coder in coders.values()], axis=None)
    stride = len(costs) // 2**16 * 2 + 1
    costs = np.sort(costs[::stride].astype(np.float64))
    totals = stride * (np.cumsum(costs) + costs * np.arange(len(costs))[::-1])
    return max(float(costs[min(int(np.searchsorted(totals, _FIRST_COST)), len(costs) - 1)]), 1e-12)
