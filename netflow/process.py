"""What the daemons and the sidecar share as processes: the status that they report, and leaving with their game."""

import contextlib
from typing import Any, Protocol

import psutil
import trio

from peerloom.netflow.peer import Peer

_PROCESS_CHECK_S = 1.0


class Node(Protocol):
    """A role's long-lived object. `run` reports that it has started once it can be reached."""

    peer: Peer

    async def run(self, task_status: trio.TaskStatus[None] = ...) -> None: ...
    def status(self) -> dict[str, Any]: ...
    def close(self) -> None: ...


def full_status(role: str, node: Node) -> dict[str, Any]:
    trust = node.peer.trust_store.current
    network = {"name": trust.charter.name, "id": trust.network.hex(), "charter": ".".join(map(str, trust.order))}
    peer = node.peer.status()
    counters = dict(sorted(peer.pop("counters").items()))
    tasks = trio.lowlevel.current_statistics().tasks_living
    return {"role": role, "network": network, **node.status(), "tasks": tasks, "peer": peer, "counters": counters}


async def until_process_ends(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and (psutil.WINDOWS or process.status() != psutil.STATUS_ZOMBIE):
            await trio.sleep(_PROCESS_CHECK_S)
