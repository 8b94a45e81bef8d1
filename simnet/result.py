"""What a run leaves behind: its verdict, its trace, and figures over time."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import trio

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.simnet.transport import Machine
from peerloom.simnet.world.network import Network
from peerloom.simnet.world.trace import Trace, Violation

_SAMPLE_EVERY_S = 1.0
_COPIES_EVERY = 5  # Samples. Counting copies reads every edge's index.
_SPREAD_WINDOW_S = 1.5  # What the studio sends this long after `publish` is counted as the cost of the release.


class Moment(NamedTuple):
    at_s: float
    copies: dict[int, int]  # How many shards have each number of copies on edges that are up.
    adoption: dict[str, int]  # How many games run each release.
    sent_bytes: dict[str, int]  # So far, by role.


@dataclass
class Result:
    seed: int
    nodes: int
    trace: Trace
    virtual_seconds: float
    samples: int  # Acknowledged, and not forgotten.
    counters: dict[str, int]  # Summed over all nodes and all their starts.
    releases: list[dict[str, Any]]
    moments: list[Moment]
    wall_seconds: float = 0.0

    @property
    def violations(self) -> list[Violation]:
        return self.trace.violations

    @property
    def ok(self) -> bool:
        return not self.violations

    def summary(self) -> dict[str, Any]:
        keys = ("ok", "seed", "nodes", "virtual_seconds", "wall_seconds", "samples", "releases", "counters")
        return {key: getattr(self, key) for key in keys} | {"violations": [each._asdict() for each in self.violations]}


class RunRecorder:
    def __init__(self, net: Network) -> None:
        self._net = net
        self._moments: list[Moment] = []
        self._studio_sent: list[tuple[float, int]] = []
        net.internet.taps.append(self._tap)

    async def run(self) -> None:
        copies: dict[int, int] = {}
        while True:
            if len(self._moments) % _COPIES_EVERY == 0:
                copies = self._copies()
            self._moments.append(self._moment(copies))
            await trio.sleep(_SAMPLE_EVERY_S)

    def result(self) -> Result:
        net = self._net
        return Result(
            seed=net.site.seed,
            nodes=len(net.hosts),
            trace=net.site.trace,
            virtual_seconds=round(trio.current_time(), 3),
            samples=sum(game.ledger.acknowledged.total() for game in net.games),
            counters=dict(sorted(sum((host.counters for host in net.hosts), Counter[str]()).items())),
            releases=self._releases(),
            moments=[*self._moments, self._moment(self._copies())],
        )

    def _tap(self, sender: Machine, receiver: Machine, data: bytes) -> None:
        if sender is self._net.studio.machine:
            self._studio_sent.append((trio.current_time(), len(data)))

    def _copies(self) -> dict[int, int]:
        held = (edge.node.edge_vault.store.blobs.of_kind(BlobKind.SHARD) for edge in self._net.edges if edge.up)
        return dict(Counter(Counter(stored.cid for shards in held for stored in shards).values()))

    def _moment(self, copies: dict[int, int]) -> Moment:
        net = self._net
        runs = (f"{model} {each.release}" for game in net.games for model, each in game.assignments.items())
        sent: Counter[str] = Counter()
        for name, machine in net.internet.machines.items():
            sent[name.partition("-")[0]] += machine.sent_bytes
        return Moment(trio.current_time(), copies, dict(Counter(runs)), dict(sent))

    def _releases(self) -> list[dict[str, Any]]:
        """For each `publish`: how long until 99% of the games ran it, and how much the studio sent meanwhile."""
        events, releases = self._net.site.trace.events, []
        sizes = {event["version"]: event["payload_bytes"] for event in events if event["event"] == "published"}
        for publish in (event for event in events if event["event"] == "publish"):
            first: dict[str, float] = {}
            for event in events:
                if event["event"] == "runs" and event["version"] == publish["version"]:
                    first.setdefault(event["node"], event["at_s"] - publish["at_s"])
            needed = math.ceil(0.99 * len(self._net.games))
            window = (size for at_s, size in self._studio_sent if 0 <= at_s - publish["at_s"] + 1e-6 < _SPREAD_WINDOW_S)
            took_s = round(sorted(first.values())[needed - 1], 3) if len(first) >= needed > 0 else None
            releases.append(
                {
                    "version": publish["version"],
                    "payload_bytes": sizes.get(publish["version"]),
                    "on_99_percent_s": took_s,
                    "studio_sent_bytes": sum(window),
                }
            )
        return releases
