"""ONNX operators as torch functions, so that gradients can be taken through a graph that came from anywhere.

Only sensitivity is estimated with these. The gate runs ONNX Runtime, so a slip here costs bytes and never fidelity.
Each takes a node's attributes, then its inputs, with None for those left out.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Attributes = dict[str, Any]

# Their outputs do not move with a small change of their inputs.
FLAT = {
    "Shape", "Size", "ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf",
    "Sign", "Floor", "Ceil", "Round", "NonZero", "Hardmax",
}  # fmt: skip
_SAME_IN_TORCH = (
    "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Asinh", "Atan",
    "Reciprocal", "Relu", "Selu", "Sigmoid", "Tanh", "MatMul",
)  # fmt: skip


def padded(a: Attributes, x: Tensor, value: float = 0.0) -> Tensor:
    pads, axes = a.get("pads", ()), x.dim() - 2
    if a.get("auto_pad") in (b"SAME_UPPER", b"SAME_LOWER"):
        sides = zip(
            x.shape[2:], a["kernel_shape"], *(a.get(key, [1] * axes) for key in ("strides", "dilations")), strict=True
        )
        totals = [max((n - 1) // stride * stride + (size - 1) * gap + 1 - n, 0) for n, size, stride, gap in sides]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if a["auto_pad"] == b"SAME_UPPER" else more + less
    ends = [pads[axis + side] for axis in reversed(range(axes)) for side in (0, axes)] if any(pads) else []
    return functional.pad(x, ends, value=value) if ends else x


def _conv(a: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    convolve = getattr(functional, f"conv{x.dim() - 2}d")
    x = padded({**a, "kernel_shape": weight.shape[2:]}, x)
    return convolve(x, weight, bias, a.get("strides", 1), 0, a.get("dilations", 1), a.get("group", 1))


def _pool(kind: str, fill: float, a: Attributes, x: Tensor) -> Any:
    pool = getattr(functional, f"{kind}_pool{x.dim() - 2}d")
    return pool(padded(a, x, fill), a["kernel_shape"], a.get("strides", 1), ceil_mode=bool(a.get("ceil_mode")))


def _gemm(a: Attributes, x: Tensor, y: Tensor, bias: Tensor | None = None) -> Any:
    product = a.get("alpha", 1.0) * ((x.T if a.get("transA") else x) @ (y.T if a.get("transB") else y))
    return product if bias is None else product + a.get("beta", 1.0) * bias


def _batch_norm(a: Attributes, x: Tensor, *vectors: Tensor) -> Any:
    scale, bias, mean, variance = (vector.reshape(-1, *[1] * (x.dim() - 2)) for vector in vectors)
    return (x - mean) * (scale * (variance + a.get("epsilon", 1e-5)).rsqrt()) + bias


def _layer_norm(a: Attributes, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    y = functional.layer_norm(x, x.shape[a.get("axis", -1) :], eps=a.get("epsilon", 1e-5)) * scale
    return y if bias is None else y + bias


def _axes(a: Attributes, axes: Tensor | None) -> list[int]:
    return list(a.get("axes", ())) if axes is None else axes.reshape(-1).tolist()


def _reduce(function: Callable[..., Tensor], a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return function(x, _axes(a, axes) or list(range(x.dim())), keepdim=bool(a.get("keepdims", 1)))


def _unsqueeze(a: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    places = _axes(a, axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.dim() + len(places)) for axis in places), x)


def _reshape(a: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([n if n or a.get("allowzero") else x.shape[axis] for axis, n in enumerate(shape.tolist())])


def _slice(_: Attributes, x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None) -> Tensor:
    index = [slice(None)] * x.dim()
    for at in range(len(starts)):
        step = 1 if steps is None else int(steps[at])
        index[at if axes is None else int(axes[at])] = slice(int(starts[at]), int(ends[at]), step)
    return x[tuple(index)]


def _split(a: Attributes, x: Tensor, sizes: Tensor | None = None) -> Any:
    if sizes is None and "split" not in a:
        return x.chunk(a["num_outputs"], a.get("axis", 0))
    return torch.split(x, a["split"] if sizes is None else sizes.tolist(), a.get("axis", 0))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *inputs: function(*inputs)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_IN_TORCH},
    "Where": _plain(torch.where),
    "Softplus": _plain(functional.softplus),
    "HardSwish": _plain(functional.hardswish),
    "Mish": _plain(functional.mish),
    "Gelu": _plain(functional.gelu),
    "Elu": lambda a, x: functional.elu(x, a.get("alpha", 1.0)),
    "LeakyRelu": lambda a, x: functional.leaky_relu(x, a.get("alpha", 0.01)),
    "PRelu": lambda _, x, slope: torch.where(x > 0, x, x * slope),
    "HardSigmoid": lambda a, x: (a.get("alpha", 0.2) * x + a.get("beta", 0.5)).clamp(0, 1),
    "Clip": lambda _, x, low=None, high=None: x.clamp(low, high),
    "Min": lambda _, *inputs: functools.reduce(torch.minimum, inputs),
    "Max": lambda _, *inputs: functools.reduce(torch.maximum, inputs),
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "LogSoftmax": lambda a, x: x.log_softmax(a.get("axis", -1)),
    "Identity": lambda _, x: x,
    "Dropout": lambda _, x, *rest: x,
    "CastLike": lambda _, x, like: x.to(like.dtype),
    "Cast": lambda a, x: x.float() if a["to"] in (1, 10, 11) else x.bool() if a["to"] == 9 else x.long(),
    "Gemm": _gemm,
    "Conv": _conv,
    "MaxPool": functools.partial(_pool, "max", -math.inf),
    "AveragePool": functools.partial(_pool, "avg", 0.0),
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.dim())), keepdim=True),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda a, x, w, b: functional.instance_norm(
        x, weight=w, bias=b, eps=a.get("epsilon", 1e-5)
    ),
    "ReduceMean": functools.partial(_reduce, torch.mean),
    "ReduceSum": functools.partial(_reduce, torch.sum),
    "ReduceMax": functools.partial(_reduce, torch.amax),
    "ReduceMin": functools.partial(_reduce, torch.amin),
    "ReduceLogSumExp": functools.partial(_reduce, torch.logsumexp),
    "ReduceL2": functools.partial(_reduce, lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim)),
    "Einsum": lambda a, *inputs: torch.einsum(a["equation"].decode(), *inputs),
    "Tile": lambda _, x, repeats: x.repeat(repeats.tolist()),
    "GatherElements": lambda a, x, index: x.gather(a.get("axis", 0), index.long() % x.shape[a.get("axis", 0)]),
    "GatherND": lambda _, x, index: x[index.long().unbind(-1)],
    "Reshape": _reshape,
    "Flatten": lambda a, x: x.reshape(math.prod(x.shape[: a.get("axis", 1)]), -1),
    "Squeeze": lambda a, x, axes=None: x.squeeze(_axes(a, axes) or list(range(x.dim()))),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda a, x: x.permute(a.get("perm", list(reversed(range(x.dim()))))),
    "Expand": lambda _, x, shape: x * torch.ones(shape.tolist(), dtype=x.dtype),
    "Concat": lambda a, *inputs: torch.cat(inputs, a["axis"]),
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": lambda a, x, sizes: list(_split(a, x, sizes)),
    "SequenceAt": lambda _, parts, index: parts[int(index)],
    "Gather": lambda a, x, index: x[(slice(None),) * (a.get("axis", 0) % x.dim()) + (index.long(),)],
}
