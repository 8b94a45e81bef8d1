"""The background work that keeps a peer part of the network: redialling edges, and passing on what it learns."""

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
_HEAD_START_S = 0.25  # Of the lower key, so that two edges seldom dial each other at once.
_MEMBER_SYNC_S = 60.0
_STRANGER_SYNC_S = 300.0
_FILE_CHECK_S = 2.0
_SPREAD_PAUSE_S = 0.2  # News that comes in a burst is passed on together.


class OverlayMaintenance:
    def __init__(self, manager: ConnectionManager, sync: CharterSync, seams: Seams) -> None:
        self._manager = manager
        self._sync = sync
        self._rng = seams.rng
        self._news = Signal()
        self._wakers: dict[bytes, Signal] = {}  # One for each edge that we stay connected to.
        manager.on_change.append(self._wake)

    def note_news(self) -> None:
        """The charter or an address has changed."""
        self._news.fire()

    def _wake(self, key: bytes) -> None:
        if key in self._wakers:
            self._wakers[key].fire()

    def _member_links(self) -> list[Connection]:
        links = (self._manager.best_link(member.key) for member in self._manager.trust_store.current.charter.members)
        return [link for link in links if link is not None]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._sync_now_and_then)
            if not self._manager.stays_connected:
                return
            nursery.start_soon(self._watch_file)
            while True:
                for edge in self._manager.trust_store.current.edges:
                    if edge.key != self._manager.key and edge.key not in self._wakers:
                        self._wakers[edge.key] = Signal()
                        nursery.start_soon(self._stay_connected, edge.key)
                await self._news.wait()
                for waker in self._wakers.values():
                    waker.fire()
                for link in self._member_links():
                    nursery.start_soon(self._try_sync, link)
                await trio.sleep(_SPREAD_PAUSE_S)

    async def _stay_connected(self, key: bytes) -> None:
        backoff = Backoff(0.25, _REDIAL_S_MAX)
        if self._manager.key > key and self._manager.addresses_of(self._manager.key):
            await trio.sleep(_HEAD_START_S)

        async def connect() -> bool:
            started = trio.current_time()
            await self._manager.link_to(key)
            while self._manager.best_link(key) is not None:
                await self._wakers[key].next.wait()
            if trio.current_time() - started > _STEADY_S:
                backoff.reset()
            return False  # Even a steady connection is followed by the first delay, so that peers fall out of step.

        async def wait(delay_s: float) -> None:
            addresses = self._manager.addresses_of(key)
            with trio.move_on_after(delay_s):
                while self._manager.best_link(key) is None and self._manager.addresses_of(key) == addresses:
                    await self._wakers[key].next.wait()

        await repeat(
            connect,
            backoff,
            self._rng,
            on_error=lambda error: logger.log(logging.DEBUG if backoff.failures else logging.INFO, "%s", error),
            wait=wait,
            until=lambda: all(edge.key != key for edge in self._manager.trust_store.current.edges),
        )
        del self._wakers[key]

    async def _try_sync(self, link: Connection) -> None:
        had_spare = bool(link.spare_streams)
        with contextlib.suppress(PeerloomError):
            await self._sync.run_with(link)
        if link.spare_streams and not had_spare:
            link.spare_streams.pop().end()  # The other end would keep a task for a call that comes once in minutes.

    async def _sync_now_and_then(self) -> None:
        period_s = _MEMBER_SYNC_S if self._manager.stays_connected else _STRANGER_SYNC_S
        while True:
            await trio.sleep(period_s * self._rng.uniform(0.5, 1.5))
            if links := self._member_links():
                await self._try_sync(self._rng.choice(links))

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
