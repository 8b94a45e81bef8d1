"""Makes a device run what its releases say: builds the versions that it lacks, and writes the assignments and values.

A model's assignment changes only to a version that is stored and checked. Until then the last good one stays.
"""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio
from msgspec.structs import replace

from peerloom.netflow.base.errors import MalformedError, PeerloomError
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.netflow.base.tasks import Signal, repeat
from peerloom.netflow.peer import Peer
from peerloom.node.models import Assignment, read_assignments, write_assignments
from peerloom.node.models.values import read_values, write_values
from peerloom.node.models.version import Signature
from peerloom.node.releases.experiment import VALUES_RELEASE
from peerloom.node.releases.format import EARLIER_MAX, Release
from peerloom.node.releases.receiver import ReleaseReceiver
from peerloom.node.sidecar.releases.builder import Builder
from peerloom.node.sidecar.releases.cohorts import choices, values_of

log = logging.getLogger(__name__)

_FORMER_KEPT = 2  # Versions of a model kept after they stop running, so that a rollback needs no download.
_OFFLINE_AFTER_S = 10.0  # Until then, a device waits for an edge to tell the time rather than trust its own clock.
_WRITE_RETRY_S = 5.0


class Assigner:
    def __init__(
        self, folder: Path, peer: Peer, receiver: ReleaseReceiver, builder: Builder, changed: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._peer = peer
        self._receiver = receiver
        self._trusted = receiver.trusted
        self._builder = builder
        self._changed = changed
        try:
            self.assignments = read_assignments(folder)
        except MalformedError as error:
            log.warning("the assignments are damaged, and will be written again: %s", error)
            self.assignments = {}
        self._releases = {name: release for name, (release, _) in self._trusted.releases.items()}
        self._values = read_values(folder)
        self._secret = b""
        self._ready: dict[str, Signature] = {}  # Versions checked since this start.
        self._refused: dict[tuple[str, str], str] = {}  # Why, by model and version. A new release gets a new try.
        self._delayed: dict[str, str] = {}  # Why a model's build is being retried.
        self._recent: dict[str, list[str]] = {}
        self._building: tuple[str, str, trio.CancelScope] | None = None
        self._started = math.inf
        self._wake, self._to_build = Signal(), Signal()

    def update(self, release: Release | None, payloads: dict[bytes, bytes]) -> None:
        """Act on a new release, which the receiver has saved. `release` is None when only a heartbeat arrived."""
        if release is not None:
            self._releases[release.model] = release
            self._refused = {key: why for key, why in self._refused.items() if key[0] != release.model}
            listed = {step.cid for each in self._releases.values() for step in each.steps}
            self._builder.payloads = {cid: data for cid, data in self._builder.payloads.items() if cid in listed}
            if self._building and self._building[0] == release.model:
                _, version, scope = self._building
                if version not in (*release.plan.versions, *(step.base for step in release.steps)):
                    scope.cancel()
        self._builder.payloads |= payloads
        self._wake.fire()
        self._to_build.fire()

    async def run(self) -> None:
        self._started = trio.current_time()
        self._secret = await self._cohort_secret()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_building)
            while True:
                wake = self._wake.next
                waits_s = [self._until_due_s(release) for release in self._current()]
                deadline = trio.current_time() + min((wait_s + 0.001 for wait_s in waits_s if wait_s), default=math.inf)
                if not await self._assign():
                    deadline = trio.current_time() + _WRITE_RETRY_S
                with trio.move_on_at(deadline):
                    await wake.wait()

    def status(self) -> dict[str, Any]:
        report = {}
        for name in dict.fromkeys(each for each in (*self._releases, *self.assignments) if each != VALUES_RELEASE):
            release, assignment = self._releases.get(name), self.assignments.get(name)
            order = release and release.plan.scheduled
            report[name] = {
                "version": assignment and assignment.version,
                "release": release and release.number,
                "in_trial": bool(assignment and assignment.unit),
                "scheduled": order
                and {"version": order.version, "at": order.at, "ready": order.version in self._ready},
                "refused": {version: why for (model, version), why in self._refused.items() if model == name},
                "delayed": self._delayed.get(name),
            }
        return report

    async def _cohort_secret(self) -> bytes:
        path = self._folder / "cohort.key"
        secret = path.read_bytes() if path.exists() else b""
        if len(secret) != 32:
            secret = self._peer.seams.rng.randbytes(32)
            await self._receiver.write(self._peer.seams.disk.write, path, secret)
        return secret

    def _current(self) -> list[Release]:
        return [release for release in self._releases.values() if self._trusted.is_current(release)]

    def _until_due_s(self, release: Release) -> float:
        order, assignment = release.plan.scheduled, self.assignments.get(release.model)
        now = trio.current_time()
        if (
            order is not None
            and assignment
            and (assignment.version, assignment.release) == (order.version, release.number)
        ):
            return 0.0  # A correction of the clock does not switch it back.
        if order is None or (studio_time := self._trusted.studio_time(now)) is None:
            return math.inf
        doubt_s = 0.0 if self._trusted.confirmed else self._started + _OFFLINE_AFTER_S - now
        return max(0.0, order.at - studio_time, doubt_s)

    def _choices(self, release: Release) -> list[tuple[str, bytes]]:
        return choices(release.plan, self._secret, due=self._until_due_s(release) == 0)

    def _is_ready(self, release: Release, version: str) -> bool:
        return self._ready.get(version) == release.signatures[version]

    def _assignment(self, release: Release) -> Assignment | None:
        before = self.assignments.get(release.model)
        for version, unit in self._choices(release):
            if self._is_ready(release, version):
                kept, signatures = [version], release.signatures
                for other in (release.plan.stable, *release.plan.earlier):
                    if other and (self._is_ready(release, other) or (before and other in before.earlier)):
                        kept += [] if any(signatures[each].replaces(signatures[other]) for each in kept) else [other]
                return Assignment(version, release.number, unit, tuple(kept[1 : 1 + EARLIER_MAX]))
        return replace(before, unit=b"") if before and before.release != release.number else before

    async def _assign(self) -> bool:
        """Write the assignments and the values if they have changed. False if the disk refused."""
        wanted = dict(self.assignments)
        wanted |= {release.model: each for release in self._current() if (each := self._assignment(release))}
        for release in self._current():
            if not self._choices(release):  # The studio has handed over to the game's fallback.
                wanted.pop(release.model, None)
        plans = {release.model: release.plan for release in self._current()}
        values = values_of(plans[VALUES_RELEASE], self._secret) if VALUES_RELEASE in plans else self._values
        if (wanted, values) == (self.assignments, self._values):
            return True
        if not self._receiver.is_saved and not await self._receiver.save():
            return False  # After a restart, the older saved state would put its release back.
        if values != self._values:
            if not await self._receiver.write(write_values, self._folder, self._peer.seams.disk, values):
                return False
            self._values = values
        if not await self._receiver.write(write_assignments, self._folder, self._peer.seams.disk, wanted):
            return False
        for name, before in self.assignments.items():
            self._remember(name, before.version)
        self.assignments = wanted
        self._changed()
        return True

    def _remember(self, name: str, version: str) -> None:
        self._recent[name] = list(dict.fromkeys([version, *self._recent.get(name, [])]))[: _FORMER_KEPT + 1]

    def _lacking(self) -> list[tuple[Release, str]]:
        """What to build: each model's first choice, and then all that it may need later."""
        first, later = [], []
        for release in self._current():
            plan, chosen = release.plan, [version for version, _ in self._choices(release)]
            spare = (plan.scheduled and plan.scheduled.version, *plan.earlier)
            first += [(release, version) for version in chosen[:1]]
            later += [(release, version) for version in (*chosen[1:], *spare) if version]
        return [
            (release, version)
            for release, version in first + later
            if not self._is_ready(release, version) and (release.model, version) not in self._refused
        ]

    async def _keep_building(self) -> None:
        await repeat(self._build_lacking, Backoff(0.25, 30.0), self._peer.seams.rng, wait=self._to_build.wait)

    async def _build_lacking(self) -> bool:
        """False if some build should be tried again. Otherwise it waits for the next update."""
        failed: list[tuple[Release, str]] = []
        while job := next((job for job in self._lacking() if job not in failed), None):
            if not await self._build(*job):
                failed.append(job)
        if not failed:
            self._delayed.clear()
            await self._to_build.wait()
        return not failed

    async def _build(self, release: Release, version: str) -> bool:
        """Returns False if it should be tried again later."""
        name, assignment = release.model, self.assignments.get(release.model)
        checked = assignment is not None and version in (assignment.version, *assignment.earlier)
        try:
            with trio.CancelScope() as scope:
                self._building = (name, version, scope)
                await self._builder.build(release, version, checked=checked)
                self._ready[version] = release.signatures[version]
                self._remember(name, version)
                self._wake.fire()
                await self._prune()
        except MalformedError as error:
            log.warning("version %s of %r is refused: %s", version[:12], name, error)
            self._peer.counters["release_bad_model"] += 1
            self._refused[name, version] = str(error)
        except (PeerloomError, OSError) as error:
            self._delayed[name] = str(error)
            return False
        finally:
            self._building = None
        return True

    async def _prune(self) -> None:
        keep = {version for versions in self._recent.values() for version in versions}
        keep.update(version for release in self._releases.values() for version in release.plan.versions)
        keep.update(version for each in self.assignments.values() for version in (each.version, *each.earlier))
        self._ready = {version: signature for version, signature in self._ready.items() if version in keep}
        await self._peer.seams.offload(self._builder.store.prune, keep)
