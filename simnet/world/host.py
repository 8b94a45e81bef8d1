"""A machine, its disk and the node that runs on it, through any number of stops, crashes and starts."""

import abc
import contextlib
import random
import shutil
import sqlite3
import tempfile
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import trio

from peerloom.netflow.base.errors import PeerloomError, first_cause
from peerloom.netflow.peer import Peer
from peerloom.simnet.transport import Machine, SimSeams
from peerloom.simnet.world.disk import SimDisk
from peerloom.simnet.world.trace import Trace

Ending = Literal["stop", "kill", "power_cut"]

_RESTART_S = 5.0  # As the systemd unit has it.
_AMBUSH_S = 3.0  # How long a crash waits to catch the node in the middle of a write.


@dataclass(frozen=True)
class Site:
    """What all hosts of one simulation share."""

    folder: Path
    seed: int
    trace: Trace
    nursery: trio.Nursery


class Host(abc.ABC):
    peer: Peer  # That of the latest start.

    def __init__(self, site: Site, machine: Machine) -> None:
        self.name, self.machine, self.site = machine.name, machine, site
        self.home = site.folder / machine.name
        self.disk = SimDisk()
        self.rng = random.Random(f"{site.seed}/{machine.name}")
        self.seams = self._new_seams(0.0)
        self.up = False
        self.on_start: list[Callable[[], Awaitable[None]]] = []  # Each runs as a task of the node, after every start.
        self._tasks: trio.Nursery | None = None
        self._scope = trio.CancelScope()
        self._ended = trio.Event()
        self._ended.set()
        self._outage = trio.Lock()
        self._past_counters: Counter[str] = Counter()

    @abc.abstractmethod
    def _open(self, resources: contextlib.ExitStack) -> None:
        """Make the node and its `peer`, and have `resources` close it."""

    @abc.abstractmethod
    async def _launch(self, nursery: trio.Nursery) -> None: ...

    @abc.abstractmethod
    def cloned(self, machine: Machine) -> contextlib.AbstractAsyncContextManager["Host"]:
        """For the length of the block, a copy of the home also runs on another machine."""

    def _backed_up(self) -> Callable[[], None]:
        """Called when a backup is made. What it returns is called when the home has gone back to that backup."""
        return lambda: None

    def _lost_power(self) -> None:  # noqa: B027
        """Give up whatever was promised only while the machine stayed on."""

    @property
    def counters(self) -> Counter[str]:
        """Over all of its starts."""
        return self._past_counters + (self.peer.counters if self.up else Counter())

    @property
    def task_count(self) -> int:
        def count(nursery: trio.Nursery) -> int:
            return sum(1 + sum(map(count, task.child_nurseries)) for task in nursery.child_tasks)

        return count(self._tasks) if self.up and self._tasks else 0

    def note(self, event: str, **facts: object) -> None:
        self.site.trace.note(self.name, event, **facts)

    def start_soon(self, work: Callable[..., Awaitable[object]], *arguments: object) -> None:
        """Run `work` inside the node's process, so that it ends with it. Does nothing while the node is down."""
        if self.up and self._tasks:
            self._tasks.start_soon(work, *arguments)

    async def call(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Wait for the node to be up, and run `work` inside it. None if the node goes down first.

        An error goes to the caller, and does not stop the node.
        """
        done, scope, results = trio.Event(), trio.CancelScope(), [None]
        failures: list[Exception] = []

        async def run() -> None:
            try:
                with scope:
                    results[0] = await work()
            except Exception as error:
                failures.append(error)
            finally:
                done.set()

        while not self.up:
            await trio.sleep(1)
        self.start_soon(run)
        try:
            await done.wait()
        finally:
            scope.cancel()
        if failures:
            raise failures[0]
        return results[0]

    async def start(self) -> None:
        """Returns after the first try. A node that cannot start, or that fails, is started again, as by systemd."""
        if self._ended.is_set():
            self._scope, self._ended = trio.CancelScope(), trio.Event()
            self.machine.boot()
            await self.site.nursery.start(self._supervise)

    async def stop(self, how: Ending = "stop") -> None:
        """End the node: cleanly, as by `kill -9`, or by a power cut. A crash strikes during a write if one comes."""
        image = self.home.with_name(f"{self.name}.image")

        def strike() -> None:
            self.disk.before_sync = lambda: None
            if how != "stop":
                self.disk.photograph(self.home, image, self.rng if how == "power_cut" else None)
            if how == "power_cut":
                self.machine.crash()
                self._lost_power()
            elif how == "kill":
                self.machine.reset()
            self._went_down()
            self._scope.cancel()
            self.note(how)

        if self._ended.is_set():
            return
        with trio.CancelScope(shield=True):
            if how != "stop":
                self.disk.before_sync = strike
                with trio.move_on_after(self.rng.uniform(0, _AMBUSH_S)):
                    await self._ended.wait()
            if not self._scope.cancel_called:
                strike()
            await self._ended.wait()
        if how != "stop":
            shutil.rmtree(self.home)
            image.rename(self.home)
        if how == "power_cut":
            self.disk.settle(self.home)

    @contextlib.asynccontextmanager
    async def down(self, how: Ending = "stop") -> AsyncIterator[None]:
        """Down for the length of the block. Outages of one host take turns."""
        async with self._outage:
            await self.stop(how)
            try:
                yield
            finally:
                if not self.site.nursery.cancel_scope.cancel_called:
                    with trio.CancelScope(shield=True):
                        await self.start()

    async def copy_home(self, target: Path) -> None:
        """Copy the home as it is at one instant, as a snapshot of its file system would."""
        async with self._outage:  # A crash replaces the home.
            self.disk.photograph(self.home, target, None)

    @contextlib.asynccontextmanager
    async def undone(self) -> AsyncIterator[None]:
        """Make a backup, and restore it when the block ends: the node forgets all that it did meanwhile."""
        with tempfile.TemporaryDirectory(dir=self.site.folder) as folder:
            await self.copy_home(backup := Path(folder, "backup"))
            went_back = self._backed_up()
            yield
            async with self.down():
                shutil.rmtree(self.home)
                backup.rename(self.home)
                self.disk.settle(self.home)
                self.note("restored")
                went_back()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run on a home that is already there, for the length of the block. The machine then goes for good."""
        self.disk.settle(self.home)
        with trio.CancelScope(shield=True):
            await self.start()
        try:
            yield
        finally:
            if not self.site.nursery.cancel_scope.cancel_called:
                await self.stop()

    async def restart(self) -> None:
        async with self.down():
            pass

    def _new_seams(self, clock_error_s: float) -> SimSeams:
        seams = SimSeams(self.rng.randbytes(16), self.machine, clock_error_s)
        seams.disk = self.disk
        return seams

    def _went_down(self) -> None:
        self._past_counters, self.up = self.counters, False

    async def _supervise(self, task_status: trio.TaskStatus[None]) -> None:
        try:
            with self._scope:
                while True:
                    running = False
                    try:
                        self.seams = self._new_seams(self.seams.clock_error_s)
                        with contextlib.ExitStack() as resources:
                            self._open(resources)
                            async with trio.open_nursery() as self._tasks:
                                await self._launch(self._tasks)
                                self.up = running = True
                                self.note("start")
                                for work in self.on_start:
                                    self._tasks.start_soon(work)
                                task_status.started()
                                task_status = trio.TASK_STATUS_IGNORED
                    except Exception as raised:
                        self._failed(first_cause(raised), running)
                    task_status.started()
                    task_status = trio.TASK_STATUS_IGNORED
                    await trio.sleep(_RESTART_S)
        finally:
            self._ended.set()

    def _failed(self, error: BaseException, running: bool) -> None:
        self._went_down()
        self.note("failed", error=type(error).__name__)
        no_room = not self.disk.free_bytes(self.home) and isinstance(error, OSError | PeerloomError | sqlite3.Error)
        if (running and not self._scope.cancel_called) or not no_room:
            detail = "".join(traceback.format_exception(error, limit=-4))
            self.site.trace.violate("no_crash", f"{self.name} stopped by itself: {detail}")
