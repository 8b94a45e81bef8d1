"""Noticing that two daemons run with one edge's key, as when a home or a virtual machine has been copied.

The network counts them as one edge, and reaches now one and now the other. Each daemon draws a process id when it
starts, and sends it when it reads a journal. After a restart the old id is not heard again, so an id that keeps coming
back after a newer one belongs to a second daemon.
"""

import math
from collections import Counter, defaultdict, deque

import trio

_RETURNS = 2  # One alone could be a request of the last process that was still on its way.
_PROCESSES_KEPT = 8
_REPORTED_S = 600.0  # Longer than an edge takes to read the journals of a hundred others in turn.


class CloneDetector:
    def __init__(self) -> None:
        self._processes: dict[bytes, deque[bytes]] = defaultdict(lambda: deque(maxlen=_PROCESSES_KEPT))
        self._reported_at: dict[bytes, float] = {}

    def heard_from(self, edge: bytes, process: bytes) -> bool:
        """Note a request from this process of an edge. True if it shows that another process has the same key."""
        recent = self._processes[edge]
        if not process or (recent and recent[-1] == process):
            return False
        recent.append(process)
        counts = Counter(recent)
        if cloned := counts[process] > 1 and len(recent) - len(counts) >= _RETURNS:
            self.report(edge)
        return cloned

    def report(self, edge: bytes) -> None:
        self._reported_at[edge] = trio.current_time()

    def is_cloned(self, edge: bytes) -> bool:
        return trio.current_time() - self._reported_at.get(edge, -math.inf) < _REPORTED_S
