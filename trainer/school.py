"""Gives each of the charter's models its turn to learn, in one worker thread. One model's failure stops no other."""

import logging
from typing import TYPE_CHECKING, Any

import trio

from peerloom.netflow.errors import PeerloomError, RefusedError, UnreachableError
from peerloom.netflow.peer import Peer
from peerloom.node.model_spec import ModelSpec, models_of
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.registry import Registry

if TYPE_CHECKING:
    from peerloom.trainer.learning import Learner

log = logging.getLogger(__name__)

_IDLE_S = 1.0  # Other processes add to the vault too, so it is looked at this often even when no edge calls.


class School:
    def __init__(self, studio: Studio, registry: Registry) -> None:
        self._studio = studio
        self._registry = registry
        self._specs: dict[str, ModelSpec] = {}
        self._learners: dict[str, Learner] = {}
        self._waiting: dict[str, Candidate] = {}  # Each model's newest candidate that no edge has taken yet.
        self._reports: dict[str, dict[str, Any]] = {}
        self.datasets: dict[str, Any] = {}

    async def run(self, peer: Peer) -> None:
        while True:
            busy = await self._studio.seams.offload(self._turn)
            for name in [name for name in self._waiting if self._registry.accepts(name)]:
                await self._submit(peer, name)
            if not busy:
                await trio.sleep(_IDLE_S)

    def status(self) -> dict[str, Any]:
        return dict(self._reports)

    def close(self) -> None:
        for name in list(self._learners):
            self._dismiss(name)

    def _turn(self) -> bool:
        """One step for each model. Returns whether any has more to do."""
        self._studio.catalog.refresh()
        self.datasets = self._studio.catalog.status()
        specs = {name: spec for name, spec in models_of(self._studio.trust.trust).items() if spec.task}
        for name in [name for name in self._specs if specs.get(name) != self._specs[name]]:
            del self._specs[name], self._reports[name]
            self._dismiss(name)
        for name, spec in specs.items():
            try:
                self._step(name, spec)
            except Exception as error:  # The studio's own module or loss may raise anything.
                log.error("model %r stops learning: %s", name, error, exc_info=not isinstance(error, PeerloomError))
                self._reports[name] = {"state": "failed", "error": f"{type(error).__name__}: {error}"}
                self._learners.pop(name, None)
        return not all(learner.idle for learner in self._learners.values())

    def _step(self, name: str, spec: ModelSpec) -> None:
        if name not in self._specs:
            self._specs[name] = spec
            from peerloom.trainer.learning import Learner  # Loads torch, which takes seconds.

            studio = self._studio
            project_folder = studio.project_file.parent if studio.project_file else studio.home
            folder = studio.home / "training" / name
            self._learners[name] = Learner(name, spec, studio.catalog, folder, project_folder=project_folder)
        if learner := self._learners.get(name):
            if candidate := learner.step():
                self._waiting[name] = candidate
            self._reports[name] = learner.status()

    async def _submit(self, peer: Peer, name: str) -> None:
        learner = self._learners.get(name)
        try:
            if learner and (await self._registry.submit(peer, name, self._waiting[name], judge=learner.judge)).retry:
                return
        except (UnreachableError, RefusedError) as error:
            log.info("the release of %r waits for the edges: %s", name, error)
            await trio.sleep(_IDLE_S)
            return
        except PeerloomError as error:
            log.warning("a candidate for %r was not released: %s", name, error)
        del self._waiting[name]

    def _dismiss(self, name: str) -> None:
        self._waiting.pop(name, None)
        if learner := self._learners.pop(name, None):
            learner.close()
