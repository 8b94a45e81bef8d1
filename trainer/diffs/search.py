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
from peerloom.node.models.version import Array, Arrays
from peerloom.trainer.diffs.algebra import Map, dot
from peerloom.trainer.diffs.codecs import Option, TensorCoder
from peerloom.trainer.diffs.fidelity import FidelityCheck, FidelityResult
from peerloom.trainer.diffs.sensitivity import measure

log = logging.getLogger(__name__)

_CLOSE_LOAD, _AIMED_LOAD = 0.7, 0.86  # Between the first and the gate, another try would save about a tenth.
_TRIES, _TRIES_MAX = 4, 8  # The second holds while no try has passed.
_FIRST_COST = 0.35  # Measured: real coders err about three times as much as water-filling says.
_SLOPE = 0.9  # Measured: the load grows about as this power of the price.
_HINT_MAX = 30.0  # One odd release must not put the next search out of reach of its price.
_EXACT_BITS = 28  # For each float32 that is sent exactly.


@dataclass(frozen=True)
class SearchPoint:
    version: Version
    changes: dict[str, Change]
    bits: float
    verdict: FidelityResult
    hint: float  # The factor on the first price that would have hit the aim.


def search(
    base: Version, target: Version, fitted: Arrays, checked: FidelityCheck, hint: float, each: Map
) -> SearchPoint | None:
    """Codecs learn from `fitted` alone. `checked` only says how far each try is from the gate."""
    differences = {}
    for name, new in target.tensors.items():
        if new.dtype.kind == "f" and not same_bits(base.tensors[name], new):
            difference = np.subtract(new, base.tensors[name], dtype=np.result_type(new, np.float32))
            if 1e-15 < np.abs(difference).max() < 1e15:  # Others are masks, or would overflow float32 when squared.
                differences[name] = np.reshape(difference, matrix_shape(new.shape)).astype(np.float32, copy=False)
    if not differences:
        return None
    try:
        sensitivities = measure(target, differences, checked.on(fitted), each)
        names = sorted(differences, key=lambda name: -differences[name].size)  # No long task starts last.
        coders = each(lambda name: TensorCoder(differences[name], sensitivities[name]), names)
        return _best_trial(base, target, dict(zip(names, coders, strict=True)), checked, hint, each)
    except (ArithmeticError, ValueError, torch.linalg.LinAlgError) as error:  # type: ignore[attr-defined]
        log.warning("this model's numbers are beyond the lossy codecs, so its diff is lossless: %r", error)
        return None


def _best_trial(
    base: Version, target: Version, coders: Mapping[str, TensorCoder], checked: FidelityCheck, hint: float, each: Map
) -> SearchPoint | None:
    guess, best = _first_price(coders), None
    price = guess * hint
    passed, failed = 0.0, math.inf  # The prices nearest the gate, on each side.
    for attempt in range(1, _TRIES_MAX + 1):
        version, changes, bits = _coded(base, target, coders, price, each)
        verdict = checked.verdict(version)
        aimed = price * min(max((_AIMED_LOAD / max(verdict.load, 1e-9)) ** (1 / _SLOPE), 0.02), 20)
        if verdict.load <= 1 and (best is None or bits < best.bits):
            best = SearchPoint(version, changes, bits, verdict, min(max(aimed / guess, 1 / _HINT_MAX), _HINT_MAX))
        if best and (best.verdict.load >= _CLOSE_LOAD or attempt >= _TRIES):
            break
        passed, failed = (price, failed) if verdict.load <= 1 else (passed, price)
        price = aimed
        if not passed < price < failed:
            price = math.sqrt(passed * failed)
        elif best is None and attempt >= 2:
            price *= 0.8 ** (attempt - 1)  # The load falls more slowly than was thought, or by fits.
    return best


def _coded(
    base: Version, target: Version, coders: Mapping[str, TensorCoder], price: float, each: Map
) -> tuple[Version, dict[str, Change], float]:
    def code(name: str) -> tuple[Array, Option]:
        option, old, wanted = coders[name].best(price), base.tensors[name], target.tensors[name]
        new = add_delta(old, *option.change, dot) if option.change else old
        exact = Option(None, _EXACT_BITS * old.nbytes / 4, 0)
        return (wanted, exact) if option.total(price) >= exact.total(price) or _strays(new, wanted) else (new, option)

    coded = dict(zip(coders, each(code, coders), strict=True))
    tensors = {**target.tensors, **{name: tensor for name, (tensor, _) in coded.items()}}
    changes = {name: option.change for name, (_, option) in coded.items() if option.change}
    bits = sum(option.bits for _, option in coded.values())
    return dataclasses.replace(target, tensors=tensors), changes, bits


def _strays(new: Array, wanted: Array) -> bool:
    """A tensor that is positive throughout may be a variance or a divisor, which must not come near zero."""
    return not np.isfinite(new).all() or bool(wanted.min() > 0 and (new < wanted / 2).any())


def _first_price(coders: Mapping[str, TensorCoder]) -> float:
    """Reverse water-filling: each coordinate leaves an error of the price, or its whole cost if that is less."""
    stride = sum(len(coder.costs) for coder in coders.values()) // 2**16 * 2 + 1
    costs = np.sort(np.concatenate([coder.costs[::stride] for coder in coders.values()], dtype=np.float64))
    totals = stride * (np.cumsum(costs) + costs * np.arange(len(costs))[::-1])
    return max(float(costs[min(int(np.searchsorted(totals, _FIRST_COST)), len(costs) - 1)]), 1e-12)
