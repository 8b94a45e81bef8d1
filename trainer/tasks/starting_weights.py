"""`start_from`: a new model's first weights, from a file or from another model's stable version.

Weights are matched by name and shape. Those without a match stay random, so a model can add memory or change its
target. A source that mostly does not match is refused, since training would then silently start from nothing.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.tasks.base import Released
from peerloom.trainer.tasks.deployed import TENSOR_PREFIX
from peerloom.trainer.tasks.encodings import MEMORY, Normalizer

NAMES_LISTED = 4


def start_from(objective: nn.Module, spec: ModelSpec, folder: Path, released: Released) -> str:
    """Load the weights that `spec.start_from` names. Returns what was done, in words for the model's status."""
    assert spec.start_from is not None
    if spec.starting_model is None:
        source, tensors = spec.start_from, _read(folder / spec.start_from)
    elif version := released(spec.starting_model):
        source, tensors = f"version {version.hash[:12]} of {spec.starting_model!r}", version.tensors
    else:
        raise UsageError(f"start_from = {spec.start_from!r}, and that model has no stable version yet")
    random = load_weights(objective, tensors, source)
    return f"from {source}" + (f", with random weights for {_some(random)}" if random else "")


def load_weights(objective: nn.Module, tensors: Mapping[str, Any], source: str) -> list[str]:
    """Copy the tensors that match, and return the names of the parameters that have no match.

    They may be named as in a version that the trainer made, as in a published module, or as in the network itself.
    """
    found: dict[str, Tensor] = {}
    for name, ours in objective.state_dict().items():
        inner = name.removeprefix("network.")
        for alias in (TENSOR_PREFIX + name, name, inner, f"module.{inner}"):
            if alias in tensors and tuple(tensors[alias].shape) == ours.shape:
                found[name] = tensors[alias] if isinstance(tensors[alias], Tensor) else torch.tensor(tensors[alias])
    sizes = {name: parameter.numel() for name, parameter in objective.named_parameters()}
    missing = [name for name in sizes if name not in found]
    offered = sum(torch.Size(tensor.shape).numel() for tensor in tensors.values())
    if 2 * sum(size for name, size in sizes.items() if name in found) <= min(sum(sizes.values()), offered):
        raise UsageError(
            f"{source} is not this model's network in float32: it has nothing of the right shape for {_some(missing)}"
        )
    if broken := [name for name, tensor in found.items() if not tensor.isfinite().all()]:
        raise UsageError(f"{source} has NaN or infinity in {_some(broken)}")
    objective.load_state_dict(found, strict=False)
    for name, module in objective.named_modules():
        if isinstance(module, Normalizer) and f"{name}.mean" in found:
            module.batches.fill_(MEMORY)  # Or the first batch would replace the statistics that the weights rely on.
    return missing


def _read(path: Path) -> Mapping[str, Any]:
    if path.suffix == ".onnx":
        from peerloom.trainer.export import from_onnx

        return from_onnx(path).tensors
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)  # Which runs no code from the file.
    except OSError as error:
        raise UsageError(f"start_from needs the file {path}: {error.strerror}") from error
    except Exception:  # A damaged file can raise errors of many kinds.
        saved = None
    if not (isinstance(saved, Mapping) and all(isinstance(each, Tensor) for each in saved.values())):
        raise UsageError(f"{path} must be an .onnx file, or be written by torch.save(network.state_dict(), path)")
    return saved


def _some(names: list[str]) -> str:
    more = len(names) - NAMES_LISTED
    return ", ".join(names[:NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")
