"""Estimates what an error in each tensor costs at the outputs, from the graph and the samples alone.

The cost of an error E is taken to be trace(R E C Eᵀ), where 1 is the gate. For a layer that multiplies, C is the second
moment of its inputs and R that of the gradients at its outputs (K-FAC: Martens and Grosse, 2015). A recurrent layer is
such a layer at every step, and an embedding is one whose inputs are one-hot, so that its C is diagonal. For any other
tensor both are diagonal. Where gradients cannot reach, their size is measured by moving the tensor and running the
model.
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
from peerloom.trainer.diffs.fidelity import FidelityCheck
from peerloom.trainer.diffs.gradients import TorchGraph
from peerloom.trainer.diffs.metrics import Metric
from peerloom.trainer.diffs.products import Product
from peerloom.trainer.diffs.runs import RUN_STEPS, Chunk, chunks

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
    """What the samples have shown of one tensor. A layer has the last three, and any other tensor the first."""

    squares: Array | float = 0.0  # Of the tensor's gradient, summed over samples.
    inputs: list[Array] = field(default_factory=list)  # For an embedding, indexes.
    gradients: list[Array] = field(default_factory=list)
    kinds: set[tuple[bool, bool]] = field(default_factory=set)  # Whether each product is transposed, and an embedding.

    @property
    def is_sound(self) -> bool:
        sides = (self.inputs, self.gradients) if self.inputs else ([self.squares],)
        sums = [sum(np.square(part, dtype=np.float32).sum() for part in side) for side in sides]
        return len(self.kinds) <= 1 and all(0 < total < np.inf for total in sums)


def measure(target: Version, changes: Arrays, judge: FidelityCheck, each: Map = map) -> dict[str, Sensitivity]:
    """For each changed tensor, seen as a matrix."""
    try:
        graph = TorchGraph(target, list(changes), judge.carried)
        evidence = _gather(graph, judge, target.signature.batched, each)
    except Exception as error:  # A graph from anywhere can fail in torch or ONNX Runtime with an error of any kind.
        log.debug("no gradients through this graph, so each tensor is moved instead: %r", error)
        evidence = {}
    sound = {name: seen for name, seen in evidence.items() if name not in graph.blocked and seen.is_sound}

    def side(name: str, of_inputs: bool) -> Metric:
        seen = sound[name]
        ((transposed, is_embedding),) = seen.kinds
        if not of_inputs:  # Costs add up over the rows of gradients, and are a mean over those of inputs.
            gradients = np.concatenate(seen.gradients)
            return Metric.of_rows(gradients * np.float32(len(gradients) ** 0.5))
        if is_embedding:
            return _index_metric(seen, changes[name].shape[not transposed])
        return Metric.of_rows(np.concatenate(seen.inputs))

    layers = [name for name, seen in sound.items() if seen.inputs]
    sides = each(side, [name for name in layers for _ in range(2)], itertools.cycle((False, True)))
    found = {}
    for name in layers:
        outputs, inputs, ((transposed, _),) = next(sides), next(sides), sound[name].kinds
        found[name] = Sensitivity(inputs, outputs) if transposed else Sensitivity(outputs, inputs)
    for name, change in changes.items():
        if name not in sound:
            found[name] = _by_moving(name, target.tensors[name], change, judge)
        elif name not in found:
            found[name] = _from_squares(sound[name].squares, change)
    return found


def _gather(graph: TorchGraph, judge: FidelityCheck, batched: bool, each: Map) -> dict[str, _Evidence]:
    steps = RUN_STEPS if judge.carried else 1
    runs = len(next(iter(judge.inputs.values()))) // steps
    parts = chunks(judge.inputs, judge.carried, -(-runs // _CHUNKS) if batched else 1)
    parts = parts if batched else parts[:: -(-runs * steps // _SINGLE_SAMPLES_MAX)]
    count = sum(map(_sample_count, parts))
    others = {name: leaf for name, leaf in graph.leaves.items() if name not in graph.layers}

    def probe(seed: int, chunk: Chunk) -> list[tuple[str, _Evidence]]:
        rng, objective, products = np.random.default_rng(seed), torch.zeros(()), []
        with torch.enable_grad():
            for values, more in graph.run(chunk):
                objective = objective + _random_projection(values, judge, rng) / count**0.5
                products += more
            wanted = [*others.values(), *(product.output for product in products)]
            gradients = torch.autograd.grad(objective, wanted, allow_unused=True)
        found = [
            (name, _Evidence(np.square(g.numpy()))) for name, g in zip(others, gradients, strict=False) if g is not None
        ]
        uses: dict[str, list[tuple[Product, Tensor]]] = {}
        for product, gradient in zip(products, gradients[len(others) :], strict=True):
            if gradient is not None:
                uses.setdefault(product.block.name, []).append((product, gradient.movedim(product.output_axis, -1)))
        rows_max = _ROWS_MAX * _sample_count(chunk) // count + 1
        return found + [(name, _layer_rows(uses[name], graph.leaves[name], rows_max, rng)) for name in uses]

    evidence: dict[str, _Evidence] = {}
    for name, seen in itertools.chain.from_iterable(each(probe, range(len(parts)), parts)):
        total = evidence.setdefault(name, _Evidence())
        total.squares += seen.squares
        total.inputs += seen.inputs
        total.gradients += seen.gradients
        total.kinds |= seen.kinds
    return evidence


def _sample_count(chunk: Chunk) -> int:
    return len(chunk) * len(next(iter(chunk[0].values())))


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


def _layer_rows(
    uses: list[tuple[Product, Tensor]], tensor: Tensor, rows_max: int, rng: np.random.Generator
) -> _Evidence:
    """Matching rows of a layer's inputs and of its output's gradients, at some of the places where it is applied."""
    # Most of the cost lies in the few places with large gradients, so those are kept more often, at a lower weight.
    by_use = [gradient.square().sum(-1).numpy().ravel().astype(np.float64) for _, gradient in uses]
    count, total = sum(map(len, by_use)), sum(sizes.sum() for sizes in by_use) + 1e-300
    seen, shape = _Evidence(), matrix_shape(tuple(tensor.shape))
    for (product, gradient), sizes in zip(uses, by_use, strict=True):
        chances = (
            np.minimum(sizes * rows_max / total + 0.1 * rows_max / count, 1) if count > rows_max else sizes * 0 + 1
        )
        kept = np.flatnonzero(rng.random(len(sizes)) < chances)
        block, places = product.block, np.unravel_index(kept, gradient.shape[:-1] or (1,))
        inputs = np.atleast_1d(product.inputs.numpy(force=True))[places]
        if product.is_embedding:
            seen.inputs.append(block.inputs.numpy()[inputs])
        else:
            inputs = inputs.reshape(len(kept), len(block.inputs))
            seen.inputs.append(_spread(inputs, block.inputs, shape[not block.transposed]))
        weighted = np.atleast_2d(gradient.numpy())[places] * (chances[kept, None] ** -0.5).astype(np.float32)
        seen.gradients.append(_spread(weighted, block.outputs, shape[block.transposed]))
        seen.kinds.add((block.transposed, product.is_embedding))
    return seen


def _spread(rows: Array, columns: Tensor, width: int) -> Array:
    """Each value in its column of a matrix that is otherwise zero."""
    if columns.equal(torch.arange(width)):
        return rows
    spread = np.zeros((len(rows), width), np.float32)
    spread[:, columns.numpy()] = rows
    return spread


def _index_metric(seen: _Evidence, size: int) -> Metric:
    """An embedding's rows, each weighed by its share of the gradients.

    Rows that the samples never use share the weight of those used once, as in the Good-Turing estimate.
    """
    indexes, sizes = np.concatenate(seen.inputs), np.square(np.concatenate(seen.gradients)).sum(axis=1)
    counts = np.bincount(indexes, minlength=size)
    weights = np.bincount(indexes, sizes + sizes.mean(), size)  # One gradient says little, so the mean has half a say.
    weights[counts == 0] = weights[counts == 1].sum() / max(np.count_nonzero(counts == 0), 1)
    return Metric.diagonal(weights / weights.sum())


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
