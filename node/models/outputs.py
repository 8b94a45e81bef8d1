"""The outputs that a game's build relies on, so that no later version takes one away from it.

A build can name them. Otherwise they are those of the first version that it had, which a file in the models folder
remembers until another build opens the model.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from peerloom.netflow.base import wire
from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.node.models.version import Port, Signature

log = logging.getLogger(__name__)

OUTPUTS_FORMAT = 1
NamedOutputs = Sequence[str] | Mapping[str, Sequence[int]]  # Names, or each name with the shape of one sample.


class _Stored(wire.Message):
    format: int
    build: str
    had: tuple[tuple[Port, ...], ...]


class ExpectedOutputs:
    """What one build expects of one model."""

    def __init__(self, path: Path | None, build: str, disk: Disk) -> None:
        """With no `path`, nothing is remembered for a later run."""
        self._path, self._build, self._disk = path, build, disk
        self._named: dict[str, tuple[int, ...] | None] = {}
        # The outputs of each version on offer at first. The inputs of the first call show which is this build's.
        self._had: tuple[tuple[Port, ...], ...] = ()
        try:
            stored = path and wire.decode(path.read_bytes(), _Stored)
            if stored and (stored.format, stored.build) == (OUTPUTS_FORMAT, build):
                self._had = stored.had
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, MalformedError) as error:
            log.warning("cannot read which outputs this build has had from %s: %s", path, error)

    @property
    def are_named(self) -> bool:
        return bool(self._named)

    def name(self, outputs: NamedOutputs) -> bool:
        """Expect these outputs, instead of the remembered ones. Returns whether that changed anything."""
        try:
            if isinstance(outputs, Mapping):
                named: dict[str, tuple[int, ...] | None] = {n: tuple(map(int, shape)) for n, shape in outputs.items()}
            else:
                named = dict.fromkeys([outputs] if isinstance(outputs, str) else outputs)
        except (TypeError, ValueError) as error:
            raise UsageError('outputs is a list of names, or a dict of shapes such as {"logits": [4]}') from error
        before, self._named = self._named, self._named | named
        return self._named != before

    def misfit(self, signature: Signature) -> str | None:
        """Why a version with this signature would break the build, if it would."""
        if self._named:
            return next(filter(None, (signature.lacks_output(*each) for each in self._named.items())), None)
        reasons = [signature.lacks_outputs(ports) for ports in self._had]
        return reasons[0] if reasons and all(reasons) else None

    def offered(self, signatures: Sequence[Signature]) -> None:
        """Expect these versions' outputs, if they are the first that the build gets."""
        if not self._had:
            self.start_over(signatures)

    def start_over(self, signatures: Sequence[Signature]) -> None:
        self._keep(tuple(dict.fromkeys(signature.game_outputs for signature in signatures)))

    def answered(self, signature: Signature) -> None:
        """Narrow the expected outputs to those of the version that has answered the game's call."""
        if len(self._had) > 1:
            self._keep(tuple(ports for ports in self._had if not signature.lacks_outputs(ports))[:1] or self._had)

    def _keep(self, had: tuple[tuple[Port, ...], ...]) -> None:
        before, self._had = self._had, had
        if had != before and self._path:
            try:
                self._disk.write(self._path, wire.encode(_Stored(OUTPUTS_FORMAT, self._build, had)))
            except OSError as error:
                log.warning("cannot store which outputs this build has had: %s", error)
