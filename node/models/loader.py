"""The game's side of the models folder. It loads what the sidecar assigned, for the models that the game asked for."""

import hashlib
import itertools
import logging
import threading
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import PeerloomError
from peerloom.node.models.episodes import OpenEpisodes
from peerloom.node.models.model import Fallback, Model
from peerloom.node.models.outputs import ExpectedOutputs, NamedOutputs
from peerloom.node.models.session import onnx_runtime
from peerloom.node.models.slot import CallCounter, Loaded, ModelSlot, PendingVersion
from peerloom.node.models.store import Assignment, VersionStore, read_assignments
from peerloom.node.models.values import GameValues
from peerloom.node.spool.memory import DeviceMemory

log = logging.getLogger(__name__)


class ModelLoader:
    def __init__(
        self, folder: Path, build: str = "", disk: Disk | None = None, not_policies: Container[str] = ()
    ) -> None:
        """Expected outputs are remembered for each `build`. Calls to `not_policies` are not in `policy_calls`."""
        self.policy_calls, self._not_policies = CallCounter(), not_policies
        self.episodes = OpenEpisodes()  # Whoever begins an episode says so here, and carried state then ends with it.
        self.streams: Mapping[str, str] = {}  # By model, where it is known.
        self.epoch = 0  # Changes whenever `context()` does.
        self._folder, self._build, self._disk = folder, build, disk or Disk()
        self._store = VersionStore(folder)
        self._models: dict[str, Model] = {}
        self._slots: dict[str, ModelSlot] = {}
        self._epochs = itertools.count(1)
        self._context: tuple[int, dict[str, Any]] = (-1, {})
        self._loading = threading.RLock()
        self.values = GameValues(folder, self._advance)

    def model(self, name: str, fallback: Fallback | None = None, outputs: NamedOutputs | None = None) -> Model:
        """The model of this name, with its last good version already loaded.

        Asking again with the same fallback gives the same handle. Handles with different fallbacks share the version.
        With `outputs`, only a version that gives them is used.
        """
        known = self._models.get(name)
        if known and known.fallback == fallback and outputs is None:
            return known
        with self._loading:
            slot = self._slots.get(name)
            if slot is None:
                onnx_runtime()  # Its import holds the GIL, which is better done now than in the middle of play.
                path = self._folder / f"{hashlib.sha256(str(name).encode()).hexdigest()[:16]}.outputs"
                calls = CallCounter() if name in self._not_policies else self.policy_calls
                slot = ModelSlot(name, ExpectedOutputs(path, self._build, self._disk), calls, self._advance)
                slot.episodes, slot.stream = self.episodes, self.streams.get(name, "")
                slot.memory = DeviceMemory(self._folder.parent)
            slot.has_fallback |= fallback is not None
            if outputs is not None and slot.expected.name(outputs) and slot.newest.assignment:
                self._load(slot, slot.newest.assignment)
            if name not in self._slots:
                self._slots = self._slots | {name: slot}
                self.refresh()
                self._advance()
            known = self._models.get(name)
            if not known or known.fallback != fallback:
                known = self._models[name] = Model(slot, fallback)
            return known

    def refresh(self) -> None:
        """Load new assignments in the calling thread, then swap them in. On any failure the last good version stays."""
        with self._loading:
            self.values.refresh()
            try:
                assignments = read_assignments(self._folder) if self._slots else {}
            except (PeerloomError, OSError) as error:
                for slot in self._slots.values():
                    _report(slot, f"the assignments cannot be read: {error}")
                return
            for name, slot in self._slots.items():
                assignment = assignments.get(name)
                if assignment != slot.newest.assignment or slot.load_error:
                    self._load(slot, assignment)

    def context(self) -> dict[str, Any]:
        """The fields of a sample's Context that name versions and experiments. The caller must not change them."""
        epoch = self.epoch
        if self._context[0] != epoch:
            context: dict[str, Any] = {"versions": {}, "assigned": {}, "fallback": (), "units": {}}
            context["units"] |= self.values.units
            for name, slot in sorted(self._slots.items()):
                with slot.changed:
                    running, assignment = slot.running, slot.current.assignment
                if running:
                    context["versions"][name] = running
                else:
                    context["fallback"] += (name,)
                if assignment:
                    context["assigned"][name] = assignment.version
                if assignment and assignment.unit:
                    context["units"][name] = assignment.unit
            self._context = (epoch, context)
        return self._context[1]

    def set_engine_version(self, name: str, version: str | None) -> None:
        """An engine that runs an opened model itself says which version it uses. None stands for its own fallback."""
        slot = self._slots[name]
        if slot.stated != (version,):
            slot.stated = (version,)
            self._advance()

    def status(self) -> dict[str, Any]:
        return {name: slot.status() for name, slot in self._slots.items()}

    def _load(self, slot: ModelSlot, assignment: Assignment | None) -> None:
        before = slot.newest
        loaded = {choice.hash: choice for choice in slot.current.choices + before.choices}
        choices: list[Loaded] = []
        problem = None
        for version_hash in (assignment.version, *assignment.earlier) if assignment else ():
            try:
                choices.append(loaded.get(version_hash) or Loaded(self._store.get(version_hash)))
            except (PeerloomError, OSError, MemoryError) as error:
                problem = problem or f"version {version_hash[:12]} cannot be loaded: {error}"
                choices += before.choices
        _report(slot, problem)
        offer = _fitting(slot, assignment, tuple(dict.fromkeys(choices)))
        if offer != before:
            if offer.misfit and offer.misfit != before.misfit:
                log.warning("model %r: %s", slot.name, offer.misfit)
            slot.offer(offer)

    def _advance(self) -> None:
        self.epoch = next(self._epochs)


def _fitting(slot: ModelSlot, assignment: Assignment | None, choices: tuple[Loaded, ...]) -> PendingVersion:
    """Offer the versions that give the build's outputs. If none does, as after a rollback, a fallback takes over."""
    expected, signatures = slot.expected, [choice.session.signature for choice in choices]
    expected.offered(signatures)
    if not choices:
        return PendingVersion(assignment)
    misfit = expected.misfit(signatures[0])
    if misfit and not expected.are_named:
        misfit += "; a build that reads the new outputs needs a new build name, or outputs=[...]"
    misfit = misfit and f"this build does not follow version {choices[0].hash[:12]}, since {misfit}"
    fitting = tuple(choice for choice in choices if not expected.misfit(choice.session.signature))
    if not fitting and not slot.has_fallback:  # Every call would raise.
        fitting = tuple(choice for choice in slot.newest.choices if not expected.misfit(choice.session.signature))
        if not fitting and not expected.are_named:
            expected.start_over(signatures)
            return PendingVersion(assignment, choices)
    return PendingVersion(assignment, fitting, misfit, () if fitting or expected.are_named else choices)


def _report(slot: ModelSlot, problem: str | None) -> None:
    if problem and problem != slot.load_error:
        log.warning("model %r: %s", slot.name, problem)
    slot.load_error = problem
