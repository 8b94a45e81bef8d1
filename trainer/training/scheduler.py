"""Drives the models' learning in one worker thread, and hands each candidate to the registry."""

import logging
import sqlite3
from collections.abc import Collection
from typing import Any

import trio

from peerloom.datavault.store.index import StorageError
from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError
from peerloom.netflow.peer import Peer
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.registry import Registry
from peerloom.trainer.training.timetable import Timetable

log = logging.getLogger(__name__)

_IDLE_S = 0.5  # Other processes add to the vault too, so it is looked at this often even when no edge calls.
_DISK_RETRY_S = 5.0


class TrainingScheduler:
    def __init__(self, studio: Studio, registry: Registry, learns: bool = True) -> None:
        """Unless it `learns`, it only keeps the datasets up to date."""
        self._learns = learns
        self._studio = studio
        self._registry = registry
        self._timetable = Timetable(studio)
        self._too_early: dict[str, Candidate] = {}  # Each waits for a better one, or to become final.
        self._unreleased_erasures: dict[str, str] = {}
        self.datasets: dict[str, Any] = {}

    async def run(self, peer: Peer) -> None:
        while True:
            try:
                busy = await self._studio.seams.offload(self._turn)
                for name, candidate in list(self._timetable.candidates.items()):
                    if self._registry.accepts(name) and self._too_early.get(name) is not candidate:
                        await self._submit(peer, name, candidate)
            except (StorageError, OSError, sqlite3.OperationalError) as error:  # Such as a full disk.
                if self._timetable.is_out_of_step:
                    raise
                log.warning("training waits for the disk: %s", error)
                busy = False
                await trio.sleep(_DISK_RETRY_S)
            if not busy:
                await trio.sleep(_IDLE_S)

    def status(self) -> dict[str, Any]:
        waiting = self._unreleased_erasures
        return {name: report | {"erasure": waiting.get(name)} for name, report in dict(self._timetable.reports).items()}

    def held_shards(self, cids: Collection[bytes]) -> dict[str, set[bytes]]:
        """See `Timetable.held_shards`."""
        return self._timetable.held_shards(cids)

    def close(self) -> None:
        self._timetable.close()

    def _turn(self) -> bool:
        self._studio.catalog.refresh()
        self.datasets = self._studio.catalog.status()
        busy = self._learns and self._timetable.turn()
        self._note_unreleased_erasures()
        return busy

    def _note_unreleased_erasures(self) -> None:
        found = {}
        for name, retraining in self._timetable.retrainings.items():
            if reason := self._registry.unreleased_erasure(name, retraining.settings):
                found[name] = reason
                if reason != self._unreleased_erasures.get(name):
                    log.warning("model %r: %s", name, reason)
        self._unreleased_erasures = found

    async def _submit(self, peer: Peer, name: str, candidate: Candidate) -> None:
        learner = self._timetable.learners[name]
        self._too_early.pop(name, None)
        try:
            if (await self._registry.submit(peer, name, candidate, judge=learner.judge)).retry:
                if not candidate.is_final:
                    self._too_early[name] = candidate
                return
        except (UnreachableError, RefusedError) as error:
            log.info("the release of %r waits for the edges: %s", name, error)
            await trio.sleep(_IDLE_S)
            return
        except PeerloomError as error:
            log.warning("a candidate for %r was not released: %s", name, error)
        del self._timetable.candidates[name]
        learner.settle()
