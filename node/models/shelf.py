"""The game's side of the models folder. It loads what the sidecar assigned, for the models that the game asked for."""

import itertools
import logging
import threading
from pathlib import Path
from typing import Any

from peerloom.netflow.errors import PeerloomError
from peerloom.node.models.model import Fallback, Model
from peerloom.node.models.session import onnx_runtime
from peerloom.node.models.slot import Loaded, Offer, Slot
from peerloom.node.models.store import Assignment, VersionStore, read_assignments

log = logging.getLogger(__name__)


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.epoch = 0  # Changes whenever `context()` does.
        self._folder = folder
        self._store = VersionStore(folder)
        self._models: dict[str, Model] = {}
        self._slots: dict[str, Slot] = {}
        self._epochs = itertools.count(1)
        self._context: tuple[int, dict[str, Any]] = (-1, {})
        self._loading = threading.RLock()

    def model(self, name: str, fallback: Fallback | None = None) -> Model:
        """The model of this name, with its last good version already loaded.

        Asking again with the same fallback gives the same handle. Handles with different fallbacks share the version.
        """
        known = self._models.get(name)
        if known and known.fallback == fallback:
            return known
        with self._loading:
            if name not in self._slots:
                onnx_runtime()  # Its import holds the GIL, which is better done now than in the middle of play.
                self._slots = self._slots | {name: Slot(name, self._advance)}
                self.refresh()
                self._advance()
            known = self._models.get(name)
            if not known or known.fallback != fallback:
                known = self._models[name] = Model(self._slots[name], fallback)
            return known

    def refresh(self) -> None:
        """Load new assignments in the calling thread, then swap them in. On any failure the last good version stays."""
        with self._loading:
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
        """The fields of a batch's Context that tell of models. The caller must not change it."""
        epoch = self.epoch
        if self._context[0] != epoch:
            context: dict[str, Any] = {"versions": {}, "assigned": {}, "fallback": (), "units": {}}
            for name, slot in sorted(self._slots.items()):
                with slot.changed:
                    answering, assignment = slot.answering, slot.current.assignment
                if answering:
                    context["versions"][name] = answering.hash
                else:
                    context["fallback"] += (name,)
                if assignment:
                    context["assigned"][name] = assignment.version
                if assignment and assignment.unit:
                    context["units"][name] = assignment.unit
            self._context = (epoch, context)
        return self._context[1]

    def status(self) -> dict[str, Any]:
        return {name: slot.status() for name, slot in self._slots.items()}

    def _load(self, slot: Slot, assignment: Assignment | None) -> None:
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
        offer = Offer(assignment, tuple(dict.fromkeys(choices)))
        if offer != before:
            slot.offer(offer)

    def _advance(self) -> None:
        self.epoch = next(self._epochs)


def _report(slot: Slot, problem: str | None) -> None:
    if problem and problem != slot.load_error:
        log.warning("model %r: %s", slot.name, problem)
    slot.load_error = problem
