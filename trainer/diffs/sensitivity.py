"""Estimates what an error in each tensor costs at the outputs, from the graph and the samples alone.

The cost of an error E is taken to be trace(R E C Eᵀ), where 1 is the gate. For a layer that multiplies, C is the second
moment of its inputs and R that of the gradients at its outputs (K-FAC: Martens and Grosse, 2015). For any other tensor
both are diagonal. Where gradients cannot reach, their size is measured by moving the tensor and running the model.
"""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from peerloom.node.models import Version
from peerloom.node.models.updates.deltas import matrix_shape
from peerloom.node.models.version import Array, Arrays
from peerloom.trainer.diffs.algebra import Map
from peerloom.trainer.diffs.fidelity import FidelityCheck, chunks
from peerloom.trainer.diffs.gradients import TorchGraph, Use
from peerloom.trainer.diffs.metrics import Metric
from peerloom.trainer.diffs.operators import padded

log = logging.getLogger(__name__)

_CHUNKS = 8  # Each gives one draw of every tensor's gradient.
_SINGLE_SAMPLES_MAX = 1200  # For a graph that takes one sample at a time, which is slow.
_ROWS_MAX = 8192  # Kept for one layer, where each sample gives many: positions in an image, or tokens.


@dataclass(frozen=True)
class Sensitivity:
    rows: Metric
    columns: Metric

    def cost(self, error: Array) -> float:
        return float((self.columns.times(error) * self.rows.times(error.T).T).sum())


@dataclass
class _Evidence:
    squares: Array | float = 0.0  # Of the tensor's gradient, summed over samples. A layer has the other two.
    inputs: list[Array] = field(default_factory=list)
    gradients: list[Array] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        sides = (self.inputs, self.gradients) if self.inputs else ([self.squares],)
        return all(0 < sum(np.square(part).sum() for part in side) < np.inf for side in sides)


def measure(target: Version, changes: Arrays, judge: FidelityCheck, each: Map = map) -> dict[str, Sensitivity]:
    """For each changed tensor, seen as a matrix."""
    try:
        graph = TorchGraph(target, list(changes))
        evidence = _gather(graph, judge, target.signature.batched, each)
    except Exception as error:  # A graph from anywhere can fail in torch or ONNX Runtime with an error of any kind.
        log.debug("no gradients through this graph, so each tensor is moved instead: %r", error)
        evidence = {}
    sound = {name: seen for name, seen in evidence.items() if name not in graph.blocked and seen.is_sound}
    layers = [name for name, seen in sound.items() if seen.inputs]
    rows = [side for name in layers for side in (sound[name].gradients, sound[name].inputs)]
    sides = each(_metric, rows, itertools.cycle((True, False)))
    found = {}
    for name in layers:
        outputs, inputs = next(sides), next(sides)
        found[name] = Sensitivity(inputs, outputs) if graph.uses[name][0].transposed else Sensitivity(outputs, inputs)
    for name, change in changes.items():
        if name not in sound:
            found[name] = _by_moving(name, target.tensors[name], change, judge)
        elif name not in found:
            found[name] = _from_squares(sound[name].squares, change)
    return found


