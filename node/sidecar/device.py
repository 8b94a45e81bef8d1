"""Spool, seal, outbox, upload.

Three tasks share the outbox. One seals, in rounds: every `seal_after_s`, and whenever it is woken. One sends shards,
and one tokens, so that a long erasure holds up no upload. Requests to be forgotten come before all else, and need
neither consent nor a network to take effect here.

The home may have been restored or copied, so its count of a player's tags is only a lower bound. Sealing and erasing
both ask the network for the rest.
"""

import logging
import sqlite3
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import trio

from peerloom.datavault.client import covers_every_quorum, erase, upload_many
from peerloom.datavault.policy import quorum_of
from peerloom.datavault.shard import read_header
from peerloom.netflow.base.disk import is_damage
from peerloom.netflow.base.errors import MalformedError, PeerloomError, RefusedError, UnreachableError
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.netflow.base.tasks import Signal, background, repeat
from peerloom.netflow.peer import Peer
from peerloom.node.models import check_version
from peerloom.node.sidecar.outbox import Outbox
from peerloom.node.sidecar.releases.builder import ModelCheck
from peerloom.node.sidecar.releases.follower import Follower
from peerloom.node.sidecar.searching import ERASURE_GAP, IDLE_GAP, search_tags
from peerloom.node.spool.options import DeviceOptions
from peerloom.node.spool.privacy import PrivacyRequests
from peerloom.node.spool.records import secrets_lost

log = logging.getLogger(__name__)

T = TypeVar("T")

