"""Receives release updates for an edge or a device: verifies them, saves them, and penalizes forgeries."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import trio

from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError, PeerloomError, UnreachableError, UntrustedError
from peerloom.netflow.base.rate_limits import TokenBucket
from peerloom.netflow.base.tasks import hedge
from peerloom.netflow.peer import Peer
from peerloom.node.releases.protocol import PAYLOAD, PayloadRequest, ReleaseUpdate
from peerloom.node.releases.trusted import Admitted, RetiredKeyError, TrustedReleases

log = logging.getLogger(__name__)


class ReleaseReceiver:
    def __init__(self, path: Path, peer: Peer) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._peer = peer
        self._refreshes = TokenBucket(rate=0.2, burst=3)  # Any peer can claim to have a newer charter.
        self._saving = trio.Lock()
        self.is_saved = True  # Whether the last `save` worked.
        self.trusted = TrustedReleases(path, peer.trust_store, peer.seams)

    async def admit(self, sender: bytes | None, update: ReleaseUpdate) -> tuple[Admitted, dict[bytes, bytes]]:
        """Verify `update`. Returns what was new, and the payloads that a held release lists, by CID.

        Each refusal is counted. `sender` is penalized for what no honest peer would send.
        """
        peer = self._peer
        await self._learn_charter(update.charter)
        try:
            admitted = self.trusted.admit(update, trio.current_time())
        except RetiredKeyError:
            peer.counters["release_retired_key"] += 1
            raise
        except (MalformedError, UntrustedError) as error:
            reason = "release_untrusted" if isinstance(error, UntrustedError) else "release_malformed"
            self.penalize(None if update.charter > peer.trust_store.current.order else sender, reason)
            raise
        if admitted.heartbeat and self.trusted.heartbeat:
            await self._learn_charter(self.trusted.heartbeat.statement.charter)
        payloads = {cid_of(payload): payload for payload in update.payloads}
        listed = set(self.listed()) if payloads else set()
        if admitted.release and not listed.issuperset(payloads):
            self.penalize(sender, "release_payload_corrupt")
        return admitted, {cid: payload for cid, payload in payloads.items() if cid in listed}

    async def _learn_charter(self, order: tuple[int, int]) -> None:
        if order > self._peer.trust_store.current.order and self._refreshes.take(1, trio.current_time()):
            with contextlib.suppress(PeerloomError):
                await self._peer.refresh_trust()

    def listed(self) -> list[bytes]:
        """The CIDs of the small payloads of the held releases."""
        return [cid for release, _ in self.trusted.releases.values() for cid in release.small_payloads]

    def penalize(self, sender: bytes | None, reason: str) -> None:
        if sender is None or sender == self._peer.key:
            self._peer.counters[reason] += 1
        else:
            self._peer.penalize(sender, reason)

    async def fetch_small(self, cid: bytes, sources: Sequence[bytes]) -> bytes:
        """A verified small payload from the first of `sources` that has it."""

        async def ask(source: bytes) -> bytes:
            payload = (await self._peer.call(source, PAYLOAD, PayloadRequest(cid))).data
            if cid_of(payload) != cid:
                self.penalize(source, "release_payload_corrupt")
                raise MalformedError("the bytes do not match their CID")
            return payload

        found, errors = await hedge(ask, dict.fromkeys(sources), math.inf)
        if not found:
            raise UnreachableError(f"no edge gave a release's payload: {errors[-1] if errors else 'none to ask'}")
        return found[0]

    async def save(self) -> bool:
        """Write the trusted releases, and say whether that worked. With a full disk, the node goes on from memory."""
        async with self._saving:
            data = self.trusted.encoded(trio.current_time())
            self.is_saved = await self.write(self._peer.seams.disk.write, self._path, data)
            return self.is_saved

    async def write(self, work: Callable[..., object], *arguments: object) -> bool:
        """Run a blocking write, and say whether it worked. A failure is logged and counted."""
        try:
            await self._peer.seams.offload(work, *arguments)
        except OSError as error:
            log.warning("cannot store a release: %s", error)
            self._peer.counters["release_not_saved"] += 1
            return False
        return True

    def status(self) -> dict[str, Any]:
        return self.trusted.status(trio.current_time())
