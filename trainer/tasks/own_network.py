"""Calls the studio's own network: what it is given, and what it must return."""

import math
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import UsageError
from peerloom.trainer.data.examples import Examples
from peerloom.trainer.tasks.encodings import EMBEDDING_WIDTH
from peerloom.trainer.tasks.preprocessing import VECTOR, Preprocessor
from peerloom.trainer.tasks.recurrent import Memory

T = TypeVar("T")
Tensors = Mapping[str, Tensor]


class NetworkInputs(dict[str, T], Generic[T]):
    """What the default network gets, and each input by name with a time axis, `raw` and `preprocessed`.

    It holds tensors in `forward`. A network is built from one that holds their shapes, without the batch axis.
    """

    def __init__(self, joined: Mapping[str, T], raw: dict[str, T], preprocessed: dict[str, T]) -> None:
        super().__init__(joined)
        self.raw, self.preprocessed = raw, preprocessed

    def __missing__(self, name: str) -> T:
        raise KeyError(f"{name!r} is not one of {list(self)}; inputs by name are in .preprocessed and .raw")


def named_inputs(
    preprocessor: Preprocessor, examples: Examples, inputs: Tensors, prepared: Tensors
) -> NetworkInputs[Tensor]:
    """Takes what the preprocessor has joined apart again. Time runs from the oldest step to the newest."""
    spec, found, start = examples.spec, {}, 0
    history, encodings = spec.history, list[Any](preprocessor.encodings)
    end = preprocessor.shapes.get(VECTOR, (0,))[0]
    numbers, classes = ([each for each in encodings if bool(each.field.classes) == kind] for kind in (False, True))
    for encoding in (*numbers, *reversed(classes)):
        field = encoding.field
        steps = history + (spec.window - 1) * (field.name in spec.differences)
        if encoding.axes is not None:
            values = torch.unflatten(prepared[field.name], 1, (steps, -1))
        elif field.classes:  # They end the vector, after the numbers and the `features`.
            shape = (steps, *field.shape, field.classes if encoding.embedding is None else EMBEDDING_WIDTH)
            values, end = (
                torch.unflatten(prepared[VECTOR][:, end - math.prod(shape) : end], 1, shape),
                end - math.prod(shape),
            )
        else:
            shape = (steps, *field.shape)
            values = torch.unflatten(prepared[VECTOR][:, start : start + math.prod(shape)], 1, shape)
            start += math.prod(shape)
        found[field.name] = values[:, :history]
        if steps > history:
            found[f"{field.name}_differences"] = values[:, history:]
    if start < end:
        found["_features"] = prepared[VECTOR][:, None, start:end]
    for name, items in prepared.items():
        if items.dim() == 3:  # A list, whose newest step comes first.
            found[name] = torch.unflatten(items, 1, (history, -1)).flip(1)
    raw = {
        field.name: inputs[field.name][:, -history:] if spec.window > 1 else inputs[field.name].unsqueeze(1)
        for field in examples.inputs
    }
    return NetworkInputs(prepared, raw, found)


def shapes_of(inputs: NetworkInputs[Tensor]) -> NetworkInputs[tuple[int, ...]]:
    joined, raw, preprocessed = (
        {name: tuple(value.shape[1:]) for name, value in each.items()}
        for each in (inputs, inputs.raw, inputs.preprocessed)
    )
    return NetworkInputs(joined, raw, preprocessed)


def state_size_of(network: nn.Module, name: str) -> int:
    size = getattr(network, "state_size", None)
    if not isinstance(size, int) or size < 1:
        raise UsageError(f"with memory = true, {name!r} needs an attribute state_size, and forward(inputs, state)")
    return size


def run_own_network(
    network: nn.Module, name: str, inputs: NetworkInputs[Tensor], memory: Memory | None, outputs: int
) -> Tensor:
    """(rows, outputs). With memory, the network sees padded sequences, whose steps are its time axis."""
    if memory is None:
        result = network(inputs)
        if not isinstance(result, Tensor) or result.shape[1:] != (outputs,):
            raise UsageError(f"{name!r} must return a tensor of shape (batch, {outputs})")
        return result
    raw, preprocessed = (
        {field: memory.padded(value[:, 0]) for field, value in each.items()}
        for each in (inputs.raw, inputs.preprocessed)
    )
    sequences = NetworkInputs({key: memory.padded(value) for key, value in inputs.items()}, raw, preprocessed)
    wanted = [(*next(iter(raw.values())).shape[:2], outputs), memory.state.shape]
    result = network(sequences, memory.state)
    if not isinstance(result, tuple) or [getattr(each, "shape", None) for each in result] != wanted:
        raise UsageError(
            f"with memory = true, {name!r} must return two tensors: "
            f"(batch, time, {outputs}) and the state, (batch, {memory.state.shape[1]})"
        )
    steps, memory.state = result
    return memory.unpadded(steps)