_UPLOAD_SHARDS_MAX = 256  # In one request.
_UPLOAD_BYTES = 2**20  # A request stops growing here: eight seconds of a slow uplink.
_TOKENS_MAX = 256
_SEARCHES_MAX = 32  # Players at a time.
_UNMATCHED_MAX = 256
_CHECKED_MAX = 2**16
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
        check_model: ModelCheck = check_version,
    ) -> None:
        """`on_models` is called when `home / "models"` has something new."""
        self.ticket: bytes | None = None  # From the studio's login, where uploads need one.
        self.problem = ""  # Why the last attempt to seal or send failed.
        self.unmatched: deque[str] = deque(maxlen=_UNMATCHED_MAX)  # The latest requests that named nobody.
        self.follower = Follower(home / "models", peer, on_models, check_model)
        self._home, self._peer, self._options, self._seams = home, peer, options, peer.seams
        self._privacy = PrivacyRequests(home, peer.seams.disk)
        self._outbox = Outbox(home, peer.seams.disk, peer.seams.rng, peer.seams.hpke_sender)
        if self._outbox.rebuilt:
            peer.counters["outbox_rebuilt"] += 1
        self._turn = trio.Lock()
        self._to_seal, self._to_send, self._to_erase, self._changed = Signal(), Signal(), Signal(), Signal()
        self._checked: set[bytes] = set()  # The players whose tags every edge was asked about in this run.
        self._searched = b""  # The player after whom `_search` goes on. Empty between passes.
        self._recording, self._begun = True, False
        self._uploads = trio.CancelScope()
        # `_asked` counts calls of `wake`. The others name the last call for which that step is done.
        self._asked = self._erased = self._sealed = self._withheld = 0
        self._was_online = False
        self._failures = 0
        peer.on_connect.append(self._connected)

    async def run(self, recording: bool = True) -> None:
        """`recording` says that the home's Capture is open."""
        self._recording = recording
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.follower.run)
            while True:
                try:
                    async with trio.open_nursery() as tasks:
                        tasks.start_soon(self._keep_sealing)
                        tasks.start_soon(self._keep_sending, self._send_shards, self._to_send)
                        tasks.start_soon(self._keep_sending, self._send_tokens, self._to_erase)
                except* sqlite3.DatabaseError as errors:
                    if not all(map(is_damage, errors.exceptions)):
                        raise
                    await self._rebuild()

    def wake(self) -> int:
        """Look at the spool and the player's privacy requests now."""
        self._asked += 1
        self._to_seal.fire()
        self._to_send.fire()
        self._to_erase.fire()
        if not self._privacy.consent:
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

        await self._until(lambda: sent() or not self._privacy.consent)
        return sent()

    async def forgotten(self) -> None:
        """Return once the network has accepted every erasure asked for so far."""
        asked = self.wake()
        await self._until(lambda: self._erased >= asked and not self.erasing)

    @property
    def erasing(self) -> bool:
        """Whether an erasure is done here, and not yet on the network."""
        return self._outbox.searching or bool(self._outbox.tokens)

    async def last_try(self) -> None:
        """Send what can be sent now. Unlike `flush`, it gives up at the first failure."""
        failures = self._failures

        async def give_up() -> None:
            await self._until(lambda: self._failures > failures)
            nursery.cancel_scope.cancel()

        async with background() as nursery:
            nursery.start_soon(give_up)
            await self.forgotten()
            await self.flush()

    async def erase_here(self) -> None:
        """The part of each waiting erasure that needs no network."""
        for request, erasure in self._privacy.erasures().items():
            self._privacy.memory.erase(erasure.player)  # The C library leaves that to its sidecar.
            await self._locked(self._outbox.erase, erasure, request.name)
            self._privacy.settle(request)
            self._searched = b""
            self._checked.clear()
            self._to_send.fire()
            self._to_erase.fire()

    def notice_erasures(self) -> None:
        """Act on a request that another process has left, such as `peerloom forget`."""
        if self._privacy.erasures():
            self.wake()

    def status(self) -> dict[str, Any]:
        outbox = self._outbox
        return {
            "consent": self._privacy.consent,
            "spool_bytes": outbox.spool.held_bytes(),
            "outbox_shards": outbox.shards,
            "outbox_bytes": outbox.bytes,
            "erasure_tokens": outbox.tokens,
            "erasing": self.erasing,
            "problem": self.problem or secrets_lost(self._home),
            "releases": self.follower.status(),
        }

    def close(self) -> None:
        self._outbox.close()

    def _connected(self, edge: bytes) -> None:
        if self.problem:
            self.wake()

    async def _rebuild(self) -> None:
        async def attempt() -> bool:
            try:
                await self._locked(self._outbox.rebuild)
            except _FAULTS as error:
                await self._pause("sealing_deferred", error)
            return self._outbox.rebuilt

        self._outbox.rebuilt = False
        await repeat(attempt, self._options.seal_after_s, until=lambda: self._outbox.rebuilt)
        self._peer.counters["outbox_rebuilt"] += 1
        self._changed.fire()

    async def _keep_sealing(self) -> None:
        gather_bytes = self._options.gather_bytes

        async def attempt() -> bool:
            nonlocal gather_bytes
            try:
                await self._seal_round(self._asked, gather_bytes)
                if self._outbox.searching and not self._searched:
                    raise UnreachableError("too few edges answer to be sure that an erasure has found every shard")
            except _FAULTS as error:
                if not isinstance(error, PeerloomError):  # A disk that is nearly full may take less at a time.
                    gather_bytes = max(_GATHER_BYTES_MIN, gather_bytes // 8)
                await self._pause("sealing_deferred", error)
                return False
            gather_bytes = self._options.gather_bytes
            self._changed.fire()
            await self._to_seal.wait(0 if self._searched else self._options.seal_after_s)
            return True

        await repeat(attempt, Backoff(), self._seams.rng, wait=self._to_seal.wait)

    async def _seal_round(self, asked: int, gather_bytes: int) -> None:
        outbox = self._outbox
        newest, refreshed, offline = outbox.spool.newest(), False, False
        while True:
            await self.erase_here()
            if not self._begun:
                await self._locked(outbox.begin_run, self._recording)
                self._begun = True
            await self._search()
            self._erased = asked
            self._changed.fire()
            builder = await self._locked(outbox.gather, gather_bytes if refreshed else 1)
            if not builder.empty:
                if not self._privacy.consent:
                    self._withheld = asked
                    return
                if outbox.bytes >= self._options.outbox_bytes:
                    return  # The sending task wakes this one when there is room.
                try:
                    if not refreshed:
                        refreshed = True
                        await self._peer.refresh_trust()  # An old charter may name a revoked key.
                        continue
                    if not offline and not await self._check_tags(builder.players):
                        continue
                except PeerloomError:
                    # What was learned earlier in this run will do when the alternative is to drop play.
                    if not self._was_online or outbox.spool.held_bytes() < self._options.spool_bytes // 2:
                        raise
                    offline = True
                    continue
            if self._privacy.erasures():
                continue  # What was gathered may include play from after the request, which must not be erased.
            counts = await self._locked(outbox.seal, builder, self._peer.trust_store.current, self._seams.now())
            self._peer.counters.update(counts)
            if not builder.empty:
                self._to_send.fire()
            if builder.exhausted or outbox.cursor[0] > newest:
                self._sealed = asked
                return

    async def _check_tags(self, players: list[bytes]) -> bool:
        """Make sure that each player's next tag is unused. False if play was erased, and must be gathered again.

        Asked after the spool is read, so a tag that is erased later takes only play from before that erasure with it.
        """
        outbox = self._outbox
        sequences = await self._locked(outbox.sequences, players)
        gaps = [(sequence, 1) for sequence in sequences]
        found = await search_tags(self._peer, gaps, everywhere=not self._checked.issuperset(players))
        if found.edges < quorum_of(self._peer.trust_store.current):
            raise UnreachableError(f"fewer than {quorum_of(self._peer.trust_store.current)} edges answer")
        for player in sorted(found.erased):
            await self._locked(outbox.drop_inherited, player)
            self._peer.counters["erased_by_another_copy"] += 1
        if ends := {each.player: found.ends[each.player] for each in sequences if found.ends[each.player] > each.used}:
            await self._locked(outbox.advance, ends)
            self._peer.counters["tags_used_by_another_copy"] += len(ends)
            self._to_erase.fire()
        if len(self._checked) > _CHECKED_MAX:
            self._checked.clear()
        self._checked.update(players)
        self._was_online, self.problem = True, ""
        return not found.erased

    async def _search(self) -> None:
        """Queue the tokens of shards that other copies of the home have sent, for players who are being erased.

        It takes some of them at a time, so that sealing goes on while a server erases everyone.
        """
        outbox = self._outbox
        searches = await self._locked(outbox.next_searches, self._searched, _SEARCHES_MAX) if outbox.searching else []
        if gaps := [(sequence, IDLE_GAP if idle else ERASURE_GAP) for sequence, idle in searches]:
            found = await search_tags(self._peer, gaps, everywhere=True)
            final = covers_every_quorum(self._peer, found.edges)
            if unmatched := await self._locked(outbox.advance, found.ends, final):
                self.unmatched += unmatched
                self._peer.counters["erasures_unmatched"] += len(unmatched)
            self._to_erase.fire()
        self._searched = gaps[-1][0].player if len(gaps) == _SEARCHES_MAX else b""

    async def _keep_sending(self, send: Callable[[], Awaitable[bool]], signal: Signal) -> None:
        async def attempt() -> bool:
            try:
                sent = await send()
            except _FAULTS as error:
                await self._pause("sending_deferred", error)
                return False
            if sent:
                self.problem = ""
                self._changed.fire()
            else:
                await signal.wait()
            return True

        await repeat(attempt, Backoff(), self._seams.rng, wait=signal.wait)

    async def _send_tokens(self) -> bool:
        if not self._outbox.tokens:
            return False
        tokens = await self._locked(self._outbox.next_tokens, _TOKENS_MAX)
        await erase(self._peer, list(tokens.values()))
        await self._locked(self._outbox.remove_tokens, max(tokens))
        return True

    async def _send_shards(self) -> bool:
        outbox = self._outbox
        if not outbox.shards or not self._privacy.consent or self._privacy.erasures():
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
