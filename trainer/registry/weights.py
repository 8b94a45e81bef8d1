"""Every version's weights, kept as the payloads that nodes received. The live ones are also kept rebuilt."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from peerloom.datavault.artifacts import SALT_BYTES, artifact_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.seams import Seams
from peerloom.node.models import Version, VersionStore, encode_snapshot
from peerloom.node.releases.format import SMALL_BYTES_MAX, Step
from peerloom.node.releases.payload_store import PayloadStore
from peerloom.node.sidecar.releases.builder import applied
from peerloom.trainer.registry.model_log import ModelLog


class WeightStore:
    def __init__(self, folder: Path, seams: Seams, history: ModelLog) -> None:
        self._payloads = PayloadStore(folder / "payloads", seams.disk)
        self._seams = seams
        self._history = history
        self._rebuilt = VersionStore(folder / "versions", seams.disk)
        self._unsaved: dict[str, Version] = {}

    def add(self, base: str | None, version: Version, payload: bytes) -> Step:
        artifact = (
            artifact_of(payload, self._seams.rng.randbytes(SALT_BYTES)) if len(payload) > SMALL_BYTES_MAX else None
        )
        self._unsaved[version.hash] = version
        return Step(base, version.hash, len(payload), self.put_payload(payload), artifact)

    def add_snapshot(self, model: str, version: str) -> Step:
        whole = self.version(model, version)
        return self.add(None, whole, encode_snapshot(whole))

    def put_payload(self, payload: bytes) -> bytes:
        return self._payloads.put(payload)

    def discard(self, steps: Iterable[Step]) -> None:
        self._payloads.discard(step.cid for step in steps)

    def has_payload(self, step: Step) -> bool:
        return self._payloads.path(step.cid).exists()

    def payload(self, step: Step) -> bytes:
        if (payload := self._payloads.get(step.cid)) is not None:
            return payload
        if not self.has_payload(step) and self._history.is_dropped(step):
            raise MalformedError(f"version {step.target[:12]} is lost: the edges keep only the newer versions")
        path = self._payloads.path(step.cid)
        raise MalformedError(f"{path}, which holds version {step.target[:12]}, is missing or damaged")

    def version(self, model: str, wanted: str) -> Version:
        """Rebuild a version from its nearest ancestor that is rebuilt or has a snapshot."""
        steps: list[Step] = []
        name: str | None = wanted
        version = None
        while name is not None and (version := self._cached(name)) is None:
            snapshot = self._history.snapshot(name)
            steps.append(
                snapshot if snapshot and self.has_payload(snapshot) else self._history.record(model, name).origin
            )
            name = steps[-1].base
        for step in reversed(steps):
            version = applied(version, step, self.payload(step))
        assert version is not None
        return version

    def keep_rebuilt(self, live: Iterable[str]) -> None:
        """Cache these versions' rebuilt weights. It only saves time later, so it is done after a release is sent."""
        keep = set(live)
        for name, version in list(self._unsaved.items()):
            if name in keep:
                self._rebuilt.put(version)
            self._unsaved.pop(name, None)
        self._rebuilt.prune(keep)

    def _cached(self, name: str) -> Version | None:
        with contextlib.suppress(MalformedError):
            return self._unsaved.get(name) or self._rebuilt.get(name)
        return None
