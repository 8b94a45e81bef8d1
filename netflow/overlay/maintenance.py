"""The background work that keeps a peer in the network: redialling edges, and syncing charters and addresses."""

import contextlib
import logging

import trio

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.tasks import Signal, repeat
from peerloom.netflow.links.connection import Connection
from peerloom.netflow.links.manager import ConnectionManager
from peerloom.netflow.overlay.sync import CharterSync

logger = logging.getLogger(__name__)

_REDIAL_S_MAX = 15.0
_STEADY_S = 10.0  # A connection that lasted this long resets the backoff.
_HEAD_START_S = 0.25  # The edge with the higher key waits this long, so that two seldom dial each other at once.
_MEMBER_SYNC_S = 60.0
_NON_MEMBER_SYNC_S = 300.0
_FILE_CHECK_S = 2.0
_BATCH_PAUSE_S = 0.2  # Changes that come in a burst are synced together.


class OverlayMaintenance:
    def __init__(self, manager: ConnectionManager, sync: CharterSync, seams: Seams) -> None:
        self._manager = manager
        self._sync = sync
        self._rng = seams.rng
        self._changed = Signal()
        self._edge_changed: dict[bytes, Signal] = {}  # One for each edge that we stay connected to.
        manager.on_change.append(self._wake)

    def note_change(self) -> None:
        """The charter or an address has changed."""
        self._changed.fire()

    def _wake(self, key: bytes) -> None:
        if key in self._edge_changed:
            self._edge_changed[key].fire()

    def _member_connections(self) -> list[Connection]:
        keys = [member.key for member in self._manager.trust_store.current.charter.members]
        return [connection for key in keys if (connection := self._manager.best_connection(key))]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._sync_periodically)
            if not self._manager.stays_connected:
                return
            nursery.start_soon(self._watch_file)
            while True:
                for edge in self._manager.trust_store.current.edges:
                    if edge.key != self._manager.key and edge.key not in self._edge_changed:
                        self._edge_changed[edge.key] = Signal()
                        nursery.start_soon(self._stay_connected, edge.key)
                await self._changed.wait()
                for signal in self._edge_changed.values():
                    signal.fire()
                for connection in self._member_connections():
                    nursery.start_soon(self._try_sync, connection)
                await trio.sleep(_BATCH_PAUSE_S)

    async def _stay_connected(self, key: bytes) -> None:
        backoff = Backoff(0.25, _REDIAL_S_MAX)
        if self._manager.key > key and self._manager.addresses_of(self._manager.key):
            await trio.sleep(_HEAD_START_S)

        async def connect() -> bool:
            started = trio.current_time()
            await self._manager.connect(key)
            while self._manager.best_connection(key) is not None:
                await self._edge_changed[key].next.wait()
            if trio.current_time() - started > _STEADY_S:
                backoff.reset()
            return False  # Even after a steady connection, wait the first delay, so that peers do not redial at once.

        async def wait(delay_s: float) -> None:
            addresses = self._manager.addresses_of(key)
            with trio.move_on_after(delay_s):
                while self._manager.best_connection(key) is None and self._manager.addresses_of(key) == addresses:
                    await self._edge_changed[key].next.wait()

        await repeat(
            connect,
            backoff,
            self._rng,
            on_error=lambda error: logger.log(logging.DEBUG if backoff.failures else logging.INFO, "%s", error),
            wait=wait,
            until=lambda: all(edge.key != key for edge in self._manager.trust_store.current.edges),
        )
        del self._edge_changed[key]

    async def _try_sync(self, connection: Connection) -> None:
        had_idle = bool(connection.idle_streams)
        with contextlib.suppress(PeerloomError):
            await self._sync.run_with(connection)
        if connection.idle_streams and not had_idle:
            connection.idle_streams.pop().end()  # Syncs are rare, and an open stream costs the other end a task.

    async def _sync_periodically(self) -> None:
        period_s = _MEMBER_SYNC_S if self._manager.stays_connected else _NON_MEMBER_SYNC_S
        while True:
            await trio.sleep(period_s * self._rng.uniform(0.5, 1.5))
            if connections := self._member_connections():
                await self._try_sync(self._rng.choice(connections))

    async def _watch_file(self) -> None:
        """Adopt a charter that another process of this home has written."""
        seen = None
        while True:
            try:
                status = self._manager.trust_store.path.stat()
                if seen != (seen := (status.st_ino, status.st_mtime_ns, status.st_size)):
                    self._manager.trust_store.reload()
            except (OSError, PeerloomError) as error:
                logger.debug("cannot reload the network file: %s", error)
            await trio.sleep(_FILE_CHECK_S)
