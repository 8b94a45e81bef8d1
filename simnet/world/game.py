"""A simulated game with its micro node: the Capture, Device and Shelf of a real one, in one process."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import trio

from peerloom.datavault.schema import schema_of
from peerloom.netflow.charter import Trust
from peerloom.netflow.errors import UsageError
from peerloom.netflow.peer import Peer
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.capture import Capture, DeviceOptions
from peerloom.node.capture.episode import Episode
from peerloom.node.device import Device
from peerloom.node.models import Assignment, Model, Shelf, read_assignments
from peerloom.simnet.transport import Machine
from peerloom.simnet.world.host import Host, Site
from peerloom.simnet.world.ledger import Ledger, build_of, sample_of


class SimGame(Host):
    capture: Capture  # These are those of the latest start.
    device: Device
    shelf: Shelf

    def __init__(self, site: Site, machine: Machine, shipped: Trust, options: DeviceOptions) -> None:
        super().__init__(site, machine)
        self.options = options
        self.ledger = Ledger()
        self.assignments: dict[str, Assignment] = {}
        self.on_assigned: Callable[[SimGame, str, Assignment | None], None] = lambda game, model, before: None
        self._shipped = shipped

    def episode(self, stream: str, player: str | None = None, bot: bool = False) -> Episode:
        """As `MicroNode.episode`. What `record` takes is remembered, and looked for in the dataset at the end."""
        if not self.up:
            raise UsageError(f"{self.name} is down; check `game.up` before it plays")
        episode = self.capture.episode(stream, player, bot)
        record_row, record_packed, layout = episode.record, episode.record_packed, episode.layout

        def record(**values: Any) -> bool:
            if kept := record_row(**values):
                self.ledger.add(sample_of(layout.stream, values))
            return kept

        def record_rows(rows: bytes) -> bool:
            columns: Mapping[str, Any] = layout.codec.unpack(rows)
            samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            kept = [record_packed(rows[at : at + layout.codec.size]) for at in range(0, len(rows), layout.codec.size)]
            for values in itertools.compress(samples, kept):
                self.ledger.add(sample_of(layout.stream, values))
            return all(kept)

        vars(episode).update(record=record, record_packed=record_rows)
        return episode

    def model(self, name: str, fallback: Callable[..., Any] | None = None) -> Model:
        """As `MicroNode.model`. Ask again after a restart."""
        return self.shelf.model(name, fallback)

    async def flush(self) -> bool:
        """True once all that was recorded is acknowledged. False if the game goes down first."""
        return bool(await self.call(self._flush))

    async def forget(self) -> bool:
        """True once the network has accepted the erasure of all that this game has recorded."""
        return bool(await self.call(self._forget))

    async def _flush(self) -> bool:
        waiting = self.ledger.waiting
        samples = list(waiting)
        self.capture.catch_up()
        if not await self.device.flush() or not self.up:
            return False
        if self.ledger.waiting is waiting:  # Else an erasure, or another flush, has dealt with them.
            self.ledger.acknowledged.update(samples)
            self.ledger.waiting = waiting[len(samples) :]
        self.note("flushed", samples=len(samples))
        return True

    async def _forget(self) -> bool:
        if not self.up:
            return False
        try:
            self.capture.ask_erasure()
        except OSError:
            return False
        if not self.up:  # It died while it wrote the request, which may or may not stand.
            self.ledger.acknowledged.clear()
            self.ledger.waiting = []
            return False
        self.ledger.forget()
        self.note("forget")
        await self.device.forgotten()
        return True

    def _open(self, resources: contextlib.ExitStack) -> None:
        self.home.mkdir(exist_ok=True)
        self.peer = Peer(TrustStore(self.home / "network.json", self.disk, self._shipped), self.seams)
        self.shelf = Shelf(self.home / "models")
        self.device = Device(self.home, self.peer, self.options, self._assigned)
        resources.callback(self.device.close)
        self.capture = Capture(
            self.home,
            schema_of(self.peer.trust.trust),
            consent=True,
            build=build_of(self.name),
            shelf=self.shelf,
            options=self.options,
            seams=self.seams,
        )
        resources.callback(self.capture.close)
        self.capture.on_backlog = self.device.wake

    async def _launch(self, nursery: trio.Nursery) -> None:
        await nursery.start(self.peer.run)
        nursery.start_soon(self.device.run)
        self._read_assignments()

    def _lost_power(self) -> None:
        self.ledger.waiting = []

    def _assigned(self) -> None:
        if self.up:
            self.shelf.refresh()
            self._read_assignments()

    def _read_assignments(self) -> None:
        before, self.assignments = self.assignments, read_assignments(self.home / "models")
        for model, assignment in self.assignments.items():
            if assignment != before.get(model):
                self.note("runs", model=model, release=assignment.release, version=assignment.version[:12])
                self.on_assigned(self, model, before.get(model))
