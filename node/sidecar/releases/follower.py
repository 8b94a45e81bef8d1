"""A device's part in releases: it keeps a feed open to one edge, and leaves an edge that lies, replays or withholds."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import trio

from peerloom.netflow.base.errors import PeerloomError
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.netflow.base.tasks import Signal, background, repeat
from peerloom.netflow.peer import Peer
from peerloom.node.models import check_version
from peerloom.node.releases.protocol import FOLLOW, HEARTBEAT_EVERY_S, REPORT, Following, ReleaseUpdate, Report
from peerloom.node.releases.receiver import ReleaseReceiver
from peerloom.node.sidecar.releases.assigner import Assigner
from peerloom.node.sidecar.releases.builder import Builder, ModelCheck

log = logging.getLogger(__name__)

# A silent edge may be cut off or withholding, or the trainer may be stopped. Each silent edge doubles the patience.
PATIENCE_S = 2.5 * HEARTBEAT_EVERY_S
_PATIENCE_MAX_S = 8 * PATIENCE_S
WITHHOLDING_S = 10.0  # How long an edge may take to send a release that its heartbeat names.
_SAVE_HEARTBEAT_EVERY_S = 240.0


class Follower:
    def __init__(
        self, folder: Path, peer: Peer, on_change: Callable[[], None], check: ModelCheck = check_version
    ) -> None:
        self._peer = peer
        self._receiver = ReleaseReceiver(folder / "releases.bin", peer)
        self._trusted = self._receiver.trusted
        self._builder = Builder(folder, peer, self._receiver, self._sources, check)
        self._assigner = Assigner(folder, peer, self._receiver, self._builder, on_change)
        self._in_game: dict[str, str] = {}  # The version that the game runs, by model.
        self._changed = Signal()
        self._edge: bytes | None = None  # Set once it has answered.
        self._patience_s = PATIENCE_S
        self._saved_at = -math.inf

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._assigner.run)
            await repeat(self._follow_each, Backoff(0.25, 30.0), self._peer.seams.rng)

    def report_running(self, models: Mapping[str, Mapping[str, Any]]) -> None:
        """Have edges count the versions that the game runs, given its `ModelLoader.status()`."""
        running = {name: status["version"] for name, status in models.items() if status["version"]}
        if running != self._in_game:
            self._in_game = running
            self._changed.fire()

    def status(self) -> dict[str, Any]:
        member = self._peer.trust_store.current.member(self._edge) if self._edge else None
        return {
            "edge": member and member.name,
            **self._receiver.status(),
            "fetched_bytes": self._builder.fetched_bytes,
            "models": self._assigner.status(),
        }

    def _sources(self) -> list[bytes]:
        """The edge being followed comes first, and an edge that captures starts with its own relay."""
        trust = self._peer.trust_store.current
        own = [edge.key for edge in trust.edges if edge.key in (self._peer.key, self._edge)]
        return list(dict.fromkeys([*own, *self._peer.edges()]))

    def _running(self) -> dict[str, str]:
        return {name: self._in_game[name] for name in self._trusted.releases if name in self._in_game}

    async def _follow_each(self) -> bool:
        """Follow each edge in turn. False if no feed lasted, so that the next round must wait."""
        tried: list[bytes] = []
        lasted = False
        while edge := next((edge for edge in self._sources() if edge not in tried), None):
            tried.append(edge)
            began = trio.current_time()
            lasted |= await self._follow(edge) and trio.current_time() - began > 1
        return lasted

    async def _follow(self, edge: bytes) -> bool:
        """Follow until the feed breaks or the edge is given up. Returns whether it answered."""
        peer = self._peer
        request = Following(self._trusted.asking(), peer.seams.rng.randbytes(16), self._running())
        silence = trio.CancelScope(deadline=trio.current_time() + self._patience_s)

        async def on_update(update: ReleaseUpdate) -> None:
            self._edge = edge
            if not await self._take(edge, update, silence):
                nursery.cancel_scope.cancel()

        async with background() as nursery:
            nursery.start_soon(self._report, edge, request)
            with silence, contextlib.suppress(PeerloomError):
                await peer.follow(edge, FOLLOW, request, on_update)
        answered, self._edge = self._edge is not None, None
        if answered and silence.cancelled_caught:
            peer.counters["release_withheld" if self._trusted.behind() else "release_edge_silent"] += 1
            self._patience_s = min(2 * self._patience_s, _PATIENCE_MAX_S)
        return answered

    async def _take(self, edge: bytes, update: ReleaseUpdate, silence: trio.CancelScope) -> bool:
        """Returns whether the edge is still worth following."""
        try:
            admitted, payloads = await self._receiver.admit(edge, update)
        except PeerloomError as error:
            log.warning("an edge's release update is refused: %s", error)
            return False
        now = trio.current_time()
        if self._trusted.behind():
            silence.deadline = min(silence.deadline, now + WITHHOLDING_S)
        elif admitted.release or admitted.heartbeat:
            self._patience_s = PATIENCE_S
            silence.deadline = now + PATIENCE_S
        # Saved before it takes effect, so that a restart cannot bring an older release back.
        with trio.CancelScope(shield=True):
            if admitted.release or (admitted.heartbeat and now - self._saved_at > _SAVE_HEARTBEAT_EVERY_S):
                self._saved_at = now
                await self._receiver.save()
        self._assigner.update(admitted.release, payloads)
        if admitted.release:  # Only models with a release are reported.
            self._changed.fire()
        if admitted.older:  # The request said what is held here, so an honest edge sends only what is newer.
            self._receiver.penalize(edge, "release_replayed")
        return not admitted.older and self._peer.trust_store.current.member(edge) is not None

    async def _report(self, edge: bytes, request: Following) -> None:
        """Keep the edge's count of versions in use right. The pause keeps reports out of a release's way."""
        assert request.session is not None
        reported = request.running
        while True:
            changed = self._changed.next
            if self._running() == reported:
                await changed.wait()
            await trio.sleep(self._peer.seams.rng.uniform(1.0, 2.0))
            if (running := self._running()) != reported:
                with contextlib.suppress(PeerloomError):
                    await self._peer.call(edge, REPORT, Report(request.session, running))
                    reported = running
