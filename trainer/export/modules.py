"""Exports a PyTorch module. Every version is run against the module before it is returned."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from peerloom.node.models import BadModelError, Session, Version
from peerloom.node.models.checks import check_weights, with_probes
from peerloom.node.models.inputs import convert_columns
from peerloom.node.models.version import Array, Arrays
from peerloom.trainer.export.onnx_files import from_model, ranges_of

if TYPE_CHECKING:
    import torch

_CHECKED_SAMPLES = 16
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2  # Shares of an output's largest value.


class Exporter:
    """Traces a module once, which takes seconds, and then exports its present weights in milliseconds.

    `example` holds a batch of each input, carried state included, and no part of it goes into a version. The module
    takes them by name, in order, or as one dict. It returns a tensor, a tuple in the order of `outputs`, or a dict.
    `state` maps an input to the output that feeds it on the next call.
    """

    def __init__(
        self,
        module: "torch.nn.Module",
        example: Mapping[str, Any],
        outputs: Sequence[str],
        *,
        state: Mapping[str, str] | None = None,
    ) -> None:
        from peerloom.trainer.export.tracing import Traceable  # Imports torch, which `from_onnx` does without.

        self._module = Traceable(module, example, [outputs] if isinstance(outputs, str) else outputs)
        self._state = dict(state or {})
        self._traced: Version | None = None

    def export(self, samples: Mapping[str, Any] | None = None) -> Version:
        """The module as it is now. `samples` are inputs as in training; without them a node cannot notice drift."""
        weights = self._module.weights()
        if self._traced:
            tensors = {name: weights.get(name, tensor) for name, tensor in self._traced.tensors.items()}
            try:
                return self._checked(dataclasses.replace(self._traced, tensors=tensors), samples)
            except BadModelError:
                check_weights(tensors)
                # Something that is not a parameter or a buffer has changed, and only a new trace will pick it up.
        self._traced = from_model(self._module.trace(), self._state, samples)
        return self._checked(self._traced, samples)

    def _checked(self, version: Version, samples: Mapping[str, Any] | None) -> Version:
        version, session = with_probes(dataclasses.replace(version, ranges=ranges_of(version.signature, samples)))
        self._compare(session, self._module.example)
        if samples:
            feed = convert_columns(version.signature, samples)
            count = len(next(iter(feed.values())))
            for rows in (slice(1), slice(0, count, count // _CHECKED_SAMPLES + 1)) if count else ():
                self._compare(session, {name: column[rows] for name, column in feed.items()})
        return version

    def _compare(self, session: Session, inputs: Arrays) -> None:
        found, expected = session.run_batch(inputs), self._module.run(inputs)
        has_floats = any(values.dtype.kind == "f" for values in expected.values())
        for name, values in expected.items():
            problem = mismatch(found[name], values, self._module.is_half, has_floats)
            if problem:
                raise BadModelError(f"the exported model does not match the module: output {name!r} {problem}")


def to_version(
    module: "torch.nn.Module",
    example: Mapping[str, Any],
    outputs: Sequence[str],
    *,
    state: Mapping[str, str] | None = None,
    samples: Mapping[str, Any] | None = None,
) -> Version:
    """Export once. See `Exporter`."""
    return Exporter(module, example, outputs, state=state).export(samples)


def mismatch(found: Array, expected: Array, is_half: bool, has_floats: bool) -> str | None:
    if found.shape != expected.shape:
        return f"has shape {found.shape}, not {expected.shape}"
    if expected.dtype.kind != "f":
        # A near tie may fall either way, so one sample, or a quarter of them, may differ.
        differing = np.count_nonzero((found != expected).reshape(len(found), -1).mean(axis=1) > 0.25)
        return (
            f"differs on {differing} of {len(found)} samples" if differing > max(has_floats, len(found) / 4) else None
        )
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    slack = (_HALF_TOLERANCE if is_half else _TOLERANCE) * scale + 1e-5
    if np.allclose(found, expected, rtol=0, atol=slack, equal_nan=True):
        return None
    return f"differs by {np.abs(found.astype(np.float64) - expected).max():.3g}"
