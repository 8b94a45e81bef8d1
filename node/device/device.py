"""Spool, seal, outbox, upload.

Two tasks share the outbox. One seals, in rounds: every `seal_after_s`, and whenever it is woken. The other sends
tokens, then shards, so a token never overtakes its shard. Requests to be forgotten come before all else, and need
neither consent nor a network to take effect here.
"""

import logging
import math
import sqlite3
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import trio

from peerloom.datavault.client import erase, upload_many
from peerloom.datavault.shard import read_header
from peerloom.netflow.disk import is_damage
from peerloom.netflow.errors import MalformedError, PeerloomError, RefusedError
from peerloom.netflow.peer import Peer
from peerloom.netflow.rationing import Backoff
from peerloom.netflow.waking import Signal
from peerloom.node.capture.options import DeviceOptions
from peerloom.node.capture.spool.records import secrets_lost
from peerloom.node.capture.wishes import Wishes
from peerloom.node.device.outbox import Outbox
from peerloom.node.releases.follower import Follower

log = logging.getLogger(__name__)

T = TypeVar("T")

_UPLOAD_SHARDS_MAX = 256  # In one request.
_UPLOAD_BYTES = 2**20  # A request stops growing here: eight seconds of a slow uplink.
_TOKENS_MAX = 256
_UNMATCHED_MAX = 256
_GATHER_BYTES_MIN = 2**15
_PAUSE_S = 0.2  # After a failure, however often the game asks for a flush.
_FAULTS = (PeerloomError, OSError, sqlite3.OperationalError)  # The network's and the disk's. Trying again may work.


def _is_shard(data: bytes) -> bool:
    try:
        read_header(data)
    except MalformedError:
        return False
    return True


