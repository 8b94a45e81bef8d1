"""The registry as the trainer, the commands and the dashboard use it. Any number of processes may open one home's.

A change is logged and signed first, and sent after. If no edge answers, the next process that reaches one sends it.
Before either, the registry adopts what the network holds, so a restored or second home undoes nothing.
"""

import contextlib
import dataclasses
import itertools
import logging
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from peerloom.netflow.base.errors import PeerloomError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.tasks import repeat
from peerloom.netflow.peer import Peer
from peerloom.node.models import Version
from peerloom.node.releases.experiment import VALUES_RELEASE
from peerloom.node.releases.protocol import HEARTBEAT_EVERY_S
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Candidate, Judge
from peerloom.trainer.registry import orders
from peerloom.trainer.registry.admission import Decision, Terms, admit, obstacle
from peerloom.trainer.registry.backup import Backup
from peerloom.trainer.registry.collapse_guard import CollapseGuard
from peerloom.trainer.registry.controller import Controller
from peerloom.trainer.registry.erasures import unreleased_erasure
from peerloom.trainer.registry.experiments import orders as experiment_orders
from peerloom.trainer.registry.experiments.design import ExperimentDesign
from peerloom.trainer.registry.experiments.monitor import ExperimentMonitor
from peerloom.trainer.registry.experiments.records import running_in
from peerloom.trainer.registry.forgetting import FORGET_EVERY, forget_old_versions
from peerloom.trainer.registry.model_log import LogEntry
from peerloom.trainer.registry.older_builds import builds_left_behind
from peerloom.trainer.registry.play_gate import PlaytestRecord
from peerloom.trainer.registry.publisher import ReleasePublisher
from peerloom.trainer.registry.reconciler import Reconciler
from peerloom.trainer.registry.reports import describe, describe_comparison, describe_record, describe_state
from peerloom.trainer.registry.signer import OutrankedError, ReleaseSigner

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_S = 1.0  # How soon a change by another process, or a new outcome, is noticed.
_CENSUS_EVERY_S = 5.0
_RETRY_S = 3.0


