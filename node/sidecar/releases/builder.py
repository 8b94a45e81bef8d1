"""Turns a release's steps into a checked version in a device's store. Nothing is stored until it has passed."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from peerloom.datavault.artifacts import join_chunks
from peerloom.netflow.base.cid import check_cid
from peerloom.netflow.base.errors import MalformedError, UnreachableError
from peerloom.netflow.base.tasks import gather_all
from peerloom.netflow.home import remove_partial_files
from peerloom.netflow.peer import Peer
from peerloom.node.models import BadModelError, Version, VersionStore, apply_update
from peerloom.node.releases.format import Release, Step
from peerloom.node.releases.receiver import ReleaseReceiver
from peerloom.node.sidecar.releases.downloads import ChunkCache
from peerloom.node.sidecar.releases.paths import cheapest_path

_FETCHES_MAX = 4  # At once.

ModelCheck = Callable[[Version], None]  # `check_version`, or `check_in_child` where the process runs no models.


def applied(base: Version | None, step: Step, payload: bytes) -> Version:
    version = apply_update(base if step.base else None, payload)
    if version.hash != step.target:
        raise MalformedError(f"a step makes version {version.hash[:12]}, and the release says {step.target[:12]}")
    return version


def _chunks_of(steps: Iterable[Step]) -> list[bytes]:
    return [cid for step in steps if step.artifact for cid in step.artifact.chunks]


class Builder:
    def __init__(
        self,
        folder: Path,
        peer: Peer,
        receiver: ReleaseReceiver,
        sources: Callable[[], Sequence[bytes]],
        check: ModelCheck,
    ) -> None:
        self.store = VersionStore(folder, peer.seams.disk)
        self.payloads: dict[bytes, bytes] = {}  # Verified and not yet used, by CID.
        self.fetched_bytes = 0
        self._peer = peer
        self._receiver = receiver
        self._sources = sources
        self._check = check
        self._chunks = ChunkCache(folder, peer)
        remove_partial_files(folder)

    async def build(self, release: Release, target: str, *, checked: bool) -> None:
        """Have `target` in the store. `checked` says that a stored copy has passed on this device before.

        Raises MalformedError if what the studio signed is unusable. After any other error, trying again may work.
        """
        listed = [step for each, _ in self._receiver.trusted.releases.values() for step in each.steps]
        await self._peer.seams.offload(self._chunks.store.prune, _chunks_of([*listed, *release.steps]))
        bases = (target, *(step.base for step in release.steps))
        held = {base for base in bases if base and self.store.has(base)}
        while (path := cheapest_path(release.steps, held, target)) is not None:
            start = path[0].base if path else target
            payloads = await self._fetch(path)
            try:
                await self._peer.seams.offload(self._rebuild, release, target, start, path, payloads, checked)
            except MalformedError as error:
                if start is None or isinstance(error, BadModelError):
                    raise
                self._peer.counters["release_path_failed"] += 1
                held.remove(start)  # The stored copy may have rotted, so go round it.
            except OSError:
                # The payloads are still in memory, and the next try may need the room.
                await self._peer.seams.offload(self._chunks.store.discard, _chunks_of(path))
                raise
            else:
                for step in path:
                    self.payloads.pop(step.cid, None)
                arrived = [step for step in release.steps if step in path or step.target == target]
                await self._peer.seams.offload(self._chunks.store.discard, _chunks_of(arrived))
                return
        raise MalformedError("the release has no steps that lead to it")

    def _rebuild(
        self, release: Release, target: str, start: str | None, path: list[Step], payloads: list[bytes], checked: bool
    ) -> None:
        version = self.store.get(start) if start else None
        for step, payload in zip(path, payloads, strict=True):
            version = applied(version, step, payload)
        assert version is not None
        if version.signature != release.signatures[target]:
            raise BadModelError("its inputs and outputs are not those that the release states")
        if path or not checked:
            self._check(version)
        if path:
            self.store.put(version)

    async def _fetch(self, path: list[Step]) -> list[bytes]:
        async def payload_of(step: Step) -> bytes:
            if (payload := self.payloads.get(step.cid)) is None:
                payload = self.payloads[step.cid] = await self._fetch_one(step)
                self.fetched_bytes += step.size
            return payload

        return await gather_all(payload_of, path, _FETCHES_MAX)

    async def _fetch_one(self, step: Step) -> bytes:
        if step.artifact is None:
            return await self._receiver.fetch_small(step.cid, self._sources())
        try:
            payload = await join_chunks(step.artifact, self._chunks.get)
        except MalformedError as error:  # An edge's fault, and no reason to give the version up.
            raise UnreachableError(f"no edge gave a good copy: {error}") from error
        await self._peer.seams.offload(check_cid, step.cid, payload)
        return payload
