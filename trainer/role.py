"""The trainer role: the studio's daemon. It mirrors the vault, teaches each model, and releases the results."""

import logging
from pathlib import Path
from typing import Any

import trio

from peerloom.netflow.errors import UsageError
from peerloom.netflow.peer import Peer
from peerloom.netflow.seams import Seams
from peerloom.node.daemon.settings import Settings
from peerloom.node.studio import Studio
from peerloom.trainer.registry import Registry
from peerloom.trainer.school import School

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, home: Path, seams: Seams, settings: Settings = Settings(), *, learns: bool = True) -> None:  # noqa: B008
        self.studio = Studio(home, seams)
        self._limits = settings.limits
        self._project_problem = self._adopt_project_file()
        self.peer = Peer(self.studio.trust, seams, key=self.studio.keys.member, limits=self._limits)
        self.registry = Registry(self.studio)
        self._school = School(self.studio, self.registry, learns)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until cancelled. When the studio replaces the trainer's own key, go on under the new one."""
        while True:
            async with trio.open_nursery() as nursery:
                await nursery.start(self.peer.run)
                nursery.start_soon(self.studio.vault.follow, self.peer)
                nursery.start_soon(self.registry.run, self.peer)
                nursery.start_soon(self._school.run, self.peer)
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                while self.peer.key == self.studio.keys.member.public:
                    await trio.sleep(1)
                nursery.cancel_scope.cancel()
            self.peer = Peer(self.studio.trust, self.studio.seams, key=self.studio.keys.member, limits=self._limits)

    def status(self) -> dict[str, Any]:
        return {
            "name": "studio",
            "project_file": self._project_problem or "adopted",
            "vault": self.studio.vault.status(),
            "datasets": self._school.datasets,
            "training": self._school.status(),
            "models": self.registry.status(),
        }

    def close(self) -> None:
        self._school.close()
        self.registry.close()
        self.studio.close()

    def _adopt_project_file(self) -> str | None:
        """Take up edits made since the last start. Return why not, if they cannot be."""
        if self.studio.project_file is None:
            return "none is known here; name one with `peerloom network update`"
        try:
            if self.studio.update(self.studio.project_file):
                log.info("adopted the changes in %s", self.studio.project_file)
        except UsageError as error:
            log.warning("going on with the charter as it is: %s", error)
            return f"not adopted: {error}"
        return None