class Registry:
    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._offload = studio.seams.offload
        self._signer = ReleaseSigner(studio)
        self._publisher = ReleasePublisher(studio, self._signer)
        self._backup = Backup(studio, self._signer, self._publisher)
        self._reconciler = Reconciler(studio, self._signer, self._backup)
        self._controller = Controller(studio, self._signer)
        self._guard = CollapseGuard(studio, self._signer)
        self._forgot_at: dict[str, int] = {}  # Each model's release number when old versions were last deleted.
        self.experiments = ExperimentMonitor(studio, self._signer)
        self._refreshing = trio.Lock()
        self._last: dict[str, LogEntry] = {}
        self._reports: dict[str, dict[str, Any]] = {}
        self._decisions: dict[str, str] = {}
        self._problems: dict[str, str] = {}
        self._in_touch_since: float | None = None
        self._note({model: self._signer.known(model) for model in self._signer.history.models()})

    def close(self) -> None:
        self._signer.history.close()

    async def submit(
        self, peer: Peer, name: str, candidate: Candidate, judge: Judge | None = None, terms: Terms | None = None
    ) -> Decision:
        """Gate, diff, sign and push a candidate. `judge` is called in a worker thread.

        With no `terms` it is the trainer's, and gives way to a rollout or a hold. A person's replaces a rollout.
        """
        decision = await self._change(peer, admit, self._studio, name, candidate, judge, terms)
        self._decisions[name] = decision.reason
        left_behind = await self._offload(self._left_behind, name, decision.version) if decision.released else []
        return dataclasses.replace(decision, state=describe_state(self._last[name]) | {"left_behind": left_behind})

    def accepts(self, name: str) -> bool:
        """Whether, at the last check, no rollout or hold kept the trainer's candidates waiting."""
        if not self._reconciler.informed or name in self._signer.unlogged:
            return False
        return name not in self._last or not obstacle(name, self._last[name].state, self._signer.spec(name).rollout)

    def unreleased_erasure(self, name: str, settings: dict[str, Any]) -> str | None:
        """A warning if training with these settings honours an erasure that players' version does not. It blocks."""
        last = self._last.get(name)
        return unreleased_erasure(self._signer.history, name, settings, last.state) if last else None

    def rollbacks(self, name: str) -> tuple[int, bool]:
        """How often the model has been rolled back, and whether that is the last thing that happened. It blocks."""
        last = self._last.get(name)
        return len(self._signer.history.withdrawn(name)), bool(last and last.withdrawn)

    async def promote(
        self, peer: Peer, name: str, version: str | None = None, *, everyone: bool = False
    ) -> dict[str, Any]:
        """Move the rollout, or a named version, to its next stage or to everyone."""
        return describe(await self._change(peer, orders.promote, self._studio.seams, name, version, everyone))

    async def rollback(self, peer: Peer, name: str, to: str | None = None) -> dict[str, Any]:
        """Withdraw the version that is rolling out, or else the stable one. `to` may be "fallback"."""
        return describe(await self._change(peer, orders.roll_back, name, to))

    async def pin(self, peer: Peer, name: str, version: str | None = None) -> dict[str, Any]:
        """Put everyone on one version, by default the stable one, until `unpin`."""
        return describe(await self._change(peer, orders.pin, name, version))

    async def unpin(self, peer: Peer, name: str) -> dict[str, Any]:
        return describe(await self._change(peer, orders.unpin, name))

    def preview(self, name: str, kind: orders.OrderKind, version: str | None) -> dict[str, Any]:
        """The model's state before and after an order, which is not given. It blocks, and raises as the order would."""
        before, after = orders.preview(self._signer, self._studio.seams, name, kind, version)
        return {"before": describe_state(before), "after": describe_state(after)}

    async def schedule(self, peer: Peer, name: str, version: str | None, at: float | None) -> dict[str, Any]:
        """Have nodes fetch a version now and run it from `at`, in seconds since 1970. None cancels."""
        return describe(await self._change(peer, orders.schedule, self._studio.seams, name, version, at))

    async def start_experiment(self, peer: Peer, name: str, design: ExperimentDesign) -> None:
        """Compare versions of the model `name`, or values that games read under it. `experiments` has the results."""
        await self._change(peer, experiment_orders.start, self._studio, name, design)

    async def stop_experiment(self, peer: Peer, name: str, keep: str | None = None) -> None:
        """Give everyone the arm with the letter `keep`, or the "winner", or with None what was live before."""
        await self._change(peer, lambda _: self.experiments.stop(name, keep))

    async def set_value(self, peer: Peer, name: str, value: Any) -> None:
        await self._change(peer, experiment_orders.set_value, self._studio, name, value)

    def models(self) -> list[str]:
        """The names of the models that have a log."""
        return [name for name in self._signer.history.models() if name != VALUES_RELEASE]

    def unsent(self) -> list[str]:
        """The models whose newest release no edge has taken."""
        return [model for model, head in self._signer.history.heads().items() if head.pushed != head.envelope]

    def log(self, name: str, *, at: float | None = None, limit: int | None = None) -> list[dict[str, Any]]:
        """Entries, newest first. With `at`, only the one that was in force then."""
        later, entries = self._signer.known(name), self._signer.history.entries(name)
        if at is None:
            return [describe(entry) for entry in itertools.islice(entries, limit)]
        for entry in entries:
            if entry.at < at + 0.001:
                if later.number > entry.number + 1 and self._signer.spec(name).task_entry.learns_by_playing:
                    raise UsageError(f"the log no longer has the versions of {name!r} that were live then")
                return [describe(entry)]
            later = entry
        return []

    def version(self, name: str, version: str | None = None) -> Version:
        """Any version, exactly as nodes held it. By default, the stable one."""
        last = self._signer.known(name)
        prefix = version if version is not None else last.state.plan.stable or self._signer.history.newest(name)
        return self._signer.weights.version(name, self._signer.history.record(name, prefix).hash)

    def status(self) -> dict[str, Any]:
        """Each model's state, by name."""
        return {
            name: {
                **report,
                "adoption": self._publisher.adoption.get(name, {}),
                "comparison": report["trial"] and describe_comparison(self._controller.comparisons.get(name)),
                "last_candidate": self._decisions.get(name),
                "playtest": PlaytestRecord(self._studio, name).problems(),
                "problems": list(dict.fromkeys(filter(None, [*self._problems.values(), self._signer.problem(name)]))),
            }
            for name, report in self._reports.items()
            if name != VALUES_RELEASE
        }

    @property
    def other_heartbeats(self) -> int:
        """How often the edges were found to hold a heartbeat that this home did not sign."""
        return self._reconciler.other_heartbeats

    async def catch_up(self, peer: Peer, max_age_s: float = 0.0) -> None:
        """Adopt what the network holds, activate what is due, and sign again after a change of key. Nothing is sent.

        The edges are not asked again if they answered within `max_age_s`.
        """
        self._studio.trust_store.reload()
        await self._reconciler.catch_up(peer, max_age_s)
        await self._refresh()

    async def deliver(self, peer: Peer) -> None:
        """Bring the edges up to date with the registry, its backup included."""
        await self.catch_up(peer, _TICK_S)
        await self._push(peer)
        await self._tidy(peer)
        await self._studio.vault.push(peer)

    async def survey(self, peer: Peer) -> None:
        """Fill in what `status` says of adoption and of running stages, in a process that does not `run`."""
        await self._publisher.take_census(peer)
        if trials := [entry for entry in self._last.values() if entry.state.plan.trial]:
            await self._studio.vault.sync(peer)
            await self._offload(self._studio.catalog.refresh)
            for entry in trials:
                await self._offload(self._controller.tally, entry)

    async def run(self, peer: Peer) -> None:
        """Send heartbeats and whatever is unsent, count adoption, steer rollouts and experiments, and back up."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._repeat, self._steer, peer, _TICK_S)
            nursery.start_soon(self._repeat, self._tidy, peer, _CENSUS_EVERY_S)
            nursery.start_soon(self._repeat, self._guard_experiments, peer, _CENSUS_EVERY_S)
            nursery.start_soon(self._repeat, self._count, peer, _CENSUS_EVERY_S)
            nursery.start_soon(self._repeat, self._beat, peer, HEARTBEAT_EVERY_S)

    async def _change(self, peer: Peer, change: Callable[..., T], *arguments: object) -> T:
        await self.catch_up(peer)
        result = await self._offload(change, self._signer, *arguments)
        unsent = await self._offload(self.unsent)
        try:
            if self._studio.trust_store.current.edges:  # Before the first is invited, there is nobody to tell.
                await self._push(peer)
        except OutrankedError as error:
            with contextlib.suppress(PeerloomError):
                await self.catch_up(peer)
            raise OutrankedError(f"the change was not made, so check the model and try again: {error}") from error
        except (UnreachableError, RefusedError) as error:
            later = "do not repeat it: the trainer, or `peerloom model status`, will send it"
            raise UnreachableError(f"the release is signed, but no edge has taken it ({error}); {later}") from error
        finally:
            await self._refresh()
        with contextlib.suppress(UnreachableError, RefusedError):  # `run` or `deliver` tries again.
            await self._tidy(peer)
            if not unsent:  # As for a pin. Other copies of the home read the log when they see the heartbeat.
                await self._publisher.beat(peer)
        return result

    def _left_behind(self, name: str, version: str) -> list[str]:
        after, *before = (entry.state.plan for entry in itertools.islice(self._signer.history.entries(name), 2))
        return builds_left_behind(version, before[0], after, self._signer.signature_of(name)) if before else []

    async def _push(self, peer: Peer) -> None:
        unsent = await self._offload(self.unsent)
        if unsent and not self._reconciler.heard:
            await self.catch_up(peer)  # An edge that has only now come back may know better.
            if peer.edges() and not self._reconciler.heard:
                raise UnreachableError("no edge answers")
        await self._publisher.push(peer)

    async def _refresh(self) -> None:
        async with self._refreshing:  # In turn, so that an older reading never replaces a newer.
            await self._offload(lambda: self._note(self._signer.bring_up_to_date(self._reconciler.heard)))

    def _note(self, last: dict[str, LogEntry]) -> None:
        if last != self._last:
            record, reports = self._signer.history.record, {}
            for model, entry in last.items():
                versions = [describe_record(record(model, version)) for version in entry.state.plan.versions]
                reports[model] = describe_state(entry) | {"versions": versions}
            self._last, self._reports = last, reports

    async def _steer(self, peer: Peer) -> None:
        has_news = set(await self._offload(self.unsent)).difference(self._signer.unlogged)
        await self.catch_up(peer, 0.0 if has_news else _CENSUS_EVERY_S)
        await self._push(peer)
        steerable = [entry for model, entry in self._last.items() if model not in self._signer.unlogged]
        trials = [entry for entry in steerable if entry.state.plan.trial and self._reconciler.informed]
        if trials:
            await self._offload(self._studio.catalog.refresh)
        for entry in trials:
            in_touch_s = 0.0 if self._in_touch_since is None else trio.current_time() - self._in_touch_since
            await self._offload(self._controller.steer, entry, self._publisher.followers, in_touch_s)
            await self._push(peer)
        for entry in steerable:
            if self._signer.spec(entry.model).task_entry.learns_by_playing and self._reconciler.informed:
                await self._offload(self._studio.catalog.refresh)
                await self._offload(self._guard.check, entry.model)
                await self._refresh()
                await self._push(peer)

    async def _guard_experiments(self, peer: Peer) -> None:
        """`_steer` sends the release that stops one."""
        entries = [entry for model, entry in self._last.items() if model not in self._signer.unlogged]
        if running := [record for entry in entries for record in running_in(entry)]:
            await self._offload(self._studio.catalog.refresh)
        if self._reconciler.informed:
            await self._offload(self.experiments.guard, running)

    async def _tidy(self, peer: Peer) -> None:
        live = [version for entry in self._last.values() for version in entry.state.plan.versions]
        await self._offload(self._signer.weights.keep_rebuilt, live)
        for model, entry in self._last.items():
            is_due = abs(entry.number - self._forgot_at.get(model, 0)) >= FORGET_EVERY
            if is_due and entry.record and entry.record.transient:
                self._forgot_at[model] = entry.number
                backed_up = await self._offload(self._backup.recent.entries)
                await self._offload(forget_old_versions, self._signer, model, backed_up)
        if await self._backup.copy(peer):
            await self._studio.vault.push(peer)  # At once, or other copies of the home see a release with no log entry.
        if self._reconciler.informed and not self._signer.unlogged:  # A release that is unknown here may list them.
            await self._publisher.drop_old_payloads(peer)

    async def _count(self, peer: Peer) -> None:
        await self._publisher.take_census(peer)
        if not self._publisher.edges_counted:
            self._in_touch_since = None
        elif self._in_touch_since is None:
            self._in_touch_since = trio.current_time()

    async def _beat(self, peer: Peer) -> None:
        await self.catch_up(peer)
        await self._publisher.beat(peer)

    async def _repeat(self, job: Callable[[Peer], Awaitable[None]], peer: Peer, every_s: float) -> None:
        async def step() -> None:
            await job(peer)
            self._problems.pop(job.__name__, None)
            await trio.sleep(every_s)

        def note(error: Exception) -> None:
            if str(error) not in self._problems.values():
                log.warning("the registry will try again: %s", error)
            self._problems[job.__name__] = str(error)

        await repeat(step, _RETRY_S, catch=(PeerloomError, OSError, sqlite3.OperationalError), on_error=note)
