"""Calls a user's module in one way, whatever its own, and traces it to ONNX."""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.version import DRAW_INPUTS, Array, Arrays
from peerloom.trainer.export.lifting import rename

_EXAMPLE_SAMPLES = 3  # torch.export takes a batch of one to be fixed.


class Traceable(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, example: Mapping[str, Any], outputs: Sequence[str]) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}")
        if not isinstance(example, Mapping) or not example:
            raise UsageError("the example must be a dict with a batch of each input, by name")
        if len({*example, *outputs}) != len(example) + len(outputs):
            raise UsageError(f"inputs and outputs need distinct names, not {list(example)} and {list(outputs)}")
        self.module = module
        self._outputs = list(outputs)
        dtypes = {parameter.dtype for parameter in module.parameters()}
        if torch.bfloat16 in dtypes:
            raise UsageError("the module has bfloat16 weights; convert it with .float() or .half()")
        self.is_half = torch.float16 in dtypes
        self._device = next(module.parameters(), torch.zeros(())).device
        floats = "float64" if torch.float64 in dtypes else "float16" if dtypes == {torch.float16} else "float32"
        self.example = {name: _example(name, value, floats) for name, value in example.items()}
        parameters = inspect.signature(module.forward).parameters
        self._by_name = set(example) <= set(parameters) or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._as_dict = len(example) > 1 and [p.kind is p.VAR_POSITIONAL for p in parameters.values()] == [False]

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self.example, inputs, strict=True))
        result = self.module(**named) if self._by_name else self.module(*([named] if self._as_dict else inputs))
        if isinstance(result, Mapping):
            if not set(self._outputs) <= set(result):
                raise UsageError(f"the module returns {list(result)}, not {self._outputs}")
            result = [result[name] for name in self._outputs]
        results = (result,) if isinstance(result, torch.Tensor) else tuple(result)
        if len(results) != len(self._outputs):
            raise UsageError(f"the module returns {len(results)} outputs, but {self._outputs} were named")
        return tuple(each.clone() for each in results)  # An input returned as it is would lose its name to the output.

    def weights(self) -> dict[str, Array]:
        """A copy of each parameter and buffer, under every name that a trace might give it."""
        named = (*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False))
        return {name: tensor.numpy(force=True).copy() for name, tensor in named}

    def run(self, inputs: Arrays) -> dict[str, Array]:
        with self._evaluating(), torch.no_grad(), _full_precision(self._device):
            try:
                results = [result.numpy(force=True) for result in self(self._tensors(inputs))]
            except (RuntimeError, TypeError, IndexError, ValueError, AttributeError) as error:
                raise UsageError(f"the module fails on the inputs {list(self.example)}: {error}") from error
        return dict(zip(self._outputs, results, strict=True))

    def trace(self) -> onnx.ModelProto:
        self.run(self.example)  # The module's own errors are clearer outside the exporter.
        with self._evaluating(), _quiet():
            try:
                program = torch.onnx.export(
                    self,
                    (self._tensors(self.example),),
                    input_names=[f"port/{name}" for name in self.example],
                    output_names=[f"port/{name}" for name in self._outputs],
                    dynamic_shapes=([{0: torch.export.Dim.AUTO}] * len(self.example),),
                    dynamo=True,
                    optimize=False,  # The optimizer folds one weight into another, so names would no longer say which.
                    verbose=False,
                )
            except torch.onnx.OnnxExporterError as error:
                raise UsageError(f"torch cannot export the module: {error.__cause__ or error!s:.600}") from error
        assert program is not None
        model: onnx.ModelProto = program.model_proto
        # torch names values after their operators, so an input called "view" or "mean" would be defined twice.
        ports = [*self.example, *self._outputs]
        rename(model.graph, {name: f"inner/{name}" for name in ports} | {f"port/{name}": name for name in ports})
        for port in (*model.graph.input, *model.graph.output):
            # One seed and temperature may stand for a whole batch, and a runtime takes equal names for equal lengths.
            first = f"{port.name}_0" if port.name.removeprefix("_next") in DRAW_INPUTS else "batch"
            for index, axis in enumerate(port.type.tensor_type.shape.dim):
                if axis.dim_param:
                    axis.dim_param = f"{port.name}_{index}" if index else first
        return model

    def _tensors(self, inputs: Arrays) -> list[torch.Tensor]:
        return [torch.tensor(inputs[name], device=self._device) for name in self.example]

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(part, part.training) for part in self.modules()]
        self.eval()
        try:
            yield
        finally:
            for part, training in modes:
                part.training = training


def _example(name: str, value: Any, floats: str) -> Array:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.ndim == 0 or len(array) == 0 or array.dtype.kind not in "biuf":
        raise UsageError(f"the example of {name!r} must be an array of numbers whose first axis counts samples")
    rows: Array = array[np.arange(_EXAMPLE_SAMPLES) % len(array)]
    is_default = array.dtype == np.float64 and not isinstance(value, torch.Tensor)  # NumPy's, seldom the module's.
    return rows.astype(floats) if is_default else rows


@contextlib.contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Compute in float32 as ONNX Runtime does. By default a GPU rounds the inputs of a convolution to TF32's 10 bits.

    The settings are the whole process's, so each is put back as it was.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    reduced = [(each, each.fp32_precision) for each in operations if each.fp32_precision not in ("ieee", "none")]
    try:
        for operation, _ in reduced:
            operation.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for operation, precision in reduced:
            operation.fp32_precision = "none"  # It follows its backend's setting again, if that is what it did.
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that it could use and we do not."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
