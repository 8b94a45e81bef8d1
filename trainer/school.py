"""Drives the models' learning in one worker thread, and hands each candidate to the registry."""

import logging
import sqlite3
from typing import Any

import trio

from peerloom.datavault.store.index import StorageError
from peerloom.netflow.errors import PeerloomError, RefusedError, UnreachableError
from peerloom.netflow.peer import Peer
from peerloom.node.studio import Studio
from peerloom.trainer.registry import Registry
from peerloom.trainer.timetable import Timetable

log = logging.getLogger(__name__)

_IDLE_S = 0.5  # Other processes add to the vault too, so it is looked at this often even when no edge calls.
_DISK_RETRY_S = 5.0


class School:
    def __init__(self, studio: Studio, registry: Registry, learns: bool = True) -> None:
        """Unless it `learns`, it only keeps the datasets up to date."""
        self._learns = learns
        self._studio = studio
        self._registry = registry
        self._timetable = Timetable(studio)
        self.datasets: dict[str, Any] = {}

    async def run(self, peer: Peer) -> None:
        while True:
            try:
                busy = await self._studio.seams.offload(self._turn)
                for name in [name for name in self._timetable.candidates if self._registry.accepts(name)]:
                    await self._submit(peer, name)
            except (StorageError, OSError, sqlite3.OperationalError) as error:  # Such as a full disk.
                log.warning("training waits for the disk: %s", error)
                busy = False
                await trio.sleep(_DISK_RETRY_S)
            if not busy:
                await trio.sleep(_IDLE_S)

    def status(self) -> dict[str, Any]:
        return dict(self._timetable.reports)

    def close(self) -> None:
        self._timetable.close()

    def _turn(self) -> bool:
        self._studio.catalog.refresh()
        self.datasets = self._studio.catalog.status()
        return self._learns and self._timetable.turn()

    async def _submit(self, peer: Peer, name: str) -> None:
        learner = self._timetable.learners[name]
        try:
            if (await self._registry.submit(peer, name, self._timetable.candidates[name], judge=learner.judge)).retry:
                return
        except (UnreachableError, RefusedError) as error:
            log.info("the release of %r waits for the edges: %s", name, error)
            await trio.sleep(_IDLE_S)
            return
        except PeerloomError as error:
            log.warning("a candidate for %r was not released: %s", name, error)
        del self._timetable.candidates[name]
        learner.settle()
