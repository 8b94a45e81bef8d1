"""Nodes keep running, within bounds."""

from collections.abc import Iterator

from peerloom.netflow.base.limits import Limits
from peerloom.simnet.invariants.base import Invariant

_QUEUED_BYTES_MAX = 2**28
_TASKS_BASE = 150
_TASKS_PER_CONNECTION = 30


class NoCrash(Invariant):
    """No request's handler raises a bug. A node that stops by itself is reported under this name by its host."""

    name = "no_crash"

    def always(self) -> Iterator[str]:
        for host in self.net.hosts:
            if host.up and host.peer.counters["handler_crashed"]:
                yield f"a handler of {host.name} raised an error; the log has its traceback"


class Bounded(Invariant):
    """Queues stay under their caps, and at rest they are empty and tasks are in proportion to connections.

    Memory is judged by what holds it. The size of the process is not, since all nodes share one.
    """

    name = "bounded"

    def always(self) -> Iterator[str]:
        limits = Limits()
        for edge in (edge for edge in self.net.edges if edge.up):
            status = edge.peer.status()
            if status["held_bytes"] > limits.held_bytes_max or status["strangers"] > limits.connections_max:
                yield f"{edge.name} is past its limit on messages in memory or on connections"
            if edge.node.edge_vault.status()["queued_bytes"] > _QUEUED_BYTES_MAX:
                yield f"{edge.name} has queued more than {_QUEUED_BYTES_MAX:,} bytes of copies"
        for game in (game for game in self.net.games if game.up):
            status, options = game.device.status(), game.options
            if status["spool_bytes"] > options.spool_bytes:
                yield f"the spool of {game.name} is past its cap"
            if status["outbox_bytes"] > options.outbox_bytes + options.gather_bytes:
                yield f"the outbox of {game.name} is past its cap"

    def eventually(self) -> Iterator[str]:
        for host in self.net.hosts:
            connections = host.peer.status()["connections"]
            if host.task_count > _TASKS_BASE + _TASKS_PER_CONNECTION * connections:
                yield f"{host.name} has {host.task_count} tasks for {connections} connections"
        for edge in self.net.edges:
            if edge.node.edge_vault.status()["queued_bytes"]:
                yield f"{edge.name} still has copies queued"
        for game in self.net.games:
            if game.device.status()["outbox_shards"] or game.device.status()["erasure_tokens"]:
                yield f"the outbox of {game.name} is not empty"
