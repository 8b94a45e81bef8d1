"""Takes releases and heartbeats to the edges, and brings back their counts.

A release goes to two edges, which gossip it, so the studio's traffic does not grow with the network.
An edge that gossip and reconciliation both miss shows in the census, and is told directly.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

import trio

from peerloom.datavault.exchange.batches import batches
from peerloom.netflow.base.errors import RefusedError, UnreachableError, UsageError
from peerloom.netflow.base.tasks import gather, hedge
from peerloom.netflow.methods import Empty
from peerloom.netflow.peer import Peer
from peerloom.node.releases.format import Release, Step
from peerloom.node.releases.protocol import CENSUS, PUSH, PUSH_PAYLOAD_BYTES_MAX, Census, Held, ReleaseUpdate, Taken
from peerloom.node.studio import Studio
from peerloom.trainer.registry.signer import OutrankedError, ReleaseSigner, release_in

EDGES_TOLD = 2  # One may be withholding.
_HEDGE_S = 1.0  # An edge that takes longer does not hold up the next.
_ROUNDS_MAX = 3


class ReleasePublisher:
    def __init__(self, studio: Studio, signer: ReleaseSigner) -> None:
        self._studio = studio
        self._signer = signer
        self._offload = studio.seams.offload
        self._turn = trio.Lock()
        self._sent = Held()
        self._expected = Held()  # What had been sent by the last census. Gossip has had time to spread it.
        self.adoption: dict[str, dict[str, int]] = {}
        self.followers = 0
        self.edges_counted = 0

    async def push(self, peer: Peer) -> None:
        """Return once an edge has stored each model's newest release.

        One that was signed in ignorance of a release on the edges is held back.
        """
        history = self._signer.history
        async with self._turn:
            for _ in range(_ROUNDS_MAX):
                heads = await self._offload(history.heads)
                unsent = {model: head for model, head in heads.items() if head.pushed != head.envelope}
                waiting = {model: head for model, head in unsent.items() if model not in self._signer.unlogged}
                if not waiting:
                    return
                for model, (envelope, pushed) in waiting.items():
                    await self._push_release(peer, envelope, release_in(pushed) if pushed else None)
                    await self._offload(history.set_pushed, model, envelope)

    async def beat(self, peer: Peer) -> None:
        heartbeat, signed_at = await self._heartbeat(None)
        await _to_edges(peer, lambda edge: self._call(peer, edge, None, [], heartbeat, signed_at))

    async def upload(self, peer: Peer, model: str, step: Step) -> None:
        history, artifact = self._signer.history, step.artifact
        if artifact is not None and not await self._offload(
            lambda: history.is_uploaded(artifact) or history.is_dropped(step)
        ):
            payload = await self._offload(self._signer.weights.payload, step)
            await self._studio.vault.put_artifact(peer, payload, artifact.salt)
            await self._offload(history.set_uploaded, model, step)

    async def drop_old_payloads(self, peer: Peer) -> None:
        if artifacts := await self._offload(self._signer.give_up_artifacts):
            await self._studio.vault.drop_artifacts(peer, artifacts)
            for artifact in artifacts:
                await self._offload(self._signer.history.forget_upload, artifact)

    async def take_census(self, peer: Peer) -> None:
        answers: dict[bytes, Census] = {}

        async def ask(edge: bytes) -> None:
            answers[edge] = await peer.call(edge, CENSUS, Empty())

        heads = await self._offload(self._signer.history.heads)
        envelopes = {model: head.pushed for model, head in heads.items() if head.pushed}
        orders = {model: release_in(envelope).order for model, envelope in envelopes.items()}
        expected, self._expected = self._expected, Held(orders, self._sent.heartbeat)
        with trio.move_on_after(5):
            await gather(ask, peer.edges(), width=len(peer.edges()))  # An edge that fails is not counted.
        adoption: dict[str, Counter[str]] = defaultdict(Counter)
        for census in answers.values():
            for model, counts in census.adoption.items():
                adoption[model].update(counts)
        self.adoption = {model: dict(sorted(counts.items())) for model, counts in adoption.items()}
        self.followers, self.edges_counted = sum(census.followers for census in answers.values()), len(answers)
        for edge, census in sorted(answers.items()):
            held = census.held.releases
            astray = [
                envelope
                for model, envelope in envelopes.items()
                if not (
                    census.complete and expected.releases.get(model, (0, 0)) <= held.get(model, (0, 0)) <= orders[model]
                )
            ]
            if astray or census.held.heartbeat < expected.heartbeat:
                with trio.move_on_after(20), contextlib.suppress(UnreachableError, RefusedError, OutrankedError):
                    await self._correct(peer, edge, astray)

    async def _correct(self, peer: Peer, edge: bytes, envelopes: list[bytes]) -> None:
        for envelope in envelopes:
            await self._send_release(peer, edge, envelope, [], None, 0.0)
        await self._call(peer, edge, None, [], *await self._heartbeat(None))

    async def _push_release(self, peer: Peer, envelope: bytes, before: Release | None) -> None:
        release = release_in(envelope)
        added = [step for step in release.steps if before is None or step not in before.steps]
        for step in added:
            await self.upload(peer, release.model, step)
        heartbeat, signed_at = await self._heartbeat(release)
        small = [step for step in added if step.artifact is None]
        await _to_edges(peer, lambda edge: self._send_release(peer, edge, envelope, small, heartbeat, signed_at))

    async def _heartbeat(self, sending: Release | None) -> tuple[bytes, float]:
        heartbeat, envelope = await self._offload(self._signer.heartbeat, sending)
        self._sent = Held(heartbeat=heartbeat.order)
        return envelope, trio.current_time()

    async def _send_release(
        self, peer: Peer, edge: bytes, envelope: bytes, steps: list[Step], heartbeat: bytes | None, signed_at: float
    ) -> None:
        """Send a release, and then whichever small payloads the edge says that it lacks."""
        small = [step for step in release_in(envelope).steps if step.artifact is None]
        unsent = [step for step in small if self._signer.weights.has_payload(step)]  # Another copy may have made it.
        while True:
            steps = next(batches(steps, lambda step: step.size, size=PUSH_PAYLOAD_BYTES_MAX), [])
            payloads = await self._offload(lambda: [self._signer.weights.payload(step) for step in steps])  # noqa: B023
            taken = await self._call(peer, edge, envelope, payloads, heartbeat, signed_at)
            if taken.release is not None:
                await self._offload(self._signer.check_own, taken.release)
                return
            unsent = [step for step in unsent if step not in steps]
            if not (steps := [step for step in unsent if step.cid in taken.missing]):
                return

    async def _call(
        self,
        peer: Peer,
        edge: bytes,
        release: bytes | None,
        payloads: list[bytes],
        heartbeat: bytes | None,
        signed_at: float,
    ) -> Taken:
        age_s = trio.current_time() - signed_at if heartbeat else 0.0
        update = ReleaseUpdate(peer.trust_store.current.order, release, tuple(payloads), heartbeat, age_s)
        try:
            return await peer.call(edge, PUSH, update)
        except RefusedError as error:
            if error.reason != "untrusted":
                raise
        await peer.refresh_trust()  # The edges may not have heard of a new release key.
        return await peer.call(edge, PUSH, update)


async def _to_edges(peer: Peer, send: Callable[[bytes], Awaitable[object]]) -> None:
    """Send to edges in turn until enough have answered. Raises only if none has."""
    reached: list[bytes] = []

    async def attempt(edge: bytes) -> None:
        await send(edge)
        reached.append(edge)

    def head_start_s(late: int) -> float:
        """It grows until an edge answers, since it may be this machine's own uplink that is slow."""
        return _HEDGE_S if reached else min(_HEDGE_S * 2.0**late, 30)

    edges = (edge for edge in peer.edges() if not (reached and peer.down_for_s(edge)))
    _, errors = await hedge(attempt, edges, head_start_s, wanted=EDGES_TOLD)
    if ours := [error for error in errors if isinstance(error, UsageError)]:
        raise ours[0]
    if not reached:
        raise errors[-1] if errors else UnreachableError("the network has no edge; invite one with `network invite`")
