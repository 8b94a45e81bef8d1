"""What the dashboard draws: the node's status, its recent past, and what the edges say of themselves."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import trio

from peerloom.datavault.policy import policy_of
from peerloom.netflow.peer import Peer
from peerloom.node.edge.probes import SUMMARY, EdgeSummary, ask_each
from peerloom.node.http.dashboard.health import edge_problems, problems

_SAMPLE_EVERY_S = 2.0
_SAMPLES_KEPT = 150
_SURVEY_EVERY_S = 1.5  # The edges are asked only while a page is open, and no more often however many are.
_SURVEY_WAIT_S = 2.0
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
            if peer.signing_key and trio.current_time() > self._surveyed_at + _SURVEY_EVERY_S:
                self._edges = {
                    name: msgspec.to_builtins(answer) if isinstance(answer, EdgeSummary) else None
                    for name, answer in (await ask_each(peer, SUMMARY, _SURVEY_WAIT_S)).items()
                }
                self._surveyed_at = trio.current_time()
        status, trust = self._status(), peer.trust_store.current
        others = {name: summary for name, summary in self._edges.items() if summary and name != status.get("name")}
        return {
            "status": status,
            "problems": [problem._asdict() for problem in [*problems(status), *edge_problems(others)[:_BANNERS_MAX]]],
            "history": list(self._history),
            "edges": [{"name": name, "summary": summary} for name, summary in self._edges.items()],
            "copies_target": min(policy_of(trust).copies, len(trust.edges)),
            "free_bytes": peer.seams.disk.free_bytes(self._home),
        }
