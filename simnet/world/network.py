"""The network as a story sees it: its hosts, and the ways to make it larger."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from peerloom.datavault.settings import suggest
from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.invite import accept_invite
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.game import DeviceOptions
from peerloom.node.studio import Studio, create_network
from peerloom.simnet.scenario import Scenario
from peerloom.simnet.transport import Internet, Machine
from peerloom.simnet.world.edge import SimEdge
from peerloom.simnet.world.game import SimGame
from peerloom.simnet.world.host import Host, Site
from peerloom.simnet.world.studio import SimStudio

_SEAL_AFTER_S = 10.0

H = TypeVar("H", bound=Host)


class Network:
    def __init__(self, site: Site, scenario: Scenario) -> None:
        self.site, self.scenario = site, scenario
        self.rng = random.Random(f"{site.seed}/network")
        self.internet = Internet(site.seed)
        self.internet.taps.append(site.trace.tap)
        self._copies = itertools.count(1)
        self.edges: list[SimEdge] = []
        self.games: list[SimGame] = []
        self.on_game: list[Callable[[SimGame], None]] = []  # Called for each new game, before it starts.
        self.studio = SimStudio(site, self.machine("studio", scenario.edge_mbit, behind_nat=True), scenario.train)
        with create_network(scenario.project_file, self.studio.home, self.studio.seams) as studio:
            for _ in range(scenario.edges):
                self._invite(studio)
            self.shipped = studio.trust_store.current  # What games have as their network.json, however old it gets.
        for edge in self.edges:
            TrustStore(edge.home / "network.json", edge.disk, self.shipped)

    @property
    def hosts(self) -> list[Host]:
        return [*self.edges, self.studio, *self.games]

    def select(self, names: str | Iterable[str]) -> list[Host]:
        groups: dict[str, list[Host]] = {"edges": [*self.edges], "games": [*self.games], "all": self.hosts}
        groups |= {host.name: [host] for host in self.hosts}
        names = [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if name not in groups]:
            raise UsageError(f"no node or group is named {unknown[0]!r}; {suggest(unknown[0], groups)}")
        return list(dict.fromkeys(host for name in names for host in groups[name]))

    def machine(self, name: str, mbit: float, *, behind_nat: bool = False, host: str | None = None) -> Machine:
        latency_s = self.scenario.round_trip_ms / 4000
        return self.internet.machine(
            name, host=host, latency_s=latency_s, bytes_per_s=mbit * 10**6 / 8, behind_nat=behind_nat
        )

    async def add_edge(self) -> SimEdge | None:
        """Have the studio admit another edge, and start it. None if the studio cannot just now."""

        async def invite() -> SimEdge | None:
            with contextlib.suppress(OSError, UnreachableError):
                await self.studio.node.learn_charter(self.studio.peer)
                return self._invite(self.studio.node)
            return None

        edge: SimEdge | None = await self.studio.call(invite)
        if edge:
            await edge.start()
        return edge

    async def add_game(self) -> SimGame:
        neighbour = self.games[-1].machine.host if len(self.games) % self.scenario.games_per_address else None
        machine = self.machine(f"game-{len(self.games) + 1}", self.scenario.game_mbit, behind_nat=True, host=neighbour)
        self.games.append(game := SimGame(self.site, machine, self.shipped, DeviceOptions(seal_after_s=_SEAL_AFTER_S)))
        for listener in self.on_game:
            listener(game)
        await game.start()
        return game

    def clone(self, host: H) -> contextlib.AbstractAsyncContextManager[H]:
        """`async with net.clone(net.games[0]) as copy:` runs a copy of a host's home on a new machine."""
        name = f"{host.name}-copy-{next(self._copies)}"
        machine = self.machine(name, host.machine.bytes_per_s * 8e-6, behind_nat=host.machine.behind_nat)
        return cast(contextlib.AbstractAsyncContextManager[H], host.cloned(machine))

    def _invite(self, studio: Studio) -> SimEdge:
        name = f"edge-{len(self.edges) + 1}"
        machine = self.internet.machines.get(name) or self.machine(name, self.scenario.edge_mbit)
        if studio.member(name):  # An earlier invite was cut short.
            studio.revoke(name)
        edge = SimEdge(self.site, machine)
        accept_invite(edge.home, studio.invite(name, "edge", [machine.address()]), edge.disk)
        self.edges.append(edge)
        return edge