class Device:
    def __init__(
        self,
        home: Path,
        peer: Peer,
        options: DeviceOptions = DeviceOptions(),  # noqa: B008
        on_models: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_models` is called when the shelf in `home / "models"` has something new."""
        self.ticket: bytes | None = None  # From the studio's login, where uploads need one.
        self.problem = ""  # Why the last attempt to seal or send failed.
        self.unmatched: deque[str] = deque(maxlen=_UNMATCHED_MAX)  # The latest erasures that found nothing, by name.
        self.follower = Follower(home / "models", peer, on_models)
        self._home, self._peer, self._options, self._seams = home, peer, options, peer.seams
        self._wishes = Wishes(home, peer.seams.disk)
        self._outbox = Outbox(home, peer.seams.disk, peer.seams.rng)
        if self._outbox.rebuilt:
            peer.counters["outbox_rebuilt"] += 1
        self._turn = trio.Lock()
        self._to_seal, self._to_send, self._changed = Signal(), Signal(), Signal()
        self._uploads = trio.CancelScope()
        self._asked = self._erased = self._sealed = self._withheld = 0  # Wake-ups, and the last that each step met.
        self._was_online = False
        self._failures = 0
        peer.on_connect.append(self._connected)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.follower.run)
            while True:
                try:
                    async with trio.open_nursery() as tasks:
                        tasks.start_soon(self._keep_sealing)
                        tasks.start_soon(self._keep_sending)
                except* sqlite3.DatabaseError as errors:
                    if not all(map(is_damage, errors.exceptions)):
                        raise
                    await self._rebuild()

    def wake(self) -> int:
        """Look at the spool and the player's wishes now."""
        self._asked += 1
        self._to_seal.fire()
        self._to_send.fire()
        if not self._wishes.consent:
            self._uploads.cancel()
        return self._asked

    async def flush(self) -> bool:
        """Return once all that was spooled is acknowledged. False if some of it is held back for want of consent."""
        asked, outbox = self.wake(), self._outbox
        await self._until(lambda: max(self._sealed, self._withheld) >= asked)
        if self._sealed < asked:
            return False
        newest = outbox.newest_id

        def sent() -> bool:
            return not outbox.shards or outbox.oldest_id > newest

        await self._until(lambda: sent() or not self._wishes.consent)
        return sent()

    async def forgotten(self) -> None:
        """Return once the network has accepted every erasure asked for so far."""
        asked = self.wake()
        await self._until(lambda: self._erased >= asked and not self._outbox.tokens)

    async def last_try(self) -> None:
        """Send what can be sent now. Unlike `flush`, it gives up at the first failure."""
        failures = self._failures
        async with trio.open_nursery() as nursery:

            async def give_up() -> None:
                await self._until(lambda: self._failures > failures)
                nursery.cancel_scope.cancel()

            nursery.start_soon(give_up)
            await self.forgotten()
            await self.flush()
            nursery.cancel_scope.cancel()

    async def erase_here(self) -> None:
        """The part of each waiting erasure that needs no network."""
        for request, erasure in self._wishes.erasures().items():
            if not await self._locked(self._outbox.erase, erasure):
                self.unmatched.append(request.name)
                self._peer.counters["erasures_unmatched"] += 1
            self._wishes.settle(request)
            self._to_send.fire()

    def notice_erasures(self) -> None:
        """Act on a request that another process has left, such as `peerloom forget`."""
        if self._wishes.erasures():
            self.wake()

    def status(self) -> dict[str, Any]:
        outbox = self._outbox
        return {
            "consent": self._wishes.consent,
            "spool_bytes": outbox.spool.held_bytes(),
            "outbox_shards": outbox.shards,
            "outbox_bytes": outbox.bytes,
            "erasure_tokens": outbox.tokens,
            "problem": self.problem or secrets_lost(self._home),
            "releases": self.follower.status(),
        }

    def close(self) -> None:
        self._outbox.close()

    def _connected(self, edge: bytes) -> None:
        if self.problem:
            self.wake()

    async def _rebuild(self) -> None:
        while True:
            try:
                await self._locked(self._outbox.rebuild)
            except _FAULTS as error:
                await self._pause("sealing_deferred", error)
                await trio.sleep(self._options.seal_after_s)
            else:
                self._peer.counters["outbox_rebuilt"] += 1
                return self._changed.fire()

    async def _keep_sealing(self) -> None:
        backoff, gather_bytes = Backoff(), self._options.gather_bytes
        while True:
            delay_s = self._options.seal_after_s
            try:
                await self._seal_round(self._asked, gather_bytes)
                backoff.reset()
                gather_bytes = self._options.gather_bytes
            except _FAULTS as error:
                if not isinstance(error, PeerloomError):  # A disk that is nearly full may take less at a time.
                    gather_bytes = max(_GATHER_BYTES_MIN, gather_bytes // 8)
                delay_s = backoff.delay_s(self._seams.rng)
                await self._pause("sealing_deferred", error)
            self._changed.fire()
            await self._to_seal.wait(delay_s)

    async def _seal_round(self, asked: int, gather_bytes: int) -> None:
        outbox = self._outbox
        newest, refreshed = outbox.spool.newest(), False
        while True:
            await self.erase_here()
            self._erased = asked
            self._changed.fire()
            gathering = await self._locked(outbox.gather, gather_bytes if refreshed else 1)
            if not gathering.empty:
                if not self._wishes.consent:
                    self._withheld = asked
                    return
                if outbox.bytes >= self._options.outbox_bytes:
                    return  # The sending task wakes this one when there is room.
                if not refreshed:
                    await self._refresh_charter()
                    refreshed = True
                    continue
            if self._wishes.erasures():
                continue  # What was gathered may include play from after the request, which must not be erased.
            counts = await self._locked(outbox.seal, gathering, self._peer.trust.trust, self._seams.now())
            self._peer.counters.update(counts)
            if not gathering.empty:
                self._to_send.fire()
            if gathering.exhausted or outbox.cursor[0] > newest:
                self._sealed = asked
                return

    async def _refresh_charter(self) -> None:
        """An old charter may name a revoked key. A recent one will do when the alternative is to drop play."""
        try:
            await self._peer.refresh_trust()
            self._was_online, self.problem = True, ""
        except PeerloomError:
            if not self._was_online or self._outbox.spool.held_bytes() < self._options.spool_bytes // 2:
                raise

    async def _keep_sending(self) -> None:
        backoff = Backoff()
        while True:
            delay_s = math.inf
            try:
                while await self._send_tokens() or await self._send_shards():
                    self.problem = ""
                    backoff.reset()
                    self._changed.fire()
            except _FAULTS as error:
                delay_s = backoff.delay_s(self._seams.rng)
                await self._pause("sending_deferred", error)
            await self._to_send.wait(delay_s)

    async def _send_tokens(self) -> bool:
        if not self._outbox.tokens:
            return False
        tokens = await self._locked(self._outbox.next_tokens, _TOKENS_MAX)
        await erase(self._peer, list(tokens.values()))
        await self._locked(self._outbox.remove_tokens, max(tokens))
        return True

    async def _send_shards(self) -> bool:
        outbox = self._outbox
        if not outbox.shards or not self._wishes.consent or self._wishes.erasures():
            return False
        with trio.CancelScope() as self._uploads:
            shards = await self._locked(outbox.next_shards, _UPLOAD_SHARDS_MAX, _UPLOAD_BYTES)
            sound = [shard for shard in shards.values() if _is_shard(shard)]
            await upload_many(self._peer, sound, self.ticket)
            self._peer.counters["shards_acknowledged"] += len(sound)
            if len(sound) < len(shards):  # No edge would take them, and they would block all later play.
                self._peer.counters["outbox_damaged"] += len(shards) - len(sound)
        if not self._uploads.cancelled_caught:
            was_full = outbox.bytes >= self._options.outbox_bytes
            await self._locked(outbox.remove_shards, max(shards, default=0))
            if was_full:
                self._to_seal.fire()
        return True

    async def _locked(self, work: Callable[..., T], *arguments: object) -> T:
        async with self._turn:
            return await self._seams.offload(work, *arguments)

    async def _pause(self, counter: str, error: Exception) -> None:
        if str(error) != self.problem:
            log.info("%s: %s", counter.replace("_", " "), error)
        self.problem = str(error)
        self._peer.counters[counter] += 1
        self._failures += 1
        self._changed.fire()
        await trio.sleep(max(_PAUSE_S, min(60.0, error.retry_after_s) if isinstance(error, RefusedError) else 0))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.next.wait()
