"""What a version must pass before it is signed, and again on each node before it runs.

Probe inputs are made from the inputs' names and ranges by a hash function. They are no player's data, and need not
travel. A version carries a few of the values that it answered them with on the trainer.
"""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from peerloom.node.models.drawing import has_random_operators
from peerloom.node.models.graph import check_graph
from peerloom.node.models.session import Session
from peerloom.node.models.version import Array, Arrays, BadModelError, Port, Ranges, Version

PROBES = 4
ANSWERS_MAX = 12  # Values kept of each output. The hash vouches for the weights; these show that this CPU runs them.
_FREE_LENGTH = 32  # For an axis of any length. A guess at what passes a few strided convolutions.
# Shares of an output's largest answer. CPUs sum in different orders, and narrow types make more of that.
_TOLERANCE, _NARROW_TOLERANCE = 0.005, 0.1


def check_version(version: Version) -> None:
    """Raise BadModelError unless the version is safe to load and gives its known answers here."""
    outputs = _answer_probes(version, _load_checked(version))
    narrow = any(t.dtype.name in ("float16", "int8", "uint8") for t in version.tensors.values())
    for name, stored in version.probes.items():
        found = _excerpt(outputs[name]) if name in outputs else None
        if found is None or len(stored) != found.nbytes:
            raise BadModelError(f"the known answers do not fit the output {name!r}")
        known = np.frombuffer(stored, np.float32)
        known, found = known[np.isfinite(known)].astype(np.float64), found[np.isfinite(known)]
        if outputs[name].dtype.kind == "f":
            slack = (_NARROW_TOLERANCE if narrow else _TOLERANCE) * np.abs(known).max(initial=0) + 1e-4
            agrees = bool((np.abs(found - known) <= slack).all())
        else:
            agrees = 2 * int((found == known).sum()) >= len(known)  # A near tie may fall the other way here.
        if not agrees:
            raise BadModelError(f"output {name!r} differs from its known answers on the probe inputs")


def with_probes(version: Version) -> tuple[Version, Session]:
    """The version, checked and with its known answers filled in; and the session that gave them."""
    session = _load_checked(version)
    outputs = _answer_probes(version, session)
    again = [_answer_probes(version, session) for _ in range(16 if has_random_operators(version) else 0)]
    probes = {
        name: _excerpt(values).tobytes()
        for name, values in outputs.items()
        if all(np.array_equal(values, other[name]) for other in again)  # An output drawn at random has no known answer.
    }
    return dataclasses.replace(version, probes=probes), session


def run_probes(session: Session, ranges: Ranges, count: int = PROBES) -> dict[str, Array]:
    """Every output on the probes. Each node narrows them in the same steps, until the model takes them.

    One range for a whole input can be too wide for a part of it, such as a column that indexes a short table.
    """
    ports = session.signature.inputs
    for bounds in (ranges, {}):
        with contextlib.suppress(BadModelError):
            outputs = session.run_feed(probe_inputs(ports, bounds, count))
            if not any(np.isnan(values).all() for values in outputs.values() if np.size(values)):
                return outputs
    return session.run_feed(probe_inputs(ports, {port.name: (0, 0) for port in ports}, count))


def probe_inputs(ports: Sequence[Port], ranges: Ranges, count: int = PROBES) -> dict[str, Array]:
    inputs = {}
    for port in ports:
        shape = (count, *(_FREE_LENGTH if length < 0 else length for length in port.shape))
        if math.prod(shape) > 2**27:
            raise BadModelError(f"input {port.name!r} has too many axes of any length")
        shares = np.frombuffer(hashlib.shake_128(port.name.encode()).digest(math.prod(shape)), np.uint8) / 256
        low, high = ranges.get(port.name, (0, 1))
        with np.errstate(all="ignore"):
            values = low + shares * (high - low) if "float" in port.dtype else np.floor(low + shares * (high - low + 1))
            inputs[port.name] = values.reshape(shape).astype(port.dtype)
    return inputs


def check_weights(tensors: Arrays) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
            is_mask = (tensor == 0).any() and ((tensor == 0) | (tensor == -np.inf)).all()  # As attention uses.
            if not is_mask:
                raise BadModelError(f"the weights are not finite: {name!r} holds NaN or infinity")


def _load_checked(version: Version) -> Session:
    version.layout.check()
    check_weights(version.tensors)
    check_graph(version.graph)
    session = Session(version)
    for kind, ports, found in (
        ("inputs", version.signature.inputs, session.loaded.get_inputs()),
        ("outputs", version.signature.outputs, session.loaded.get_outputs()),
    ):
        declared, actual = sorted(port.name for port in ports), sorted(port.name for port in found)
        if declared != actual:
            raise BadModelError(f"the signature has the {kind} {declared}, and the graph has {actual}")
    return session


def _answer_probes(version: Version, session: Session) -> dict[str, Array]:
    """Running the probes also shows that the graph takes and gives the signature's dtypes and shapes."""
    outputs = run_probes(session, version.ranges)
    for port in version.signature.outputs:
        found = np.asarray(outputs[port.name])
        if found.dtype != port.dtype or found.shape[:1] != (PROBES,) or not port.fits(found.shape[1:]):
            raise BadModelError(
                f"output {port.name!r} should be {port.dtype} {port.shape} for each of {PROBES} samples, "
                f"and is {found.dtype} {found.shape}"
            )
        if found.size and not np.isfinite(found).any():
            raise BadModelError(f"output {port.name!r} is NaN or infinite on every probe input")
    return outputs


def _excerpt(values: Array) -> Array:
    count = min(values.size, ANSWERS_MAX)
    with np.errstate(over="ignore"):
        return values.ravel()[np.arange(count) * (values.size - 1) // max(count - 1, 1)].astype(np.float32)
