"""An edge's part in releases: it holds the newest, gossips them, pulls what gossip missed, and feeds them to devices.

A relay checks signatures and order, and never decodes a model. All that it holds can be had again from any other.
"""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import trio
from msgspec.structs import replace

from peerloom.netflow.base.errors import MalformedError, PeerloomError, RefusedError, UntrustedError
from peerloom.netflow.base.rate_limits import Backoff
from peerloom.netflow.base.tasks import Signal, gather, repeat
from peerloom.netflow.base.wire import encode
from peerloom.netflow.methods import GOSSIP_BYTES_MAX, Caller, Empty
from peerloom.netflow.peer import Peer
from peerloom.node.releases import protocol
from peerloom.node.releases.format import SMALL_BYTES_MAX, Release, opened
from peerloom.node.releases.payload_store import PayloadStore
from peerloom.node.releases.protocol import (
    Census,
    Following,
    Held,
    Payload,
    PayloadRequest,
    ReleaseUpdate,
    ReleaseUpdates,
    Report,
    Taken,
)
from peerloom.node.releases.receiver import ReleaseReceiver
from peerloom.node.releases.trusted import Admitted

RECONCILE_EVERY_S = 20.0
_PAYLOAD_WAIT_S = 3.0  # For a payload that is listed and still on its way here.
_UNNAMED_MAX = 16  # Withdrawn and outdated versions that are counted, for each model.
_SOURCES_MAX = 4  # Edges asked for one payload in one round.


