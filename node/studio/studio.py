"""An open studio home: its charter and keys, its vault and its datasets."""

import contextlib
import functools
import logging
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Self

from peerloom.datavault.datasets import Catalog
from peerloom.datavault.mirror import StudioVault
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.node.releases.model_spec import models_of
from peerloom.node.studio.authority import Authority
from peerloom.node.studio.leadership import Leadership

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

log = logging.getLogger(__name__)


class Studio(Authority):
    """Any number of processes may open one studio home, beside its daemon."""

    def __init__(self, home: Path | str, seams: Seams | None = None) -> None:
        super().__init__(home, seams)
        self.keys = self.keyring.online_keys(self.trust_store.current)
        self.trust_store.listeners.append(self.reload_keys)
        self._opened = contextlib.ExitStack()

    @functools.cached_property
    def vault(self) -> StudioVault:
        vault = StudioVault(self.home / "vault", self.trust_store, self.keys, self.seams)
        return self._opened.enter_context(contextlib.closing(vault))

    @functools.cached_property
    def catalog(self) -> Catalog:
        catalog = Catalog(self.home / "datasets", self.vault, self.trust_store, self.keys.data, self.seams)
        catalog.benchmarks = lambda: [
            spec.benchmark for spec in models_of(self.trust_store.current).values() if spec.benchmark
        ]
        return self._opened.enter_context(contextlib.closing(catalog))

    def take_over(self) -> None:
        """Make this home the one whose trainer runs."""
        Leadership(self).take_over()

    def visit(self) -> contextlib.AbstractAsyncContextManager["Peer"]:
        """A short-lived peer that the edges treat as the studio."""
        from peerloom.netflow.peer import Peer  # Offline commands start faster without it.

        return Peer(self.trust_store, self.seams, vouch=self.keys.member).running()

    async def catch_up(self, peer: "Peer") -> None:
        """After a rotation or a recovery: sync this home with the edges, and sign again what the old keys signed."""
        await self.vault.sync(peer)
        await self.seams.offload(self.catalog.refresh)
        for point in entry_points(group="peerloom.after_new_keys"):
            await point.load()(self, peer)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reload_keys(self) -> None:
        try:
            fresh = self.keyring.online_keys(self.trust_store.current)
        except UsageError as error:
            log.error("the network's keys were rotated on another machine: %s", error)
            return
        self.keys.member, self.keys.admission, self.keys.release = fresh.member, fresh.admission, fresh.release
        self.keys.data[:] = fresh.data
