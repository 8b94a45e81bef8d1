"""A simulated game with its micro node: the Capture, Device and ModelLoader of a real one, in one process."""

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import trio

from peerloom.datavault.schema import schema_of
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.charter import Trust
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.game import Capture, DeviceOptions
from peerloom.node.game.episode import Episode
from peerloom.node.models import Assignment, Model, ModelLoader, read_assignments
from peerloom.node.sidecar.device import Device
from peerloom.simnet.transport import Machine
from peerloom.simnet.world.host import Host, Site
from peerloom.simnet.world.ledger import SampleLedger, build_of, sample_of


class SimGame(Host):
    capture: Capture  # These are those of the latest start.
    device: Device
    loader: ModelLoader

    def __init__(self, site: Site, machine: Machine, shipped: Trust, options: DeviceOptions) -> None:
        super().__init__(site, machine)
        self.options = options
        self.ledger = SampleLedger()
        self.assignments: dict[str, Assignment] = {}
        self.on_assigned: Callable[[SimGame, str, Assignment | None], None] = lambda game, model, before: None
        self._shipped = shipped
        self._build = build_of(self.name)
        self._original = True  # False for a clone.
        self._erasures_asked = self._erasures_accepted = 0
        self._inherited_erasure = False  # A request came with a backup, and will also erase what was recorded since.
        self._copied = False  # Another copy of the save has run, so this one may learn of an erasure from the network.
        self._clones = 0

    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode:
        """As `MicroNode.episode`. What `record` takes is remembered, and looked for in the dataset at the end."""
        if not self.up:
            raise UsageError(f"{self.name} is down; check `game.up` before it plays")
        episode = self.capture.episode(stream, player, bot)
        record_row, record_packed, layout = episode.record, episode.record_packed, episode.layout

        def record(**values: Any) -> bool:
            if kept := record_row(**values):
                self.ledger.add(self.name, sample_of(layout.stream, values), original=self._original)
            return kept

        def record_rows(rows: bytes) -> bool:
            columns: Mapping[str, Any] = layout.codec.unpack(rows)
            samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            kept = [record_packed(rows[at : at + layout.codec.size]) for at in range(0, len(rows), layout.codec.size)]
            for values in itertools.compress(samples, kept):
                self.ledger.add(self.name, sample_of(layout.stream, values), original=self._original)
            return all(kept)

        vars(episode).update(record=record, record_packed=record_rows)
        return episode

    def model(self, name: str, fallback: Callable[..., Any] | None = None) -> Model:
        """As `MicroNode.model`. Ask again after a restart."""
        model = self.loader.model(name, fallback)
        self.device.follower.report_running(self.loader.status())
        return model

    def value(self, name: str, default: Any = None) -> Any:
        """As `MicroNode.value`."""
        return self.loader.values.get(name, default)

    async def flush(self) -> bool:
        """True once all that was recorded is acknowledged. False if the game goes down first."""
        return bool(await self.call(self._flush))

    async def forget(self) -> bool:
        """True once the network has accepted the erasure of all that this game has recorded."""
        return bool(await self.call(self._forget))

    @contextlib.asynccontextmanager
    async def cloned(self, machine: Machine) -> AsyncIterator["SimGame"]:
        clone = SimGame(self.site, machine, self._shipped, self.options)
        clone.ledger, clone._build, clone._original = self.ledger, self._build, False
        await self.copy_home(clone.home)
        self.ledger.strays |= self.ledger.unsent
        clone._erasures_asked = clone._inherited_erasure = self._erasing
        self._copied = clone._copied = True
        self._clones += 1
        try:
            async with clone.running():
                yield clone
        finally:
            self._clones -= 1
            if clone._erasing or self._erasing:  # A request covers what any copy sends until it is accepted.
                self.ledger.waive()

    @property
    def _erasing(self) -> bool:
        return self._erasures_accepted < self._erasures_asked

    def _backed_up(self) -> Callable[[], None]:
        return functools.partial(self._went_back, self._erasing)

    def _went_back(self, erasing: bool) -> None:
        self.ledger.restore(self.name)
        self._copied = True
        if self._erasing:
            self.ledger.waive()  # Some of its tokens may be on their way.
        self._erasures_accepted, self._inherited_erasure = self._erasures_asked - erasing, erasing
        self.assignments = read_assignments(self.home / "models")

    async def _flush(self) -> bool:
        waiting = self.ledger.waiting[self.name]
        count = len(waiting)
        if not await self.capture.flush(self.device.flush) or not self.up:
            return False
        if self.ledger.waiting[self.name] is waiting:  # Else an erasure, or another flush, has dealt with them.
            self.ledger.acknowledge(self.name, count, original=self._original)
        self.note("flushed", samples=count)
        return True

    async def _forget(self) -> bool:
        if not self.up:
            return False
        try:
            self.capture.ask_erasure()
        except OSError:
            return False
        self._erasures_asked += 1
        self.ledger.erasure_asked = True
        if not self.up:  # It died while it wrote the request, which may or may not stand.
            self.ledger.waive()
            return False
        self.ledger.forget()
        self.note("forget")
        await self._await_erasures()
        return True

    async def _await_erasures(self) -> None:
        asked = self._erasures_asked
        await self.device.forgotten()
        if self._inherited_erasure or self._clones:
            self.ledger.waive()  # It has erased what any copy had sent by the time that it ended.
        if asked == self._erasures_asked:
            self._erasures_accepted, self._inherited_erasure = asked, False
            if self._original:
                self.ledger.confirm_erasures()

    def _open(self, resources: contextlib.ExitStack) -> None:
        self.home.mkdir(exist_ok=True)
        self.peer = Peer(TrustStore(self.home / "network.json", self.disk, self._shipped), self.seams)
        self.loader = ModelLoader(self.home / "models", self._build, self.disk)
        self.device = Device(self.home, self.peer, self.options, self._assigned)
        resources.callback(self.device.close)
        self.capture = Capture(
            self.home,
            schema_of(self.peer.trust_store.current),
            consent=True,
            build=self._build,
            loader=self.loader,
            options=self.options,
            seams=self.seams,
        )
        resources.callback(self.capture.close)
        self.capture.on_backlog = self.device.wake

    async def _launch(self, nursery: trio.Nursery) -> None:
        await nursery.start(self.peer.run)
        nursery.start_soon(self.device.run)
        self._read_assignments()
        if self._erasing:
            nursery.start_soon(self._await_erasures)
        if self._copied and self.ledger.erasure_asked:
            self.ledger.waiting[self.name] = []  # It drops an earlier run's samples if it hears of another's erasure.

    def _lost_power(self) -> None:
        self.ledger.waiting[self.name] = []

    def _assigned(self) -> None:
        if self.up:
            self.loader.refresh()
            self.device.follower.report_running(self.loader.status())
            self._read_assignments()

    def _read_assignments(self) -> None:
        before, self.assignments = self.assignments, read_assignments(self.home / "models")
        for model, assignment in self.assignments.items():
            if assignment != before.get(model):
                self.note("runs", model=model, release=assignment.release, version=assignment.version[:12])
                self.on_assigned(self, model, before.get(model))