class ReleaseRelay:
    def __init__(self, folder: Path, peer: Peer) -> None:
        self._peer = peer
        self._receiver = ReleaseReceiver(folder / "releases.bin", peer)
        self._trusted = self._receiver.trusted
        self._files = PayloadStore(folder / "payloads", peer.seams.disk)
        self._payloads = self._files.read_all()  # Served from memory, so a full disk stops no release.
        self._stored = set(self._payloads)
        self._storing = trio.Lock()
        self._fresh: dict[str, list[bytes]] = {}  # The payloads that each model's release added for every device.
        self._sessions: dict[bytes, dict[str, str]] = {}  # What each follower runs.
        self._to_ask: dict[bytes, None] = {}  # Edges that may know more, in order.
        self._updated = Signal()
        self._work = Signal()
        self._unsaved = Signal()
        peer.serve(protocol.PUSH, self._on_push)
        peer.serve(protocol.PULL, self._on_pull)
        peer.serve(protocol.PAYLOAD, self._on_payload)
        peer.serve(protocol.REPORT, self._on_report)
        peer.serve(protocol.CENSUS, self._on_census)
        peer.serve_feed(protocol.FOLLOW, self._on_follow)
        peer.subscribe(protocol.TOPIC, self._on_gossip)
        peer.on_connect.append(self._ask)
        peer.trust_store.listeners.append(self._updated.fire)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_stored)
            await repeat(self._catch_up, Backoff(0.25, RECONCILE_EVERY_S), self._peer.seams.rng, wait=self._wait)

    def status(self) -> dict[str, Any]:
        models = {
            name: {"release": release.number, "epoch": release.epoch, "stable": release.plan.stable}
            for name, (release, _) in self._trusted.releases.items()
        }
        counts = {"followers": len(self._sessions), "adoption": self._adoption()}
        return {"models": models, **counts, "payloads_missing": len(self._missing()), **self._receiver.status()}

    def close(self) -> None:
        self._peer.trust_store.listeners.remove(self._updated.fire)

    async def _take(self, sender: bytes | None, update: ReleaseUpdate) -> Admitted:
        known = set(self._receiver.listed())
        admitted, payloads = await self._receiver.admit(sender, update)
        self._payloads |= payloads
        if release := admitted.release:
            plan = release.plan
            for_some = {plan.trial.version} if plan.trial else set()  # Most devices have no use for their diffs.
            for_some |= {arm.choice for arm in plan.experiment.arms} - {plan.stable} if plan.experiment else set()
            added = [step.cid for step in release.steps if step.cid not in known and step.target not in for_some]
            self._fresh[release.model] = added
            self._payloads = {cid: self._payloads[cid] for cid in self._receiver.listed() if cid in self._payloads}
        if admitted.release or admitted.heartbeat or payloads:
            self._updated.fire()
            self._unsaved.fire()
            if sender is not None and (self._trusted.behind() or self._missing()):
                self._ask(sender)
        return admitted

    async def _on_gossip(self, author: bytes, update: ReleaseUpdate) -> None:
        with contextlib.suppress(MalformedError, UntrustedError):
            await self._take(author, update)

    async def _on_push(self, caller: Caller, update: ReleaseUpdate) -> Taken:
        try:
            admitted = await self._take(None, update)
        except (MalformedError, UntrustedError) as error:
            raise RefusedError("untrusted", str(error)) from error
        if admitted.release or admitted.heartbeat:
            lean = update if admitted.release else replace(update, release=None, payloads=())
            await self._peer.gossip(
                protocol.TOPIC, lean if len(encode(lean)) <= GOSSIP_BYTES_MAX else replace(lean, payloads=())
            )
        if update.release is None:
            return Taken(None, ())
        if not await self._store():
            raise RefusedError("full", "the edge cannot write to its disk")
        held = self._trusted.releases[opened(update.release, Release, self._peer.trust_store.current).model]
        missing = tuple(cid for cid in held.statement.small_payloads if cid not in self._payloads)
        return Taken(None, missing) if held.envelope == update.release else Taken(held.envelope, ())

    async def _on_pull(self, caller: Caller, held: Held) -> ReleaseUpdates:
        return ReleaseUpdates(tuple(self._trusted.updates_since(held, trio.current_time(), lambda _: ())))

    async def _on_payload(self, caller: Caller, wanted: PayloadRequest) -> Payload:
        # Edges do not wait for each other, since each may be waiting for the same payload.
        with trio.move_on_after(0 if caller.member else _PAYLOAD_WAIT_S):
            while wanted.cid not in self._payloads and wanted.cid in self._receiver.listed():
                await self._updated.next.wait()
        if wanted.cid not in self._payloads:
            raise RefusedError("missing", "this edge does not hold that payload")
        return Payload(self._payloads[wanted.cid])

    async def _on_follow(
        self, caller: Caller, request: Following, send: Callable[[ReleaseUpdate], Awaitable[None]]
    ) -> None:
        session = request.session if request.session not in self._sessions else None
        if session is not None:
            self._sessions[session] = request.running
        held, charter = request.held, None
        try:
            while True:
                changed = self._updated.next
                updates = self._trusted.updates_since(held, trio.current_time(), self._inline)
                if charter != (charter := self._peer.trust_store.current.order) and not updates:
                    updates = [ReleaseUpdate(charter)]
                held = _furthest(held, self._trusted.held())
                for each in updates:
                    await send(each)
                await changed.wait()
        finally:
            if session is not None:
                del self._sessions[session]

    async def _on_report(self, caller: Caller, report: Report) -> Empty:
        if report.session in self._sessions:
            self._sessions[report.session] = report.running
        return Empty()

    async def _on_census(self, caller: Caller, request: Empty) -> Census:
        return Census(self._trusted.held(), not self._missing(), len(self._sessions), self._adoption())

    def _adoption(self) -> dict[str, dict[str, int]]:
        """Followers by model and version. Only the commonest unreleased versions count, so lies cannot bloat it."""
        adoption = {}
        for name, (release, _) in self._trusted.releases.items():
            counts = Counter(running.get(name) for running in self._sessions.values())
            named = dict.fromkeys([*release.plan.versions, *(step.target for step in release.steps)])
            others = [version for version, _ in counts.most_common() if version and version not in named]
            adoption[name] = {each: counts[each] for each in (*named, *others[:_UNNAMED_MAX]) if counts[each]}
        return adoption

    def _inline(self, release: Release) -> tuple[bytes, ...]:
        """The smallest payload that is new in this release: the diff that an up-to-date device needs."""
        fresh = [self._payloads[cid] for cid in self._fresh.get(release.model, ()) if cid in self._payloads]
        return tuple(payload for payload in sorted(fresh, key=len)[:1] if len(payload) <= SMALL_BYTES_MAX)

    def _missing(self) -> list[bytes]:
        current = (release for release, _ in self._trusted.releases.values() if self._trusted.is_current(release))
        return [cid for release in current for cid in reversed(release.small_payloads) if cid not in self._payloads]

    def _live_edges(self) -> list[bytes]:
        edges = [edge for edge in self._peer.edges() if not self._peer.down_for_s(edge)]
        return self._peer.seams.rng.sample(edges, len(edges))

    def _ask(self, member: bytes) -> None:
        if member in self._peer.edges():
            self._to_ask[member] = None
            self._work.fire()

    async def _catch_up(self) -> bool:
        """False if a release or a payload is still lacking. Otherwise it waits until the next check is due."""
        await self._reconcile()
        if self._trusted.behind() or self._missing():
            return False
        await self._wait(RECONCILE_EVERY_S)
        return True

    async def _wait(self, timeout_s: float) -> None:
        """Until some edge may know more. If the time runs out first, pick one at random to ask."""
        with trio.move_on_after(timeout_s) as waited:
            await self._work.wait()
        if waited.cancelled_caught:
            self._to_ask.update(dict.fromkeys(self._live_edges()[:1]))

    async def _reconcile(self) -> None:
        edges, self._to_ask = list(self._to_ask), {}
        if self._trusted.behind() or not self._missing():  # If only payloads are lacking, they are fetched at once.
            await gather(self._pull, edges, len(edges))
        for cid in self._missing():
            with contextlib.suppress(PeerloomError):
                payload = await self._receiver.fetch_small(cid, [*edges, *self._live_edges()][:_SOURCES_MAX])
                await self._take(None, ReleaseUpdate((0, 0), payloads=(payload,)))

    async def _pull(self, edge: bytes) -> None:
        for update in (await self._peer.call(edge, protocol.PULL, self._trusted.asking())).news:
            await self._take(edge, update)

    async def _keep_stored(self) -> None:
        while True:
            await self._unsaved.wait()
            await self._store()

    async def _store(self) -> bool:
        """Write payloads before the releases that list them, and delete in reverse."""
        async with self._storing:
            payloads = dict(self._payloads)
            for cid in [cid for cid in payloads if cid not in self._stored]:
                if not await self._receiver.write(self._files.put, payloads[cid]):
                    return False
                self._stored.add(cid)
            if not await self._receiver.save():
                return False
            self._files.discard(sorted(self._stored.difference(payloads)))
            self._stored = set(payloads)
            return True


def _furthest(one: Held, other: Held) -> Held:
    orders = {name: max(order, one.releases.get(name, order)) for name, order in other.releases.items()}
    return Held({**one.releases, **orders}, max(one.heartbeat, other.heartbeat))