def _gather(graph: TorchGraph, judge: FidelityCheck, batched: bool, each: Map) -> dict[str, _Evidence]:
    played = judge.last_inputs()
    count = len(next(iter(played.values())))
    stride = 1 if batched else -(-count // _SINGLE_SAMPLES_MAX)
    samples = {name: column[::stride] for name, column in played.items()}
    count = -(-count // stride)
    uses = [(name, use) for name, found in graph.uses.items() for use in found]
    others = {name: leaf for name, leaf in graph.leaves.items() if name not in graph.uses}

    def probe(seed: int, chunk: Arrays) -> list[tuple[str, _Evidence]]:
        rng, rows_max = np.random.default_rng(seed), _ROWS_MAX * len(next(iter(chunk.values()))) // count + 1
        with torch.enable_grad():
            values = graph.run(chunk)
            objective = _random_projection(values, judge, rng) / count**0.5
            wanted = [*others.values(), *(values[use.output] for _, use in uses)]
            gradients = torch.autograd.grad(objective, wanted, allow_unused=True)
        found = [
            (name, _Evidence(np.square(g.numpy()))) for name, g in zip(others, gradients, strict=False) if g is not None
        ]
        for (name, use), gradient in zip(uses, gradients[len(others) :], strict=True):
            if gradient is not None:
                inputs, outputs = _layer_rows(use, values[use.input].detach(), gradient, rows_max, rng)
                found.append((name, _Evidence(0.0, [inputs], [outputs])))
        return found

    evidence: dict[str, _Evidence] = {}
    parts = chunks(samples, -(-count // _CHUNKS) if batched else 1)
    for name, seen in itertools.chain.from_iterable(each(probe, range(len(parts)), parts)):
        total = evidence.setdefault(name, _Evidence())
        total.squares += seen.squares
        total.inputs += seen.inputs
        total.gradients += seen.gradients
    return evidence


def _random_projection(values: Mapping[str, Tensor], judge: FidelityCheck, rng: np.random.Generator) -> Tensor:
    """A sum whose gradient has, as its covariance, the curvature of the gate's losses."""
    total = torch.zeros(())
    for name, kind in judge.kinds.items():
        if name not in values or kind == "labels":
            continue
        output = values[name]
        if kind == "flags":
            output = torch.stack([output, 1 - output], -1)
        if kind == "values":
            terms = output.nan_to_num(0, 0, 0) / torch.tensor(judge.deviations[name] * judge.gate.rms_max).float()
            places = output[0].numel()
        else:
            terms = (2 * output.clamp(min=1e-12) / judge.gate.kl_max).sqrt()
            places = output[0].numel() // output.shape[-1]
        signs = torch.from_numpy(rng.choice(np.array([-1, 1], np.float32), tuple(terms.shape)))
        total = total + (terms * signs).sum() / places**0.5
    return total


def _layer_rows(use: Use, x: Tensor, gradient: Tensor, rows_max: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Matching rows of a layer's inputs and of its output's gradients, at some of the places where it is applied."""
    if use.operator == "Conv":
        x, kernel = padded(use.attributes, x), use.attributes["kernel_shape"]
        strides, dilations = (use.attributes.get(key, [1] * len(kernel)) for key in ("strides", "dilations"))
        for axis, (length, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
            x = x.unfold(2 + axis, dilation * (length - 1) + 1, stride)[..., ::dilation]
        x, gradient = x.movedim(1, 1 + len(kernel)), gradient.movedim(1, -1)
    # Most of the cost lies in the few places with large gradients, so those are kept more often, at a lower weight.
    sizes = gradient.square().sum(-1).numpy().ravel().astype(np.float64)
    chances = np.minimum(sizes * rows_max / (sizes.sum() + 1e-300) + 0.1 * rows_max / len(sizes), 1)
    kept = np.flatnonzero(rng.random(len(sizes)) < chances) if len(sizes) > rows_max else np.arange(len(sizes))
    weights = (chances[kept] ** -0.5 if len(sizes) > rows_max else np.ones(len(kept))).astype(np.float32)
    places = np.unravel_index(kept, gradient.shape[:-1])
    return x.numpy()[places].reshape(len(kept), -1), gradient.numpy()[places] * weights[:, None]


def _metric(parts: list[Array], summed: bool) -> Metric:
    """Costs add up over the rows of gradients, and are a mean over those of inputs."""
    rows = np.concatenate(parts)
    return Metric.of_rows(rows * np.float32(len(rows) ** 0.5) if summed else rows)


def _from_squares(squares: Array | float, change: Array) -> Sensitivity:
    matrix = np.reshape(squares, change.shape)
    return Sensitivity(Metric.diagonal(matrix.mean(axis=1) / matrix.mean()), Metric.diagonal(matrix.mean(axis=0)))


def _by_moving(name: str, tensor: Array, change: Array, judge: FidelityCheck) -> Sensitivity:
    """Move the tensor by noise about as large as a coder leaves, and take the same cost for every weight."""
    noise = 0.25 * change * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), change.shape)
    moved = (tensor + noise.reshape(tensor.shape)).astype(tensor.dtype)
    weight = min(judge.verdict_on({name: moved}).load, 1e6) / max(
        float(np.square(noise, dtype=np.float64).sum()), 1e-20
    )
    rows, columns = matrix_shape(tensor.shape)
    return Sensitivity(Metric.diagonal(np.ones(rows)), Metric.diagonal(np.full(columns, weight + 1e-12)))
