"""A simulated studio. Unless asked to train, it releases only what it is handed."""

import contextlib
import sqlite3
from collections.abc import AsyncIterator
from typing import Any

import trio

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.peer import Peer
from peerloom.node.models import Version
from peerloom.node.studio import Studio
from peerloom.simnet.transport import Machine
from peerloom.simnet.world.host import Host, Site
from peerloom.simnet.world.workload import made_up_version
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.registry import Registry
from peerloom.trainer.registry.admission import Decision, Terms
from peerloom.trainer.role import Trainer

COMMAND_ERRORS = (PeerloomError, OSError, sqlite3.OperationalError)  # What a person is told of, and tries again after.


class SimStudio(Host):
    node: Studio  # These are those of the latest start.
    registry: Registry

    def __init__(self, site: Site, machine: Machine, train: bool) -> None:
        super().__init__(site, machine)
        self.archive_folder = site.folder / "archive"  # Outside the home, so a restore does not take it back.
        self._train = train
        self._signed: set[tuple[str, str]] = set()
        self._clones: list[SimStudio] = []

    @property
    def peer(self) -> Peer:  # type: ignore[override]
        """A trainer makes a new one when it takes over again."""
        return self._trainer.peer

    @property
    def superseded(self) -> str | None:
        return self._trainer.superseded

    @property
    def training(self) -> dict[str, Any]:
        """Each model's training, as `peerloom status` reports it."""
        return self._trainer.scheduler.status()

    async def publish(self, model: str, version: Version, *, everyone: bool = False) -> Decision | None:
        """Release a version, through its rollout unless for `everyone`. None if the studio goes down first."""

        async def submit() -> Decision:
            self.note("publish", model=model, version=version.hash[:12])
            decision = await self.registry.submit(self.peer, model, Candidate(version), None, Terms(everyone))
            self.note("published", model=model, version=version.hash[:12], payload_bytes=decision.payload_bytes)
            return decision

        decision: Decision | None = await self.call(submit)
        return decision

    async def archive(self) -> None:
        """Move every shard that the studio has to the archive, as `peerloom data archive` does."""

        async def move() -> None:
            await self.node.vault.sync(self.peer)
            retention = self.node.vault.retention
            retention.archive(str(self.archive_folder), retention.choose(None, 0))
            self.note("archived")

        await self.call(move)

    async def regain_control(self) -> None:
        """Do what the trainer's status asks of its operator after a restore, or once its copies are gone."""

        async def attend() -> None:
            if self._trainer.superseded and not self._clones:
                async with self.node.visit() as peer:
                    await self.node.learn_charter(peer)
                    self.node.take_over()
                self.note("took_over")
            for model, status in self.registry.status().items():
                if status["problems"] and not self._trainer.superseded:
                    await self.publish(model, made_up_version(self.rng.getrandbits(32)), everyone=True)

        await self.call(attend)

    @contextlib.asynccontextmanager
    async def cloned(self, machine: Machine) -> AsyncIterator["SimStudio"]:
        clone = SimStudio(self.site, machine, self._train)
        await self.copy_home(clone.home)
        clone._signed = self._signed
        self._clones.append(clone)
        try:
            async with clone.running():
                yield clone
        finally:
            self._clones.remove(clone)

    def erased_but_held(self) -> dict[str, set[bytes]]:
        """The erased shards whose samples the trainer still has, by the buffer, cache or file that has them."""
        erased = [event.cid for event in self.node.vault.events() if event.kind == "erased"]
        return self._trainer.scheduler.held_shards(erased)

    def has_signed(self, model: str, version: str) -> bool:
        for studio in (self, *self._clones):
            if (model, version) not in self._signed and studio.up:
                studio._read_log()
        return (model, version) in self._signed

    def newest(self) -> dict[str, dict[str, Any]]:
        """Each model's last log entry. The studio must be up."""
        return {model: self.registry.log(model, limit=1)[0] for model in self.registry.models()}

    def _read_log(self) -> None:
        for model in self.registry.models():
            self._signed.update(
                (model, entry["added"]["version"]) for entry in self.registry.log(model) if entry["added"]
            )

    def _went_down(self) -> None:
        if self.up:
            with contextlib.suppress(sqlite3.ProgrammingError):  # A studio that failed has closed its log.
                self._read_log()
        super()._went_down()

    def _open(self, resources: contextlib.ExitStack) -> None:
        trainer = resources.enter_context(contextlib.closing(Trainer(self.home, self.seams, learns=self._train)))
        self._trainer, self.node, self.registry = trainer, trainer.studio, trainer.registry

    async def _launch(self, nursery: trio.Nursery) -> None:
        await nursery.start(self._trainer.run)
