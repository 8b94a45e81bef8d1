"""Machines and the paths between them. A machine is what `Seams.transport` takes.

Connections behave as TCP does: bytes arrive in order or not at all, a partition delays them until it heals, and a
lost connection is noticed only when something comes back. Bytes take their turn on the sender's uplink, travel for
the sum of both machines' latencies, then take their turn on the receiver's downlink.
"""

import errno
import ipaddress
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import trio

from peerloom.netflow.links.sockets.address import Address
from peerloom.simnet.transport.sockets import MemorySocket

_FIRST_HOST = ipaddress.ip_address("198.18.0.1")  # Reserved for tests by RFC 2544.
_FIRST_FREE_PORT = 40000
_SYN_RETRY_S = 1.0

Cuts = Counter[tuple[str, str]]  # How many partitions stop bytes, by the names of sender and receiver.


class Internet:
    def __init__(self, seed: int | str = 0) -> None:
        self.rng = random.Random(f"internet/{seed}")
        self.machines: dict[str, Machine] = {}
        self.taps: list[Callable[[Machine, Machine, bytes], None]] = []  # Given each sender, receiver and segment.
        self.traffic: Counter[tuple[str, str]] = Counter()  # Bytes sent, by the names of sender and receiver.
        self.listeners: dict[tuple[str, int], MemoryListener] = {}
        self.names: dict[str, str] = {}  # DNS.
        self._cuts: Cuts = Counter()
        self._hosts = itertools.count()

    def machine(
        self,
        name: str,
        *,
        host: str | None = None,
        latency_s: float = 0.0,
        jitter_s: float = 0.0,
        bytes_per_s: float = math.inf,
        behind_nat: bool = False,
    ) -> "Machine":
        """Add a machine. Several may share a `host`, as players behind one router do.

        `latency_s` is one way to the middle of the internet, so the round trip between two alike is four times it.
        """
        if name in self.machines:
            raise ValueError(f"there is already a machine named {name!r}")
        self.machines[name] = Machine(self, name, host or self.new_host(), latency_s, jitter_s, bytes_per_s, behind_nat)
        return self.machines[name]

    def new_host(self) -> str:
        return str(_FIRST_HOST + next(self._hosts))

    def partition(self, side: Iterable["Machine"], other: Iterable["Machine"], *, one_way: bool = False) -> Cuts:
        """Stop all bytes from `side` to `other`, and unless `one_way` also those back."""
        cuts = Counter((source.name, target.name) for source, target in itertools.product(side, other))
        if not one_way:
            cuts.update([pair[::-1] for pair in cuts])
        self._cuts += cuts
        return cuts

    def heal(self, cuts: Cuts | None = None) -> None:
        """End one partition, or all. What was held back is sent now, on the connections that are still open."""
        self._cuts -= self._cuts.copy() if cuts is None else cuts
        for machine in self.machines.values():
            machine.resend()

    def is_cut(self, source: "Machine", target: "Machine") -> bool:
        return (source.name, target.name) in self._cuts or not (source.is_up and target.is_up)

    def delay_s(self, source: "Machine", target: "Machine") -> float:
        jitter_s = source.jitter_s + target.jitter_s
        return source.latency_s + target.latency_s + (self.rng.uniform(0, jitter_s) if jitter_s else 0.0)


@dataclass(eq=False, repr=False)
class Machine:
    """Its latency, jitter and bandwidth may be changed at any time, and its host between runs of its peer."""

    internet: Internet
    name: str
    host: str
    latency_s: float
    jitter_s: float
    bytes_per_s: float  # Each way.
    behind_nat: bool  # Then it can dial, and cannot be dialled.
    segment_bytes: int | None = None  # The most that one read returns.
    is_up: bool = True
    sent_bytes: int = 0
    received_bytes: int = 0
    uplink_free_at: float = 0.0
    downlink_free_at: float = 0.0
    sockets: dict[MemorySocket, None] = field(default_factory=dict)

    def address(self, port: int = 4001) -> str:
        return str(Address.of(self.host, port))

    def stall(self, seconds: float) -> None:
        """Carry nothing new, either way, for a while. Nothing is lost."""
        until = trio.current_time() + seconds
        self.uplink_free_at = max(self.uplink_free_at, until)
        self.downlink_free_at = max(self.downlink_free_at, until)

    def reset(self, other: "Machine | None" = None) -> None:
        """Break its connections, or those with `other`. Both ends see it at once, and unread bytes are lost."""
        for socket in list(self.sockets):
            if other is None or socket.remote.machine is other:
                socket.fail()
                socket.remote.fail()

    def crash(self) -> None:
        """Lose power: tell nobody, and answer nothing until `boot`. Cancel its peer after this, not before."""
        self.is_up = False
        for socket in list(self.sockets):
            socket.vanish()
        for listener in [listener for listener in self.internet.listeners.values() if listener.machine is self]:
            listener.close()

    def boot(self) -> None:
        self.is_up = True
        for machine in self.internet.machines.values():
            machine.resend()

    def resend(self) -> None:
        for socket in list(self.sockets):
            socket.resend()

    async def listen(self, address: Address) -> "MemoryListener":
        await trio.lowlevel.checkpoint()
        if not address.is_wildcard and self.internet.names.get(address.host, address.host) != self.host:
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        taken = self.internet.listeners
        free = (port for port in itertools.count(_FIRST_FREE_PORT) if (self.host, port) not in taken)
        port = address.port or next(free)
        if (self.host, port) in taken:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        taken[self.host, port] = MemoryListener(self, port)
        return taken[self.host, port]

    async def dial(self, address: Address) -> MemorySocket:
        internet = self.internet
        host = internet.names.get(address.host) if address.kind.startswith("dns") else address.host
        if host is None:
            raise OSError(errno.ENOENT, "Name or service not known")
        while True:
            listener = internet.listeners.get((host, address.port))
            at_host = (machine for machine in internet.machines.values() if machine.host == host)
            target = listener.machine if listener else next(at_host, None)
            if target is None or target.behind_nat or internet.is_cut(self, target) or internet.is_cut(target, self):
                await trio.sleep(_SYN_RETRY_S)
                continue
            await trio.sleep(internet.delay_s(self, target) + internet.delay_s(target, self))
            if listener is None:
                raise OSError(errno.ECONNREFUSED, "Connection refused")
            if internet.listeners.get((host, address.port)) is listener and self.is_up:
                ours, theirs = MemorySocket.pair(self, target)
                listener.add(theirs)
                return ours


class MemoryListener:
    def __init__(self, machine: Machine, port: int) -> None:
        self.machine = machine
        self.addresses = [Address.of(machine.host, port)]
        self._place = machine.host, port
        self._backlog: deque[MemorySocket] = deque()
        self._waiting = trio.lowlevel.ParkingLot()

    def add(self, socket: MemorySocket) -> None:
        self._backlog.append(socket)
        self._waiting.unpark_all()

    async def accept(self) -> MemorySocket:
        await trio.lowlevel.checkpoint()
        while not self._backlog:
            await self._waiting.park()
        return self._backlog.popleft()

    def close(self) -> None:
        if self.machine.internet.listeners.get(self._place) is self:
            del self.machine.internet.listeners[self._place]
        while self._backlog:
            self._backlog.popleft().close()
