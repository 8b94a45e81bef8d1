"""The trainer role: the studio's daemon. It mirrors the vault, trains each model, and releases the results.

Only one copy of a studio's home does so at a time. Any other stops all work, says why, and waits.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any

import trio

from peerloom.netflow.base.errors import PeerloomError, UnreachableError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.peer import Peer
from peerloom.node.daemon.settings import Settings
from peerloom.node.studio import Studio
from peerloom.node.studio.leadership import Leadership
from peerloom.trainer.registry import Registry
from peerloom.trainer.training.scheduler import TrainingScheduler

log = logging.getLogger(__name__)

_RETRY_S = 3.0
_FIRST_SYNC_S = 60.0  # A long backlog does not hold up training for longer.
_CHARTER_CHECK_S = 120.0  # Only a fork needs this: the edges pass on every newer charter by themselves.
_SUPERSEDED = (
    "Another copy of the studio's home has taken over, so this trainer has stopped. Shut it down, or make it the "
    "trainer again with `peerloom network take-over`."
)
_KEYS_REPLACED = "The network's keys were replaced on another machine, so this trainer has stopped: {}."


class Trainer:
    def __init__(self, home: Path, seams: Seams, settings: Settings = Settings(), *, learns: bool = True) -> None:  # noqa: B008
        self.studio = Studio(home, seams)
        self._limits = settings.limits
        self._leadership = Leadership(self.studio)
        self._project_status = "waiting for the edges"
        self._has_read_project = False
        self.superseded: str | None = None  # Why this trainer has stopped, if it has.
        self.peer = Peer(self.studio.trust_store, seams, key=self.studio.keys.member, limits=self._limits)
        self.registry = Registry(self.studio)
        self.scheduler = TrainingScheduler(self.studio, learns)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until cancelled. When the studio replaces the trainer's own key, go on under the new one."""
        while True:
            async with trio.open_nursery() as nursery:
                await nursery.start(self.peer.run)
                nursery.start_soon(self._lead, nursery)
                nursery.start_soon(self._train)
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                while self.peer.key == self.studio.keys.member.public and not self._reason_to_stop():
                    await trio.sleep(1)
                nursery.cancel_scope.cancel()
            await self._wait_while_superseded()
            self.peer = Peer(
                self.studio.trust_store, self.studio.seams, key=self.studio.keys.member, limits=self._limits
            )

    def status(self) -> dict[str, Any]:
        return {
            "name": "studio",
            "project_file": self._project_status,
            "superseded": self.superseded,
            "vault": self.studio.vault.status(),
            "datasets": self.scheduler.datasets,
            "training": self.scheduler.status(),
            "models": self.registry.status(),
        }

    def close(self) -> None:
        self.scheduler.close()
        self.registry.close()
        self.studio.close()

    async def _train(self) -> None:
        """A restored home first learns which dataset versions exist. Without the edges, it trains on what it has."""
        with trio.move_on_after(_FIRST_SYNC_S), contextlib.suppress(PeerloomError):
            await self.studio.vault.sync(self.peer)
        await self.scheduler.run(self.peer, self.registry)

    async def _lead(self, nursery: trio.Nursery) -> None:
        """Start the work that signs, once the network's charter names this home. Then look out for a copy."""
        has_started, heartbeats = False, 0
        while True:
            sightings = self.registry.other_heartbeats
            try:
                answers = await self.studio.learn_charter(self.peer)
                if self._reason_to_stop():
                    return
                self._leadership.fulfil_request()
                if answers:
                    self._leadership.start_run()
                if sightings > heartbeats:
                    self._leadership.claim()
                    await self.studio.learn_charter(self.peer)
                if not self._has_read_project:
                    self._project_status, self._has_read_project = self._adopt_project_file(), True
            except (UnreachableError, UsageError, OSError) as error:
                log.debug("the charter will be checked again: %s", error)
                await trio.sleep(_RETRY_S)
                continue
            if not has_started:
                nursery.start_soon(self.studio.vault.follow, self.peer)
                nursery.start_soon(self.registry.run, self.peer)
            has_started, heartbeats = True, sightings
            with trio.move_on_after(_CHARTER_CHECK_S if answers else _RETRY_S):
                while self.registry.other_heartbeats == heartbeats:
                    await trio.sleep(1)

    def _reason_to_stop(self) -> str | None:
        try:
            self.studio.keyring.check_complete(self.studio.trust_store.current)
        except UsageError as error:
            return _KEYS_REPLACED.format(error)
        return _SUPERSEDED if self._leadership.is_superseded() else None

    async def _wait_while_superseded(self) -> None:
        """With no connection, since an edge keeps only one for the trainer's key."""
        while reason := self._reason_to_stop():
            if reason != self.superseded:
                log.error("%s", reason)
                self.superseded = reason
            if reason == _SUPERSEDED:
                with contextlib.suppress(OSError):
                    self._leadership.step_down()
            await trio.sleep(1)
            self.studio.trust_store.reload()
        self.studio.reload_keys()
        self.superseded = None

    def _adopt_project_file(self) -> str:
        """Take up edits made since the last start, and say how that went."""
        if self.studio.project_file is None:
            return "none is known here; name one with `peerloom network update`"
        try:
            if self.studio.update(self.studio.project_file, only_edits=True):
                log.info("adopted the changes in %s", self.studio.project_file)
        except (UsageError, OSError) as error:
            log.warning("going on with the charter as it is: %s", error)
            return f"not adopted: {error}"
        return "adopted"
