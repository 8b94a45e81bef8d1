"""What `act` adds to a call: a temperature and a seed, and draws for versions whose graphs make none.

Peerloom's own policies draw in their graphs. A version from elsewhere is drawn from here, if it gives `probabilities`
or `logits`, or the same with an action's name in front, such as `move_logits`.
"""

import inspect
import math
import operator
import random
from collections.abc import Callable, Container, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.version import SEED, TEMPERATURE, Array, Port, Signature, Version

KEYWORDS = frozenset(("temperature", "seed", TEMPERATURE, SEED))
TEMPERATURE_MAX = 1e6
SEEDS = 2**31
_ROW_STRIDE = 715_827_883  # Between the seeds of a batch's rows, so that batches with seeds 0 and 1 share none.
_KINDS = ("probabilities", "logits")


class Head(NamedTuple):
    """An action that can be drawn from another output."""

    action: Port
    source: str


def setting(inputs: Mapping[str, Any], name: str, taken: Container[str]) -> Any:
    """Where the model has an input of the same name, the setting is written with an underscore."""
    return inputs.get(name, None if name[1:] in taken else inputs.get(name[1:]))


def temperature_of(inputs: Mapping[str, Any], taken: Container[str]) -> float:
    value = setting(inputs, TEMPERATURE, taken)
    if value is None:
        return 1.0
    if not (isinstance(value, Real) and 0 <= float(value) <= TEMPERATURE_MAX):
        raise UsageError(f"temperature must be a number from 0 to {TEMPERATURE_MAX:,.0f}, not {value!r:.60}")
    return float(value)


def seed_of(inputs: Mapping[str, Any], taken: Container[str], rng: random.Random) -> int:
    value = setting(inputs, SEED, taken)
    return rng.getrandbits(31) if value is None else folded(value)


def seeds_of(inputs: Mapping[str, Any], taken: Container[str], rng: random.Random, count: int) -> Array:
    """For a batch, from one seed or from one for each sample."""
    value = setting(inputs, SEED, taken)
    if not np.ndim(value):
        return ((seed_of(inputs, taken, rng) + _ROW_STRIDE * np.arange(count)) % SEEDS).astype(np.int32)
    if len(value) != count:
        raise UsageError(f"there are {len(value)} seeds for {count} samples")
    return np.array([folded(each) for each in value], np.int32)


def folded(seed: Any) -> int:
    """Every bit of a longer seed counts."""
    try:
        return operator.index(seed) % (SEEDS - 1)
    except TypeError:
        raise UsageError(f"seed must be a whole number, not {seed!r:.60}") from None


def call_fallback(fallback: Callable[..., Any], /, **inputs: Any) -> Any:
    """It gets the temperature and the seed only if it takes them."""
    if not KEYWORDS.isdisjoint(inputs):
        parameters = inspect.signature(fallback).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            inputs = {name: value for name, value in inputs.items() if name in parameters or name not in KEYWORDS}
    return fallback(**inputs)


def heads_of(signature: Signature) -> list[Head]:
    """With no output for the action itself, the answer gains one, called `action` or by the name in front."""
    outputs, heads = {port.name: port for port in signature.game_outputs}, dict[str, Head]()
    for kind in _KINDS:
        for port in outputs.values():
            name, _, end = port.name.rpartition("_")
            if end != kind or "float" not in port.dtype or not port.shape or port.shape[-1] in (0, 1):
                continue
            shape = port.shape[:-1]
            fitting = [p for p in outputs.values() if "float" not in p.dtype and p.shape in (shape, (*shape, 1))]
            name = name or (fitting[0].name if len(fitting) == 1 else "action")
            action = outputs.get(name, Port(name, "int64", shape))
            if name not in outputs or action in fitting:
                heads.setdefault(name, Head(action, port.name))
    return list(heads.values())


def has_random_operators(version: Version) -> bool:
    return any(word in version.graph for word in (b"Random", b"Multinomial", b"Bernoulli"))


def draw_from(heads: list[Head], outputs: Mapping[str, Array], temperature: float, seeds: Array) -> dict[str, Array]:
    """The actions for a batch of outputs. Heads are independent, and a row's draws depend on its seed alone."""
    drawn, used = {}, 0
    for action, source in heads:
        logits = outputs[source].astype(np.float64)
        if source.endswith("probabilities"):
            with np.errstate(divide="ignore"):
                logits = np.log(logits.clip(min=0))
        size = math.prod(logits.shape[1:])
        noise = _gumbel(seeds, np.arange(used, used := used + size, dtype=np.uint64)).reshape(logits.shape)
        chosen = (logits + temperature * noise).argmax(-1).astype(action.dtype)
        drawn[action.name] = chosen if chosen.ndim > len(action.shape) else chosen[..., None]
    return drawn


def _gumbel(seeds: Array, places: Array) -> Array:
    """By SplitMix64, a value for each seed and place."""
    mixed = ((seeds.astype(np.uint64)[:, None] << np.uint64(32)) + places) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return -np.log(-np.log(((mixed >> np.uint64(12)) + 0.5) / 2**52))  # type: ignore[no-any-return]
