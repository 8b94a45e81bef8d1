"""Each followed model's newest version, as a plain .onnx file for the engine's own runtime.

A file is written from the stored version, whose hash is checked first. One that an earlier run left is compared
with that before it is offered. Only a version that fits what the game feeds and reads is offered.
"""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from peerloom.netflow.base.disk import Disk, patiently
from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.daemon.native.pipe import ModelRequest
from peerloom.node.models import Assignment, Port, Signature, VersionStore, read_assignments, to_onnx
from peerloom.node.models.version import DRAW_INPUTS

_WORD = re.compile(r"(?:[^\s,\[]|\[[^\]]*\]?)+")
_PORT = re.compile(r"(?P<name>.+?)(?::(?P<dtype>bool|u?int\d+|float\d+)?(?:\[(?P<shape>[\d,\s]*)\])?)?", re.DOTALL)


class OfferedFile(NamedTuple):
    request: int  # The game's, which this answers.
    assignment: Assignment | None
    version: str = ""  # Empty where the game's fallback should play.
    problem: str = ""


def _ports(text: str | None) -> dict[str, re.Match[str]]:
    """Reads `board:float32[8,8] legal`."""
    return {port["name"]: port for word in _WORD.findall(text or "") if (port := _PORT.fullmatch(word))}


def _agrees(port: Port, stated: re.Match[str]) -> bool:
    shape = None if stated["shape"] is None else tuple(map(int, re.findall(r"\d+", stated["shape"])))
    return stated["dtype"] in (None, port.dtype) and (shape is None or port.fits(shape))


def _describe(port: Port) -> str:
    return f"{port.name}:{port.dtype}[{','.join(map(str, port.shape))}]"


def _draws(request: ModelRequest) -> bool:
    """A game that names neither the seed nor the temperature gets a file that does without them."""
    return not _ports(request.inputs).keys().isdisjoint(DRAW_INPUTS)


def misfit(signature: Signature, request: ModelRequest) -> str | None:
    """Why the game could not run a version with this signature, if it could not."""
    inputs, outputs = _ports(request.inputs), {port.name: port for port in signature.outputs}
    for port in signature.inputs:
        if signature.draws and port.name in DRAW_INPUTS and not _draws(request):
            continue
        if port.name not in inputs or not _agrees(port, inputs[port.name]):
            return f"it takes {_describe(port)}, which the game does not give"
    for name, stated in _ports(request.outputs).items():
        if name not in outputs or not _agrees(outputs[name], stated):
            return f"it gives {' '.join(map(_describe, signature.outputs))}, and the game reads {stated[0]}"
    return None


class OnnxFiles:
    def __init__(self, folder: Path) -> None:
        self.offers: dict[str, OfferedFile] = {}
        self.problem = ""  # Why the last refresh left an offer as it was.
        self._folder, self._store = folder, VersionStore(folder)

    def path(self, version: str) -> Path:
        return self._folder / f"{version}.onnx"

    def refresh(self, requests: Mapping[str, ModelRequest]) -> None:
        """Bring `offers` up to date. On any failure the last good offer stays, and the next call tries again."""
        offers, problem = dict(self.offers), ""
        for name, request in requests.items():
            try:
                assignment = read_assignments(self._folder).get(name)
                if name not in offers or offers[name][:2] != (request.request, assignment):
                    offers[name] = self._choose(name, request, assignment)
            except (PeerloomError, OSError, MemoryError) as error:
                problem = f"model {name!r} cannot be written as a file: {error}"
        changed, self.offers, self.problem = offers != self.offers, offers, problem
        if changed:
            self._prune()

    def _choose(self, name: str, request: ModelRequest, assignment: Assignment | None) -> OfferedFile:
        problem = ""
        for version_hash in (assignment.version, *assignment.earlier) if assignment else ():
            version = self._store.get(version_hash)
            if why := misfit(version.signature, request):
                problem = problem or f"this build does not follow version {version_hash[:12]} of {name!r}: {why}"
                continue
            path, data = self.path(version_hash), to_onnx(version, seed_required=_draws(request))
            if not path.exists() or patiently(path.read_bytes) != data:
                Disk().write(path, data, durable=False)
            return OfferedFile(request.request, assignment, version_hash, problem)
        return OfferedFile(request.request, assignment, "", problem)

    def _prune(self) -> None:
        """A file lasts as long as its stored version, so a game that was just told of it has time to load it."""
        offered = {offer.version for offer in self.offers.values()}
        for path in sorted(self._folder.glob("*.onnx")):
            with contextlib.suppress(PeerloomError, OSError):  # Another's file, or one that Windows holds open.
                if path.stem not in offered and not self._store.has(path.stem):
                    path.unlink()
