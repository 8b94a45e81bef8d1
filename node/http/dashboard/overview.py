"""What the dashboard draws: the node's status, its recent past, and what the edges say of themselves."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import trio

from peerloom.datavault.policy import policy_of
from peerloom.netflow.home import Home
from peerloom.netflow.peer import Peer
from peerloom.node.edge.probes import SUMMARY, EdgeSummary, ask_each
from peerloom.node.http.dashboard.health import HealthProblem, edge_problems, problems

_SAMPLE_EVERY_S = 2.0
_SAMPLES_KEPT = 150
_SURVEY_EVERY_S = 1.5  # The edges are asked only while a page is open, and no more often however many are.
_ASKED_PER_S = 40  # So a large network is asked less often.
_SURVEY_WAIT_S = 2.0
_MAPPED_EDGES_MAX = 12  # With more, the page draws no links, whose number grows as the square.
_BANNERS_MAX = 3  # For other edges. The table of edges lists the worst off.


class Overview:
    def __init__(self, home: Path, peer: Callable[[], Peer], status: Callable[[], dict[str, Any]]) -> None:
        self._home, self._peer, self._status = home, peer, status
        self._history: deque[dict[str, float]] = deque(maxlen=_SAMPLES_KEPT)
        self._edges: dict[str, Any] = {}
        self._surveyed_at = -math.inf
        self._surveying = trio.Lock()

    async def run(self) -> None:
        while True:
            status = self._status()
            shards = (
                status["vault"]["shards"] if "vault" in status else status["counters"].get("shards_acknowledged", 0)
            )
            sent, received = status["peer"]["sent_bytes"], status["peer"]["received_bytes"]
            self._history.append({"at": trio.current_time(), "shards": shards, "sent": sent, "received": received})
            await trio.sleep(_SAMPLE_EVERY_S)

    async def document(self) -> dict[str, Any]:
        peer = self._peer()
        async with self._surveying:
            pause_s = max(_SURVEY_EVERY_S, len(self._edges) / _ASKED_PER_S)
            if peer.signing_key and trio.current_time() > self._surveyed_at + pause_s:
                self._edges = {
                    name: msgspec.to_builtins(answer) if isinstance(answer, EdgeSummary) else None
                    for name, answer in (await ask_each(peer, SUMMARY, _SURVEY_WAIT_S)).items()
                }
                self._surveyed_at = trio.current_time()
        status, trust = self._status(), peer.trust_store.current
        return {
            **Home(self._home).complete_commands(edges_and_problems(status, self._edges)),
            "status": status,
            "history": list(self._history),
            "copies_target": min(policy_of(trust).copies, len(trust.edges)),
            "free_bytes": peer.seams.disk.free_bytes(self._home),
        }


def edges_and_problems(status: dict[str, Any], summaries: dict[str, Any]) -> dict[str, Any]:
    """`summaries` has None for an edge that gave no answer."""
    elsewhere = edge_problems({name: each for name, each in summaries.items() if each and name != status.get("name")})
    found = [*problems(status), *elsewhere[:_BANNERS_MAX]]
    if len(elsewhere) > _BANNERS_MAX:
        found.append(HealthProblem("More edges have problems. The table of edges lists the worst off first."))
    unlinked = {"linked": None} if len(summaries) > _MAPPED_EDGES_MAX else {}
    edges = [{"name": name, "summary": each and each | unlinked} for name, each in summaries.items()]
    return {"problems": [problem._asdict() for problem in found], "edges": edges}
